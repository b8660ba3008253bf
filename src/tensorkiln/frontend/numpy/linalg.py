"""Products, determinants, diagonals and triangles, with NumPy's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from tensorkiln.errors import OptionError, ShapeError
from tensorkiln.frontend.numpy import reductions
from tensorkiln.frontend.numpy.elementwise import matmul, multiply
from tensorkiln.frontend.numpy.manipulation import moveaxis
from tensorkiln.frontend.operands import (
    Operand,
    as_float,
    as_rows,
    axes_of,
    integer,
    promoted,
    size_of,
    term_of,
)
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators import einsum as summation
from tensorkiln.operators.linalg import Det
from tensorkiln.tensor.dtypes import DType


@operation
def dot(a: Operand, b: Operand) -> Any:
    left, right = term_of(a), term_of(b)
    if 0 in (left.rank, right.rank):
        return multiply(left, right)
    return matmul(left, right) if right.rank <= 2 else tensordot(left, right, (-1, -2))


@operation
def tensordot(a: Operand, b: Operand, axes: int | Sequence[int | Iterable[int]] = 2) -> Term:
    left, right = term_of(a), term_of(b)
    left_axes, right_axes = (
        axes if isinstance(axes, Sequence) else (range(-integer(axes), 0), range(axes))
    )
    left_axes, right_axes = axes_of(left, left_axes), axes_of(right, right_axes)
    if len(left_axes) != len(right_axes):
        raise ShapeError(f"{len(left_axes)} axes cannot be paired with {len(right_axes)}")
    for one, other in zip(left_axes, right_axes, strict=True):
        message = "paired axes differ in size: {} and {}"
        left.writer.require(guards.equal(left.shape[one], right.shape[other], message))
    rows, columns = as_rows(left, left_axes), as_rows(right, right_axes)
    product = matmul(_as_matrix(rows), _as_matrix(columns).transposed())
    return term_of(product).reshape((*rows.shape[:-1], *columns.shape[:-1]))


def _as_matrix(rows: Term) -> Term:
    return rows.merge_axes(0, rows.rank - 1)


@operation
def outer(a: Operand, b: Operand) -> Any:
    left, right = term_of(a), term_of(b)
    return multiply(left.reshape([left.type.size, 1]), right.reshape([right.type.size]))


@operation
def einsum(subscripts: str, *operands: Operand, optimize: object = False) -> Term:
    """Multiplies in the cheapest order that opt_einsum finds, whatever `optimize` is."""
    if not isinstance(subscripts, str) or not operands:
        raise OptionError('it takes a string such as "ij,jk->ik", and then the operands')
    factors = promoted(*operands)
    if factors[0].dtype is DType.bool:
        return summation.einsum(subscripts, *(x.astype(DType.int64) for x in factors)) > 0
    return summation.einsum(subscripts, *factors)


@operation
def det(x: Operand) -> Term:
    return Det()(as_float(x))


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
    indices = term.writer.iota(count) * (columns + 1) + (row * columns + column)
    return term.merge_axes(term.rank - 2, term.rank).gather(indices, -1)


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
