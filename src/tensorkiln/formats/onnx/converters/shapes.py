"""Constants, shapes, and operators that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import FormatError, ShapeError
from tensorkiln.formats.onnx.context import Integers, NodeContext, choice
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema, standard_schema
from tensorkiln.formats.onnx.sub_byte import stored_value
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.formats.onnx.values import Argument
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.slices import slice_range
from tensorkiln.graph.types import broadcast_guards, broadcast_shapes
from tensorkiln.operators import Term
from tensorkiln.operators.composites import pad_with_copies
from tensorkiln.operators.elementwise import Ceil, Min
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import Unfold, Window
from tensorkiln.tensor.dtypes import Array, DType

_ANY_VALUE = standard_schema("", "Identity", 16)
_RANGE = Schema.parse(
    "start: T, limit: T, delta?: T", "Y", types="T: float | double | int16 | int32 | int64"
)
_TRILU = Schema.parse("X, k?: int64", "Y", "upper: int = 1")
_DYNAMIC_SLICE = Schema.parse("data, starts: I, ends: I, axes?: I", "Y", types="I: int32 | int64")
_PAD = Schema.parse("data, pads: int64, value?", "output", "mode: string = 'constant'")
_UNFOLD = Schema.parse("input", "output", "size: int, dim: int = -1, step: int = 1")


@converts("Identity")
@converts("MemcpyFromHost", "MemcpyToHost", schema=_ANY_VALUE)
def identity(ctx: NodeContext, x: Argument) -> Argument:
    return x


@converts("Constant", ignoring=["value"])
def constant(
    ctx: NodeContext,
    *,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Term:
    forms = {
        None: (sparse_value,),
        DType.float32: (value_float, value_floats),
        DType.int64: (value_int, value_ints),
        DType.string: (value_string, value_strings),
    }
    given = [(it, dtype) for dtype, pair in forms.items() for it in pair if it is not None]
    if (count := len(given) + ("value" in ctx.attributes)) != 1:
        raise FormatError(f"it must have one value, not {count}")
    if not given:
        return ctx.writer.term(stored_value(ctx.scope, ctx.attributes["value"].t))
    return ctx.writer.constant(*given[0])


@converts("ConstantOfShape")
def constant_of_shape(ctx: NodeContext, shape: Term, *, value: Array | None = None) -> Term:
    fill = np.float32(0) if value is None else value.reshape(())
    return ctx.writer.constant(fill).expand(ctx.shape(shape))


@converts("Shape")
def shape_of(ctx: NodeContext, x: Term, *, start: int = 0, end: int | None = None) -> Term:
    return ctx.writer.sizes(x.shape[start:end])


@converts("Size")
def size_of(ctx: NodeContext, x: Term) -> Term:
    return ctx.writer.sizes([x.type.size], ())


@converts("Range", ignoring=["stash_type"])
@converts("Range", domain=MICROSOFT, schema=_RANGE)
def range_of(ctx: NodeContext, start: Term, limit: Term, delta: Term | None = None) -> Term:
    dtype, delta = start.dtype, delta or start.coerce(1)
    start, limit, delta = (x.reshape(()).widened() for x in (start, limit, delta))
    if dtype.is_float:
        span = limit.astype(DType.float64) - start.astype(DType.float64)
        count = ctx.size(Ceil()(span / delta.astype(DType.float64)).astype(DType.int64))
    else:
        step = ctx.size(delta)
        ctx.writer.require(Guard(sizes.maximum(step, -step) - 1, "the step is {}", (step,)))
        first, last = ctx.size(start), ctx.size(limit)
        count = -((first - last) // step)
        if dtype is DType.int64 and first != 0 and ctx.is_data_dependent(first, last):
            count = ctx.size(_count_of_steps(start, limit, delta))
    counter = ctx.writer.iota(ctx.dimension(sizes.maximum(count, 0)))
    return (start + counter.astype(start.dtype) * delta).astype(dtype)


def _count_of_steps(start: Term, limit: Term, delta: Term) -> Term:
    """In uint64, as the distance between two numbers may be beyond int64."""
    low, high = (delta < 0).where(limit, start), (delta < 0).where(start, limit)
    steps = ((high - low).astype(DType.uint64) - 1) / abs(delta).astype(DType.uint64)
    return (low < high).where(Min()(steps, sizes.MAX_FREE_SIZE).astype(DType.int64) + 1, 0)


@converts("EyeLike")
def eye_like(ctx: NodeContext, x: Term, *, k: int, dtype: int | None = None) -> Term:
    x.type.require_rank(2)
    diagonal = (x.positions(0) + k).equals(x.positions(1))
    return diagonal.astype(element_type(dtype) if dtype else x.dtype)


@converts("Trilu")
@converts("Trilu", domain=MICROSOFT, schema=_TRILU)
def trilu(ctx: NodeContext, x: Term, k: Term | None = None, *, upper: int) -> Term:
    offset = x.positions(-1) - x.positions(-2)
    diagonal = 0 if k is None else k.reshape(())
    return (offset >= diagonal if upper else offset <= diagonal).where(x, 0)


@converts("Reshape", ignoring=["consumed_inputs"])
def reshape(
    ctx: NodeContext, x: Term, shape: Integers | None = None, *, allowzero: int = 0
) -> Term:
    if shape is None:  # before opset 5 it is an attribute, which the schema leaves optional
        raise FormatError("its attribute 'shape' is missing")
    entries = ctx.sizes_of_axes(shape)
    if entries.count(-1) > 1:
        raise ShapeError("more than one size is -1")
    for entry in entries:
        ctx.writer.require(guards.at_most(-1, entry, "the size {1} is negative"))
    if not allowzero:
        entries = [_resolve_zero(ctx, x, axis, entries) for axis in range(len(entries))]
    if -1 in entries or all(entry in x.shape or sizes.at_most(0, entry) for entry in entries):
        others = sizes.product(entry for entry in entries if entry != -1)
        if others == 0 and -1 in entries:
            raise ShapeError("the size -1 cannot be worked out beside a size of 0")
        entries = [x.type.size // others if entry == -1 else entry for entry in entries]
    else:
        others = ctx.dimension(sizes.product(sizes.maximum(entry, -entry) for entry in entries))
        missing = x.type.size // sizes.maximum(others, 1)
        entries = [entry + sizes.is_negative(entry) * (missing + 1) for entry in entries]
    return x.reshape(map(ctx.dimension, entries))


def _resolve_zero(ctx: NodeContext, x: Term, axis: int, entries: list[Size]) -> Size:
    """A 0 copies the input's size. A symbolic entry is kept, with a guard for when it is 0."""
    entry = entries[axis]
    if axis >= x.rank or entry == x.shape[axis]:
        return entry
    if isinstance(entry, int) or ctx.is_data_dependent(entry):
        return entry + sizes.is_zero(entry) * x.shape[axis]
    others = sizes.product(size for other, size in enumerate(x.shape) if other != axis)
    harmless = sizes.maximum(entry - 1, -entry - 1, -x.shape[axis], others - 1)
    message = f"a size that is computed as 0 would copy axis {axis} of an empty input"
    ctx.writer.require(Guard(harmless, message, ()))
    return entry


