"""ONNX Runtime's linear algebra beyond the standard: distances, inverses and 16-bit products."""

from __future__ import annotations

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.loops import Capture, emit_counted_loop
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema, float_schema
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import guards
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Sqrt
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import DType

_CDIST = float_schema("A: T, B: T", "metric: string = 'sqeuclidean'")
_MATMUL_16 = Schema.parse("A: int16 | uint16, B: int16 | uint16", "Y")


@converts("CDist", domain=MICROSOFT, schema=_CDIST)
def distances(ctx: NodeContext, a: Term, b: Term, *, metric: str) -> Term:
    """Between each row of `a` and each row of `b`, by one matrix product."""
    takes_root = choice({"euclidean": True, "sqeuclidean": False}, metric, "the metric")
    for rows in a, b:
        rows.type.require_rank(2)
    squares = (a @ b.transposed()) * -2 + (a * a).sum([1], keepdims=True) + (b * b).sum([1])
    squares = abs(squares)  # rounding may take a distance of 0 below it
    return Sqrt()(squares) if takes_root else squares


@converts("MatMulInteger16", domain=MICROSOFT, schema=_MATMUL_16)
def matmul_16(ctx: NodeContext, a: Term, b: Term) -> Term:
    dtype = DType.uint32 if a.dtype is b.dtype is DType.uint16 else DType.int32
    return a.astype(dtype) @ b.astype(dtype)


@converts("Inverse", domain=MICROSOFT, schema=float_schema("X: T"))
def inverse(ctx: NodeContext, x: Term) -> Term:
    """Gauss-Jordan elimination, with partial pivoting, of each matrix beside the identity."""
    x.type.require_rank(2, or_more=True)
    size = x.shape[-1]
    ctx.writer.require(guards.equal(x.shape[-2], size, "a {} by {} matrix is not square"))
    matrices = x.widened().reshape((*x.shape[:-2], size, size)).merge_axes(0, x.rank - 2)
    identity = matrices.positions(1).equals(matrices.positions(2)).astype(matrices.dtype)
    augmented = concatenate([matrices, identity.expand(matrices.shape)], 2)
    (reduced,) = emit_counted_loop(ctx, size, [augmented], _eliminate_column)
    return reduced.slice(2, size, size).reshape(x.shape).astype(x.dtype)


def _eliminate_column(scope: Scope, capture: Capture, step: Term, state: list[Term]) -> list[Term]:
    (matrices,) = state
    column = matrices.gather(step, 2)
    batch, rows = column.positions(0), column.positions(1)
    pivot = ArgExtreme(1).decompose((rows < step).where(-1, abs(column)))
    pivot_row = Take()(matrices, batch, pivot) / Take()(column, batch, pivot).unsqueeze(2)
    swapped = rows.equals(pivot).where(step, rows)  # the row that `pivot_row` displaces moves there
    factors = Take()(column, batch, swapped).unsqueeze(2)
    others = Take()(matrices, batch, swapped) - factors * pivot_row
    return [rows.equals(step).unsqueeze(1).where(pivot_row, others)]
