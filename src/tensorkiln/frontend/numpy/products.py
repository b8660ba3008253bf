"""Products of tensors, with NumPy's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln.errors import OptionError, ShapeError
from tensorkiln.frontend.numpy.ufuncs import matmul, multiply
from tensorkiln.frontend.operands import (
    Operand,
    as_float,
    as_rows,
    axes_of,
    integer,
    promoted,
    term_of,
)
from tensorkiln.frontend.operations import operation
from tensorkiln.graph import guards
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
    ours, theirs = axes if isinstance(axes, Sequence) else (range(-integer(axes), 0), range(axes))
    ours, theirs = axes_of(left, ours), axes_of(right, theirs)
    if len(ours) != len(theirs):
        raise ShapeError(f"{len(ours)} axes cannot be paired with {len(theirs)}")
    for one, other in zip(ours, theirs, strict=True):
        message = "paired axes differ in size: {} and {}"
        left.writer.require(guards.equal(left.shape[one], right.shape[other], message))
    rows, columns = as_rows(left, ours), as_rows(right, theirs)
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
    """Multiplies from left to right, whatever `optimize` is."""
    if not isinstance(subscripts, str) or not operands:
        raise OptionError('it takes a string such as "ij,jk->ik", and then the operands')
    factors = promoted(*operands)
    if factors[0].dtype is DType.bool:
        return summation.einsum(subscripts, *(x.astype(DType.int64) for x in factors)) > 0
    return summation.einsum(subscripts, *factors)


@operation
def det(x: Operand) -> Term:
    return Det()(as_float(x))
