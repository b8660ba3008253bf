"""Gathering, scattering and selecting."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.graph import sizes
from tensorkiln.graph.types import normalise_axis
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Rem
from tensorkiln.operators.indexing import Put, Take
from tensorkiln.operators.selection import ArgTop, Unique
from tensorkiln.operators.size_ops import NonZero
from tensorkiln.tensor.dtypes import DType


def _put_mean(x: Term, updates: Term, *indices: Term) -> Term:
    """The mean includes the element that was there. Integers round down."""
    dtype = DType.float64 if x.dtype.is_float else DType.int64
    one = x.writer.constant(1, dtype)
    counts = Put("add")(one.expand(x.shape), one, *indices)
    if x.dtype.is_float:
        totals = Put("add")(x.astype(dtype), updates.astype(dtype), *indices)
        return (totals / counts).astype(x.dtype)
    # Quotients and remainders are summed apart, as the sum itself may overflow.
    wide = DType.uint64 if x.dtype is DType.uint64 else dtype
    counts = counts.astype(wide)
    parts = [(x.astype(wide), counts), (updates.astype(wide), Take()(counts, *indices))]
    quotients = Put("add")(*(part / count for part, count in parts), *indices)
    rests = Put("add")(*(Rem()(part, count) for part, count in parts), *indices)
    return (quotients + (rests - rests % counts) / counts).astype(x.dtype)


_SCATTERS: dict[str, Callable[..., Term]] = {
    "none": Put("replace"),
    "add": Put("add"),
    "mul": Put("mul"),
    "max": Put("max"),
    "min": Put("min"),
    "mean": _put_mean,
}


@converts("Gather")
def gather(ctx: NodeContext, x: Term, indices: Term, *, axis: int) -> Term:
    return x.gather(indices, axis)


def _along_axis(x: Term, indices: Term, axis: int) -> list[Term]:
    """An index for every axis: `indices` on one of them, and their own position on the others."""
    indices.type.require_rank(x.rank, "the indices")
    axis = x.type.axis(axis)
    return [indices if other == axis else indices.positions(other) for other in range(x.rank)]


@converts("GatherElements")
def gather_elements(ctx: NodeContext, x: Term, indices: Term, *, axis: int) -> Term:
    return Take()(x, *_along_axis(x, indices, axis))


@converts("Scatter", "ScatterElements")
def scatter_elements(
    ctx: NodeContext, x: Term, indices: Term, updates: Term, *, axis: int, reduction: str = "none"
) -> Term:
    put = choice(_SCATTERS, reduction, "the reduction")
    return put(x, updates, *_along_axis(x, indices, axis))


def _coordinates(ctx: NodeContext, indices: Term) -> list[Term]:
    indices.type.require_rank(1, "the indices", or_more=True)
    return [indices.at(-1, axis) for axis in range(ctx.fixed(indices.shape[-1]))]


@converts("GatherND")
@converts("GatherND", domain=MICROSOFT, schema=Schema.parse("data, indices: int32 | int64", "Y"))
def gather_nd(ctx: NodeContext, x: Term, indices: Term, *, batch_dims: int = 0) -> Term:
    coordinates = _coordinates(ctx, indices)
    if not coordinates:
        raise ShapeError("the indices' last axis is empty")
    return Take()(x, *map(coordinates[0].positions, range(batch_dims)), *coordinates)


@converts("ScatterND")
def scatter_nd(
    ctx: NodeContext, x: Term, indices: Term, updates: Term, *, reduction: str = "none"
) -> Term:
    put = choice(_SCATTERS, reduction, "the reduction")
    if coordinates := _coordinates(ctx, indices):
        return put(x, updates, *coordinates)
    return put(x.unsqueeze(0), updates, indices.coerce(0).expand(indices.shape[:-1])).squeeze(0)


@converts("TensorScatter")
def tensor_scatter(
    ctx: NodeContext, cache: Term, update: Term, starts: Term | None = None, *, axis: int, mode: str
) -> Term:
    axis = cache.type.axis(axis)
    rows = ctx.writer.iota(update.shape[axis])
    rows = rows if starts is None else rows + starts.along(0, axis + 1)
    if choice({"linear": False, "circular": True}, mode, "the mode"):
        rows = rows % cache.shape[axis]
    leading = [ctx.writer.iota(cache.shape[other]).along(other, axis + 1) for other in range(axis)]
    return Put()(cache, update, *leading, rows)


@converts("OneHot")
def one_hot(ctx: NodeContext, indices: Term, depth: Term, values: Term, *, axis: int) -> Term:
    count = ctx.dimension(ctx.size(depth.astype(DType.int64)))
    axis = normalise_axis(axis, indices.rank + 1)
    hot = indices.astype(DType.int64).unsqueeze(axis)
    hot = (hot < 0).where(hot + count, hot) if ctx.opset >= 11 else hot
    places = ctx.writer.iota(count).along(axis, hot.rank)
    return hot.equals(places).where(values.at(0, 1), values.at(0, 0))


@converts("ReverseSequence")
def reverse_sequence(
    ctx: NodeContext, x: Term, lengths: Term, *, batch_axis: int, time_axis: int
) -> Term:
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError("the batch and time axes must be 0 and 1")
    return reversed_in_time(x, lengths, time_axis)


def reversed_in_time(x: Term, lengths: Term, time_axis: int) -> Term:
    """The first `lengths[b]` steps of each sequence reversed. Time and batch are the first axes."""
    times = x.writer.iota(x.shape[time_axis]).along(time_axis, 2)
    batch = x.writer.iota(x.shape[1 - time_axis]).along(1 - time_axis, 2)
    lengths = lengths.ensure_shape((x.shape[1 - time_axis],))
    ends = lengths.astype(DType.int64).along(1 - time_axis, 2)
    sources = (times < ends).where(ends - 1 - times, times)
    return Take()(x, *([batch, sources] if time_axis else [sources, batch]))


@converts("NonZero")
def non_zero(ctx: NodeContext, x: Term) -> Term:
    return NonZero(sizes.fresh_symbol("found"))(x)


@converts("Compress")
def compress(ctx: NodeContext, x: Term, condition: Term, *, axis: int | None = None) -> Term:
    condition.type.require_rank(1, "the condition")
    kept = non_zero(ctx, condition).squeeze(0)
    return x.reshape([x.type.size]).gather(kept) if axis is None else x.gather(kept, axis)


@converts("TopK", ignoring=["sorted"])
def top_k(
    ctx: NodeContext, x: Term, k: Term | int, *, axis: int, largest: int = 1
) -> tuple[Term, Term]:
    count, axis = ctx.dimension(ctx.size(k)), x.type.axis(axis)
    indices = ArgTop(axis, descending=bool(largest), count=count)(x)
    return Take()(x, *_along_axis(x, indices, axis)), indices


@converts("Unique")
def unique(ctx: NodeContext, x: Term, *, sorted: int, axis: int | None = None) -> tuple[Term, ...]:
    x, axis = (x.reshape([x.type.size]), 0) if axis is None else (x, x.type.axis(axis))
    first, inverse, counts = Unique(sizes.fresh_symbol("unique"), axis, bool(sorted)).results(x)
    return x.gather(first, axis), first, inverse, counts


@converts("Unique", domain=MICROSOFT, schema=Schema.parse("x", "y, idx, counts"))
def unique_in_order(ctx: NodeContext, x: Term) -> tuple[Term, ...]:
    x.type.require_rank(1)
    values, _, inverse, counts = unique(ctx, x, sorted=False)
    return values, inverse, counts
