"""NumPy's ufuncs and other elementwise functions. NumPy itself resolves the ufuncs' types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import DTypeError, OptionError
from tensorkiln.frontend.numpy.indexing import nonzero
from tensorkiln.frontend.operands import (
    Operand,
    as_float,
    dtype_of,
    is_weak,
    numpy_type,
    promoted,
    require_not_negative,
    term_of,
)
from tensorkiln.frontend.tracer import operation
from tensorkiln.operators import Term, composites, elementwise
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.elementwise import Ceil, Exp, Floor, Log, Log1p, Max, Min, Pow, Rem, Round
from tensorkiln.operators.normalization import Hypot
from tensorkiln.tensor.dtypes import DType

Rule: TypeAlias = Callable[..., Term]


def _ufunc(ufunc: np.ufunc, rule: Rule, on_bool: Rule | None = None) -> Callable[..., Any]:
    def function(*operands: Operand) -> Term:
        if len(operands) != ufunc.nin:
            raise DTypeError(f"it takes {ufunc.nin} operands, not {len(operands)}")
        terms = list(map(term_of, operands, _operand_types(ufunc, operands)))
        return (on_bool if on_bool and terms[0].dtype is DType.bool else rule)(*terms)

    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__doc__ = f"As `numpy.{ufunc.__name__}`."
    return operation(function)


def _operand_types(ufunc: np.ufunc, operands: tuple[Operand, ...]) -> list[DType]:
    given = list(map(numpy_type, operands))
    if all(map(is_weak, operands)) or (ufunc in _COMPARISONS and _mixes_integers(operands)):
        given = [_default_type(x) for x in operands]
    try:
        return list(map(DType.of, ufunc.resolve_dtypes((*given, None))[:-1]))
    except TypeError:
        names = " and ".join(str(dtype_of(x)) for x in operands)
        raise DTypeError(f"it is not defined for {names}") from None


def _mixes_integers(operands: tuple[Operand, ...]) -> bool:
    """Whether a weak integer is paired with a type that may not hold it."""
    dtypes = [dtype_of(x) for x in operands if not is_weak(x)]
    if len(dtypes) != 1 or not dtypes[0].is_integer:
        return False
    number = next(filter(is_weak, operands))
    return not (type(number) is int and dtypes[0].lowest <= number <= dtypes[0].highest)


def _default_type(x: Operand) -> np.dtype[Any]:
    return np.dtype(np.float64) if type(x) is int and abs(x) >= 2**64 else dtype_of(x).numpy


# Arithmetic


def _unchanged(x: Term) -> Term:
    return x


def _rounded_once(rule: Rule) -> Rule:
    """Compute a rule of several steps in float32, so that half precision rounds only once."""
    return lambda *terms: rule(*(x.widened() for x in terms)).astype(terms[0].dtype)


def _rounding(op: elementwise.Rounding) -> Rule:
    return lambda x: op(x) if x.dtype.is_float else x


def _truncated(x: Term) -> Term:
    return (x < 0).where(Ceil()(x), Floor()(x)) if x.dtype.is_float else x


@_rounded_once
def _floor_divide(a: Term, b: Term) -> Term:
    rest = Rem()(a, b)
    signs_differ = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    if not a.dtype.is_float:
        return a / b - signs_differ.astype(a.dtype)
    whole = Round()((a - rest) / b) - signs_differ.astype(a.dtype)
    signed = whole.equals(0).where(StopGradient()(a / b) * 0, whole)
    return b.equals(0).where(Floor()(a / b), signed)


def _power(a: Term, b: Term) -> Term:
    """Integer powers are exact, by repeated squaring. Negative exponents are refused for them."""
    if a.dtype.is_float:
        return Pow()(a, b)
    known = b.value.array
    if known is not None and (known < 0).any():
        raise DTypeError("integers have no negative powers; make them floats")
    if known is None and a.dtype.kind == "signed":
        require_not_negative(b, "integers have no negative powers, such as {1}")
    bits = b.dtype.precision if known is None else int(known.max(initial=0)).bit_length()
    result = (a & 0) + (b & 0) + 1
    for _ in range(bits):
        result = (b & 1).equals(1).where(result * a, result)
        a, b = a * a, elementwise.ShiftRight()(b, 1)
    return result


@_rounded_once
def _log_add_exp(a: Term, b: Term) -> Term:
    larger, smaller = (a >= b).where(a, b), (a >= b).where(b, a)
    gap = (a.equals(b) & _is_infinite(a)).where(0, smaller - larger)
    return larger + Log1p()(Exp()(gap))


@cache
def _powers(base: int, max_exponent: int) -> tuple[float, ...]:
    """From the exponent `-max_exponent` to `max_exponent`, each correctly rounded."""
    return tuple(float(Fraction(base) ** n) for n in range(-max_exponent, max_exponent + 1))


def _logarithm(base: int) -> Rule:
    """The nearest power of the base is divided out, so that exact powers give exact results."""

    @_rounded_once
    def rule(x: Term) -> Term:
        max_exponent = int(-math.log(np.finfo(x.dtype.numpy).tiny, base))
        nearest = (
            Round()(Log()(x) / math.log(base)).astype(DType.int32).clip(-max_exponent, max_exponent)
        )
        power = x.writer.constant(_powers(base, max_exponent), x.dtype).gather(
            nearest + max_exponent
        )
        return nearest.astype(x.dtype) + Log()(x / power) / math.log(base)

    return rule


def _ignoring_nan(extreme: Rule) -> Rule:
    return lambda a, b: extreme(a.equals(a).where(a, b), b.equals(b).where(b, a))


def _has_sign_bit(x: Term) -> Term:
    return (x < 0) | (x.equals(0) & (1 / x < 0))


@_rounded_once
def _arctan2(y: Term, x: Term) -> Term:
    """Divides the smaller side by the larger, so that the ratio and its slope stay finite."""
    rise, run = _has_sign_bit(y).where(-y, y), _has_sign_bit(x).where(-x, x)
    is_steep = rise > run
    small, large = is_steep.where(run, rise), is_steep.where(rise, run)
    ratio = (_is_infinite(x) & _is_infinite(y)).where(1, small / large.equals(0).where(1, large))
    angle = elementwise.Atan()(ratio)
    angle = is_steep.where(math.pi / 2 - angle, angle)
    angle = _has_sign_bit(x).where(math.pi - angle, angle)
    return _has_sign_bit(y).where(-angle, angle)


add = _ufunc(np.add, operator.add, on_bool=operator.or_)
subtract = _ufunc(np.subtract, operator.sub)
multiply = _ufunc(np.multiply, operator.mul, on_bool=operator.and_)
divide = _ufunc(np.divide, operator.truediv)
floor_divide = _ufunc(np.floor_divide, _floor_divide)
remainder = _ufunc(np.remainder, operator.mod)
fmod = _ufunc(np.fmod, Rem())
power = _ufunc(np.power, _power)
negative = _ufunc(np.negative, operator.neg)
positive = _ufunc(np.positive, _unchanged)
absolute = _ufunc(np.absolute, operator.abs, on_bool=_unchanged)
sign = _ufunc(np.sign, composites.sign)
square = _ufunc(np.square, lambda x: x * x)
reciprocal = _ufunc(np.reciprocal, lambda x: 1 / x)
maximum = _ufunc(np.maximum, Max())
minimum = _ufunc(np.minimum, Min())
fmax = _ufunc(np.fmax, _ignoring_nan(Max()))
fmin = _ufunc(np.fmin, _ignoring_nan(Min()))
copysign = _ufunc(np.copysign, lambda a, b: _has_sign_bit(b).where(-abs(a), abs(a)))
floor = _ufunc(np.floor, _rounding(Floor()))
ceil = _ufunc(np.ceil, _rounding(Ceil()))
rint = _ufunc(np.rint, Round())
trunc = _ufunc(np.trunc, _truncated)

sqrt = _ufunc(np.sqrt, elementwise.Sqrt())
exp = _ufunc(np.exp, Exp())
exp2 = _ufunc(np.exp2, lambda x: Pow()(2, x))
expm1 = _ufunc(np.expm1, elementwise.Expm1())
log = _ufunc(np.log, Log())
log2 = _ufunc(np.log2, _logarithm(2))
log10 = _ufunc(np.log10, _logarithm(10))
log1p = _ufunc(np.log1p, Log1p())
logaddexp = _ufunc(np.logaddexp, _log_add_exp)
hypot = _ufunc(np.hypot, Hypot())
sin = _ufunc(np.sin, elementwise.Sin())
cos = _ufunc(np.cos, elementwise.Cos())
tan = _ufunc(np.tan, elementwise.Tan())
arcsin = _ufunc(np.arcsin, elementwise.Asin())
arccos = _ufunc(np.arccos, elementwise.Acos())
arctan = _ufunc(np.arctan, elementwise.Atan())
arctan2 = _ufunc(np.arctan2, _arctan2)
deg2rad = _ufunc(np.deg2rad, _rounded_once(lambda x: x * (math.pi / 180)))
rad2deg = _ufunc(np.rad2deg, _rounded_once(lambda x: x * (180 / math.pi)))
sinh = _ufunc(np.sinh, elementwise.Sinh())
cosh = _ufunc(np.cosh, elementwise.Cosh())
tanh = _ufunc(np.tanh, elementwise.Tanh())
arcsinh = _ufunc(np.arcsinh, elementwise.Asinh())
arccosh = _ufunc(np.arccosh, elementwise.Acosh())
arctanh = _ufunc(np.arctanh, elementwise.Atanh())


# Comparisons and logic


def _comparing(compare: Rule) -> Rule:
    def rule(a: Term, b: Term) -> Term:
        if a.dtype is DType.bool:
            return compare(a.astype(DType.uint8), b.astype(DType.uint8))
        if a.dtype is b.dtype:
            return compare(a, b)
        signed = a if a.dtype is DType.int64 else b  # the other is a uint64
        roughly = compare(a.astype(DType.float64), b.astype(DType.float64))
        return (signed < 0).where(roughly, compare(a.astype(DType.uint64), b.astype(DType.uint64)))

    return rule


def _logical(combine: Rule) -> Rule:
    return lambda *terms: combine(*(term.astype(DType.bool) for term in terms))


def _is_infinite(x: Term) -> Term:
    return abs(x).equals(math.inf) if x.dtype.is_float else ~x.equals(x)


equal = _ufunc(np.equal, _comparing(Term.equals))
not_equal = _ufunc(np.not_equal, _comparing(lambda a, b: ~a.equals(b)))
less = _ufunc(np.less, _comparing(operator.lt))
less_equal = _ufunc(np.less_equal, _comparing(operator.le))
greater = _ufunc(np.greater, _comparing(operator.gt))
greater_equal = _ufunc(np.greater_equal, _comparing(operator.ge))
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}

logical_and = _ufunc(np.logical_and, _logical(operator.and_))
logical_or = _ufunc(np.logical_or, _logical(operator.or_))
logical_xor = _ufunc(np.logical_xor, _logical(elementwise.Xor()))
logical_not = _ufunc(np.logical_not, _logical(operator.invert))
bitwise_and = _ufunc(np.bitwise_and, operator.and_)
bitwise_or = _ufunc(np.bitwise_or, operator.or_)
bitwise_xor = _ufunc(np.bitwise_xor, elementwise.Xor())
invert = _ufunc(np.invert, operator.invert)
left_shift = _ufunc(np.left_shift, elementwise.ShiftLeft())
right_shift = _ufunc(np.right_shift, elementwise.ShiftRight())
isnan = _ufunc(np.isnan, lambda x: ~x.equals(x))
isinf = _ufunc(np.isinf, _is_infinite)
isfinite = _ufunc(np.isfinite, lambda x: x.equals(x) & ~_is_infinite(x))


def _multiply_bools(a: Term, b: Term) -> Term:
    return a.astype(DType.int32) @ b.astype(DType.int32) > 0


matmul = _ufunc(np.matmul, operator.matmul, on_bool=_multiply_bools)


@operation
def where(condition: Operand, if_true: Operand = None, if_false: Operand = None) -> Any:
    """With a condition alone, it is `nonzero`."""
    if if_true is None and if_false is None:
        return nonzero(condition)
    return term_of(condition).astype(DType.bool).where(*promoted(if_true, if_false))


@operation
def clip(
    x: Operand,
    min: Operand = None,
    max: Operand = None,
    *,
    a_min: Operand = None,
    a_max: Operand = None,
) -> Any:
    """An integer bound beyond the range of the type is ignored."""
    if any(new is not None and old is not None for new, old in [(min, a_min), (max, a_max)]):
        raise OptionError("a bound is given twice")
    dtype, low, high = dtype_of(x), a_min if min is None else min, a_max if max is None else max
    if dtype.is_integer and type(low) is int and low < dtype.lowest:
        low = None
    if dtype.is_integer and type(high) is int and high > dtype.highest:
        high = None
    x = term_of(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@operation
def round(x: Operand, decimals: int = 0) -> Term:
    term, scale = term_of(x), 10.0 ** abs(decimals)
    if decimals >= 0:
        return Round()(term * scale) / scale if term.dtype.is_float else term
    return (Round()(as_float(term) / scale) * scale).astype(term.dtype)


@operation
def nan_to_num(
    x: Operand, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Term:
    term = term_of(x)
    if not term.dtype.is_float:
        return term
    largest = float(np.nextafter(*np.array([math.inf, 0], term.dtype.numpy)))
    finite = term.equals(math.inf).where(largest if posinf is None else posinf, term)
    finite = term.equals(-math.inf).where(-largest if neginf is None else neginf, finite)
    return term.equals(term).where(finite, nan)


@operation
def isclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    left, right = map(as_float, promoted(a, b))
    is_near = abs(subtract(left, right)) <= multiply(rtol, abs(right)) + atol
    is_close = (is_near & isfinite(right)) | left.equals(right)
    return is_close | (isnan(left) & isnan(right)) if equal_nan else is_close