@converts("Flatten")
def flatten(ctx: NodeContext, x: Term, *, axis: int) -> Term:
    axis = axis if axis == x.rank else x.type.axis(axis)
    return x.reshape([sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(ctx: NodeContext, x: Term, axes: Integers | None = None) -> Term:
    chosen = [] if axes is None else ctx.integers(axes)
    if not chosen and not isinstance(axes, Term):
        chosen = [axis for axis, size in enumerate(x.shape) if ctx.is_one(size)]
    for axis in x.type.axes(chosen):
        ctx.writer.require(guards.equal(x.shape[axis], 1, f"axis {axis} has size {{}}, not {{}}"))
    return x.squeeze(*chosen)


@converts("Unsqueeze")
@converts("ExpandDims", domain=MICROSOFT, schema=Schema.parse("X, axis: int32", "Y"))
def unsqueeze(ctx: NodeContext, x: Term, axes: Integers) -> Term:
    return x.unsqueeze(*ctx.integers(axes))


@converts("Transpose")
def transpose(ctx: NodeContext, x: Term, *, perm: list[int] | None = None) -> Term:
    return x.transpose(*(perm or reversed(range(x.rank))))


@converts("Expand")
def expand(ctx: NodeContext, x: Term, shape: Term) -> Term:
    wanted = tuple(ctx.shape(shape))
    result = broadcast_shapes(x.shape, wanted)
    for guard in broadcast_guards([wanted], result):
        ctx.writer.require(guard)
    return x.expand(result)


@converts("Tile")
def tile(ctx: NodeContext, x: Term, repeats: Term) -> Term:
    counts = ctx.shape(repeats)
    if len(counts) != x.rank:
        raise ShapeError(f"there are {len(counts)} repeats for {x.rank} axes")
    for axis, count in enumerate(counts):
        if count != 1:
            x = x.repeated(axis, count, whole=True)
    return x


@converts("Concat")
def concat(ctx: NodeContext, *inputs: Term, axis: int) -> Term:
    """Exporters write an empty list as an input of shape [0], whatever the others' rank is."""
    pieces = [x for x in inputs if x.shape != (0,)] or list(inputs)
    if len({x.rank for x in pieces}) == 1:
        pieces = _without_empty_misfits(ctx, pieces, pieces[0].type.axis(axis))
    return concatenate(pieces, axis)


def _without_empty_misfits(ctx: NodeContext, pieces: list[Term], axis: int) -> list[Term]:
    """As in ONNX Runtime, a piece that adds nothing need not have the others' sizes."""
    lengths = [x.shape[axis] for x in pieces]
    columns = [
        {*it} for n, it in enumerate(zip(*(x.shape for x in pieces), strict=True)) if n != axis
    ]
    spreads = [sizes.maximum(*it) - sizes.minimum(*it) for it in columns if len(it) > 1]
    if not spreads or all(sizes.at_most(1, length) for length in lengths):
        return pieces
    has_misfit = sizes.minimum(1 - sizes.minimum(1, *lengths), sizes.maximum(*spreads))
    if not ctx.guess(has_misfit, [0], instead_of="an empty piece has other sizes than the rest"):
        return pieces
    empty = [ctx.guess(sizes.is_zero(it), [0], instead_of="a piece is empty") for it in lengths]
    return [x for x, is_empty in zip(pieces, empty, strict=True) if not is_empty] or pieces[:1]


@converts("Split")
def split(
    ctx: NodeContext,
    x: Term,
    split: Integers | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
) -> tuple[Term, ...]:
    size = x.shape[x.type.axis(axis)]
    count = num_outputs or len(ctx.node.output)
    lengths = [] if split is None else ctx.lengths(split)
    if not lengths:
        if count != len(ctx.node.output):
            raise ShapeError(f"it has {len(ctx.node.output)} outputs, not {count}")
        length = sizes.ceildiv(size, count) if num_outputs else size // count
        lengths = [length] * (count - 1) + [size - length * (count - 1) if num_outputs else length]
    return tuple(split_into(ctx, x, axis, lengths))


def split_into(ctx: NodeContext, x: Term, axis: int, lengths: list[Size]) -> list[Term]:
    message = "parts that add up to {} cannot be cut from a size of {}"
    starts = sizes.running_totals(lengths)
    ctx.writer.require(guards.equal(starts[-1], x.shape[x.type.axis(axis)], message))
    return [x.slice(axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@converts("Slice")
@converts("DynamicSlice", schema=_DYNAMIC_SLICE)
def slice_of(
    ctx: NodeContext,
    x: Term,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Term:
    firsts, lasts = ctx.sizes(starts), ctx.sizes(ends)
    chosen = x.type.axes(range(len(firsts)) if axes is None else ctx.integers(axes))
    strides = [1] * len(firsts) if steps is None else ctx.integers(steps)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        if step == 0:
            raise ShapeError("a step cannot be 0")
        size = x.shape[axis]
        start, count = slice_range(size, first, last, step, starts_inside=True)
        if step < 0:
            start, count = sizes.maximum(start, 0), sizes.minimum(count, size)
        step = max(min(step, 2**40), -(2**40))  # keeps address arithmetic within 64 bits
        x = x.slice(axis, ctx.dimension(start), ctx.dimension(count), step)
    return x


@converts("Pad")
@converts("Pad", domain=MICROSOFT, schema=_PAD)
def pad(
    ctx: NodeContext,
    x: Term,
    pads: Integers,
    value: Term | float | None = None,
    axes: Term | None = None,
    *,
    mode: str,
) -> Term:
    amounts = ctx.sizes(pads)
    chosen = x.type.axes(range(x.rank) if axes is None else ctx.integers(axes))
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"there are {len(amounts)} pads for {len(chosen)} axes")
    ends = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    added = [ends.get(axis, (0, 0)) for axis in range(x.rank)]
    before, after = ([ctx.dimension(sizes.maximum(it[side], 0)) for it in added] for side in (0, 1))
    if mode == "constant":
        fill = 0 if value is None or (isinstance(value, Term) and value.type.size == 0) else value
        return _cropped(ctx, x.pad(before, after, x.coerce(fill).reshape(())), added)
    x = _cropped(ctx, x, added)
    choice(dict.fromkeys(("edge", "reflect", "wrap")), mode, "the mode")
    for axis, (front, back) in enumerate(zip(before, after, strict=True)):
        x = pad_with_copies(x, axis, front, back, mode)
    return x


def _cropped(ctx: NodeContext, x: Term, added: list[tuple[Size, Size]]) -> Term:
    """Negative padding takes elements away."""
    for axis, ends in enumerate(added):
        front, back = (ctx.dimension(sizes.maximum(-end, 0)) for end in ends)
        if (front, back) != (0, 0):
            is_dynamic = ctx.is_data_dependent(*ends)
            x = x.slice(axis, front, ctx.dimension(x.shape[axis] - front - back, always=is_dynamic))
    return x


@converts("CenterCropPad")
def center_crop_pad(
    ctx: NodeContext, x: Term, shape: Term, *, axes: list[int] | None = None
) -> Term:
    for axis, size in zip(x.type.axes(axes or range(x.rank)), ctx.shape(shape), strict=True):
        kept = sizes.minimum(x.shape[axis], size)
        before = (size - kept) // 2
        x = x.slice(axis, (x.shape[axis] - kept) // 2, kept)
        x = x.pad_axis(axis, before, size - kept - before)
    return x


@converts("Crop", schema=Schema.parse("input", "output", "border: ints, scale?: ints"))
def crop(ctx: NodeContext, x: Term, *, border: list[int], scale: Sequence[int] = ()) -> Term:
    """`border` is left, top, right and bottom. `scale` is the result's height and width."""
    x.type.require_rank(4)
    if len(border) != 4 or len(scale) not in (0, 2) or min([*border, *scale]) < 0:
        raise ShapeError(f"it cannot crop by a border of {border} and a scale of {list(scale)}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.slice(2, top, height).slice(3, left, width)


@converts("UnfoldTensor", domain=MICROSOFT, schema=_UNFOLD)
def unfold(ctx: NodeContext, x: Term, *, dim: int, size: int, step: int) -> Term:
    """PyTorch's `unfold`: the axis counts windows, and a new last one runs through each."""
    rows = x.moveaxis(dim, -1)
    leading, window = rows.shape[:-1], Window(size, step)
    windows = Unfold((window,))(rows.reshape((sizes.product(leading), 1, rows.shape[-1])))
    return windows.reshape((*leading, *windows.shape[2:])).moveaxis(-2, x.type.axis(dim))


@converts("DepthToSpace")
def depth_to_space(ctx: NodeContext, x: Term, *, blocksize: int, mode: str = "DCR") -> Term:
    x.type.require_rank(4)
    depth = x.shape[1] // blocksize**2
    if choice({"DCR": True, "CRD": False}, mode, "the mode"):
        blocks = x.split_axis(1, (blocksize, blocksize, depth)).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.split_axis(1, (depth, blocksize, blocksize)).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape((x.shape[0], depth, x.shape[2] * blocksize, x.shape[3] * blocksize))


@converts("SpaceToDepth")
def space_to_depth(ctx: NodeContext, x: Term, *, blocksize: int, mode: str = "DCR") -> Term:
    x.type.require_rank(4)
    rows, columns = (size // blocksize for size in x.shape[2:])
    blocks = x.reshape((*x.shape[:2], rows, blocksize, columns, blocksize))
    order = choice({"DCR": (3, 5, 1), "CRD": (1, 3, 5)}, mode, "the mode")
    return blocks.transpose(0, *order, 2, 4).merge_axes(1, 4)
