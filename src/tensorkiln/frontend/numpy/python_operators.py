"""Python's operators on traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from tensorkiln.frontend import tracer
from tensorkiln.frontend.numpy import creation, selection, ufuncs
from tensorkiln.frontend.operands import Operand, assumed_size, dtype_of, is_number, term_of
from tensorkiln.graph import Size
from tensorkiln.tensor.dtypes import DType

Method: TypeAlias = Callable[..., Any]

_ON_SIZES = {ufuncs.floor_divide: operator.floordiv, ufuncs.remainder: operator.mod}
_LOGIC = (ufuncs.bitwise_and, ufuncs.bitwise_or, ufuncs.bitwise_xor, ufuncs.invert)


def _applied(function: Method, *operands: Operand) -> Any:
    """As in Python, arithmetic on numbers gives a number, and one on sizes a size."""
    if not all(map(is_number, operands)):
        return function(*operands)
    if function not in _LOGIC:
        operands = tuple(map(_counted, operands))
    if function in _ON_SIZES:
        dividend, divisor = map(_known_size, operands)
        if dividend is not None and divisor not in (None, 0):
            return tracer.Tracer.of_size(_ON_SIZES[function](dividend, divisor))
    if function is ufuncs.power and type(operands[1]) is int and operands[1] < 0:
        operands = (operands[0], float(operands[1]))
    result = function(*operands)
    result.weak = True
    return result


def _counted(number: Operand) -> Operand:
    """In Python, True + True is 2."""
    if not isinstance(number, tracer.Tracer):
        return int(number) if type(number) is bool else number
    if dtype_of(number) is DType.bool:
        number = creation.asarray(number, int)
        number.weak = True
    return number


def _known_size(x: Operand) -> Size | None:
    if not isinstance(x, tracer.Tracer):
        return x if type(x) is int else None
    return None if x.value.dtype.is_float else assumed_size(term_of(x), is_divided=True)


def _method(function: Method) -> Method:
    def method(self: Operand, *others: Operand) -> Any:
        if any(other is None or isinstance(other, str) for other in others):
            return NotImplemented
        return _applied(function, self, *others)

    return method


def _both_ways(function: Method) -> tuple[Method, Method]:
    return _method(function), lambda self, other: _applied(function, other, self)


class Arithmetic:
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    __add__, __radd__ = _both_ways(ufuncs.add)
    __sub__, __rsub__ = _both_ways(ufuncs.subtract)
    __mul__, __rmul__ = _both_ways(ufuncs.multiply)
    __truediv__, __rtruediv__ = _both_ways(ufuncs.divide)
    __floordiv__, __rfloordiv__ = _both_ways(ufuncs.floor_divide)
    __mod__, __rmod__ = _both_ways(ufuncs.remainder)
    __pow__, __rpow__ = _both_ways(ufuncs.power)
    __matmul__, __rmatmul__ = _both_ways(ufuncs.matmul)
    __and__, __rand__ = _both_ways(ufuncs.bitwise_and)
    __or__, __ror__ = _both_ways(ufuncs.bitwise_or)
    __xor__, __rxor__ = _both_ways(ufuncs.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(ufuncs.left_shift)
    __rshift__, __rrshift__ = _both_ways(ufuncs.right_shift)

    __eq__ = _method(ufuncs.equal)
    __ne__ = _method(ufuncs.not_equal)
    __lt__ = _method(ufuncs.less)
    __le__ = _method(ufuncs.less_equal)
    __gt__ = _method(ufuncs.greater)
    __ge__ = _method(ufuncs.greater_equal)

    __neg__ = _method(ufuncs.negative)
    __pos__ = _method(ufuncs.positive)
    __abs__ = _method(ufuncs.absolute)
    __invert__ = _method(ufuncs.invert)

    def __divmod__(self, other: Operand) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, decimals: int | None = None) -> Any:
        rounded = selection.round(self, decimals or 0)
        if decimals is None:
            rounded = creation.asarray(rounded, int)
        rounded.weak = decimals is None or is_number(self)
        return rounded
