"""Converting the arguments of operations to terms, sizes and axes, with NumPy's type promotion."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from tensorkiln.errors import DTypeError, TracingError
from tensorkiln.frontend.pytrees import flatten
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer
from tensorkiln.graph import Shape, Size, guards, sizes
from tensorkiln.graph.sizes import Expr
from tensorkiln.operators import Term
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.operators.terms import stack
from tensorkiln.tensor.dtypes import Array, DType, plain_array

Operand: TypeAlias = Any  # a tracer, an array, a number, or a nested list of them
Axes: TypeAlias = int | Iterable[int] | None


def is_weak(x: Operand) -> bool:
    """Whether it is weakly typed: a Python int or float adopts the other operand's type."""
    if isinstance(x, Tracer):
        return x.weak and x.value.dtype is not DType.bool
    return type(x) in (int, float)


def is_traced(x: Operand) -> bool:
    return any(isinstance(leaf, Tracer | Term) for leaf in flatten(x)[0])


def term_of(x: Operand, dtype: DType | None = None) -> Term:
    """Convert to a term of the active scope. A weak integer must fit in `dtype`."""
    scope = Scope.active()
    if type(x) in (int, float) and dtype is not None:
        return _number(x, dtype)
    if isinstance(x, Term):
        term = scope.writer.term(x.value)
    elif isinstance(x, Tracer):
        term = scope.term(x.value, x.scope)
    elif isinstance(x, list | tuple) and is_traced(x):
        term = stack(promoted(*x), 0)
    else:
        term = scope.array(_array(x))
    if dtype and is_weak(x) and term.dtype.is_integer and dtype.is_integer:
        _require_fit(term, dtype)
    return term.astype(dtype or term.dtype)


def _array(x: Operand) -> Array:
    array = plain_array(x)
    if array.dtype.name not in DType.__members__:
        kind = f"array of {array.dtype}" if isinstance(x, np.ndarray) else type(x).__name__
        raise DTypeError(f"this {kind} cannot be used as a tensor of numbers")
    return array


def _number(x: float, dtype: DType) -> Term:
    if dtype.is_integer and not dtype.lowest <= x <= dtype.highest:
        raise DTypeError(f"{dtype} cannot hold {x}")
    with np.errstate(over="ignore"):
        return Scope.active().array(np.asarray(x, dtype.numpy))


def _require_fit(number: Term, dtype: DType) -> None:
    if dtype is not number.dtype:
        size = size_of(number)
        inside = sizes.minimum(size - int(dtype.lowest), min(int(dtype.highest), 2**63 - 1) - size)
        number.writer.require(guards.Guard(inside, f"{dtype} cannot hold {{}}", (size,)))


def require_not_negative(x: Term, message: str) -> None:
    x.writer.require(guards.at_most(0, size_of(x.min(range(x.rank))), message))


def dtype_of(x: Operand) -> DType:
    if isinstance(x, Tracer | Term):
        return x.value.dtype
    if isinstance(x, list | tuple) and is_traced(x):
        return common_dtype(*x)
    return DType.of(_array(x).dtype)


def numpy_type(x: Operand) -> np.dtype[Any] | type[int | float]:
    """As `ufunc.resolve_dtypes` takes it."""
    if type(x) in (int, float):
        return type(x)
    dtype = dtype_of(x)
    return (float if dtype.is_float else int) if is_weak(x) else dtype.numpy


def common_dtype(*operands: Operand) -> DType:
    kinds = map(numpy_type, operands)
    try:
        return DType.of(np.result_type(*(it(0) if isinstance(it, type) else it for it in kinds)))
    except TypeError:
        names = " and ".join(dict.fromkeys(str(dtype_of(x)) for x in operands))
        raise DTypeError(f"{names} have no common type") from None


def promoted(*operands: Operand) -> list[Term]:
    dtype = common_dtype(*operands)
    return [term_of(x, dtype) for x in operands]


def as_float(x: Operand) -> Term:
    term = term_of(x)
    return term if term.dtype.is_float else term.astype(DType.float64)


def size_of(x: Operand) -> Size:
    """An integer as a size. One that depends on data gets a new symbol, bound at run time."""
    if isinstance(x, Expr):
        return x
    if not isinstance(x, Tracer | Term):
        return integer(x)
    term = term_of(x)
    if term.rank or not term.dtype.is_integer:
        raise DTypeError(f"a size must be an integer, not {term.type}")
    if (size := Scope.active().assumed_size(term)) is not None:
        return size
    symbol = sizes.fresh_symbol(signed=True)
    ReadSizes((symbol,)).results(term.astype(DType.int64))
    return symbol


def shape_of(given: Operand) -> Shape:
    return tuple(map(size_of, given if is_several(given) else [given]))


def integer(x: Any) -> int:
    try:
        return operator.index(x)
    except TracingError:
        raise
    except TypeError:
        raise DTypeError(f"expected an integer, not {x!r}") from None


def axes_of(x: Term, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.rank))
    return x.type.axes(listed(axis))


def as_rows(x: Term, axes: tuple[int, ...]) -> Term:
    """Move these axes last, in this order, and merge them into one."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return x.transpose(*kept, *axes).merge_axes(len(kept), x.rank)


def listed(numbers: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(map(integer, numbers if is_several(numbers) else [numbers]))


def is_several(given: object) -> TypeGuard[Iterable[Any]]:
    """Whether it is iterable. An array of rank 0 is not, though it has `__iter__`."""
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
