"""Diagonals and triangles, with NumPy's arguments."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from tensorkiln.errors import ShapeError
from tensorkiln.frontend.numpy import reductions
from tensorkiln.frontend.numpy.manipulation import moveaxis
from tensorkiln.frontend.operands import Operand, integer, size_of, term_of
from tensorkiln.frontend.operations import operation
from tensorkiln.frontend.scopes import Scope
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import DType


@operation
def eye(N: Operand, M: Operand = None, k: Operand = 0, dtype: DTypeLike = float) -> Term:
    writer, rows = Scope.active().writer, size_of(N)
    columns = writer.iota(rows if M is None else size_of(M))
    return (writer.iota(rows).unsqueeze(1) + size_of(k)).equals(columns).astype(DType.of(dtype))


def _diagonal_numbers(x: Term) -> Term:
    x.type.require_rank(2, or_more=True)
    return x.positions(-1) - x.positions(-2)


@operation
def tril(x: Operand, k: Operand = 0) -> Term:
    term = term_of(x)
    return (_diagonal_numbers(term) <= size_of(k)).where(term, 0)


@operation
def triu(x: Operand, k: Operand = 0) -> Term:
    term = term_of(x)
    return (_diagonal_numbers(term) >= size_of(k)).where(term, 0)


@operation
def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Term:
    term, offset = term_of(moveaxis(x, (axis1, axis2), (-2, -1))), integer(offset)
    (rows, columns), row, column = term.shape[-2:], max(-offset, 0), max(offset, 0)
    count = sizes.maximum(sizes.minimum(rows - row, columns - column), 0)
    places = term.writer.iota(count) * (columns + 1) + (row * columns + column)
    return term.merge_axes(term.rank - 2, term.rank).gather(places, -1)


@operation
def diag(x: Operand, k: int = 0) -> Any:
    """A matrix's diagonal, or the matrix that has a vector as its diagonal."""
    term, k = term_of(x), integer(k)
    if term.rank == 2:
        return diagonal(term, k)
    if term.rank != 1:
        raise ShapeError(f"it takes a vector or a matrix, not {term.type}")
    size = term.shape[0] + abs(k)
    by_column = term.pad_axis(0, max(k, 0), max(-k, 0))
    return term_of(eye(size, size, k, bool)).where(by_column, 0)


@operation
def trace(
    x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Any:
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype)
