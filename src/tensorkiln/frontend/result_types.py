"""Holding what a loop's body or a branch gives against the type that it must have."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import DTypeError, ShapeError
from tensorkiln.frontend.operands import Operand, dtype_of, is_weak, term_of
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.operators import Term


def fitted(
    result: Operand, wanted: TensorType, first: str, second: str, free: Sequence[Symbol] = ()
) -> Term:
    """Any size will do where `wanted` has one of the `free` symbols."""
    may_convert = is_weak(result) and (wanted.dtype.is_float or wanted.dtype.is_integer)
    loses_fraction = dtype_of(result).is_float and not wanted.dtype.is_float
    term = term_of(result, wanted.dtype if may_convert and not loses_fraction else None)
    complaint = f"{first} {wanted}, but {second} {term.type}"
    if term.dtype is not wanted.dtype:
        raise DTypeError(complaint)
    if term.rank != wanted.rank or any(map(_surely_differ, term.shape, wanted.shape)):
        raise ShapeError(complaint)
    pairs = zip(term.shape, wanted.shape, strict=True)
    return term.conformed(tuple(own if size in free else size for own, size in pairs))


def _surely_differ(a: Size, b: Size) -> bool:
    return sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a)
