"""Sampling images at coordinates that depend on data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.convolution import WINDOW_ATTRIBUTES, windows_over
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.converters.resampling import cubic_weights, interpolated_type
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.types import broadcast_shapes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import And, Floor, Min, Round
from tensorkiln.operators.sampling import Interpolate, Taps, sample
from tensorkiln.operators.windows import Unfold
from tensorkiln.tensor.dtypes import DType

_GRID_SAMPLE = float_schema(
    "X: T, Grid: T",
    "mode: string = 'bilinear', padding_mode: string = 'zeros', align_corners: int = 0",
)
_CROP_AND_RESIZE = float_schema(
    "X: T, rois: T, batch_indices: int32, crop_size: int32",
    "mode: string = 'bilinear', extrapolation_value: float = 0",
)


def _nearest_taps(coordinate: Term) -> Taps:
    return [(Round()(coordinate), coordinate.coerce(1))]


def _cubic_taps(coordinate: Term) -> Taps:
    places = [Floor()(coordinate) + offset for offset in range(-1, 3)]
    return [(place, cubic_weights(abs(place - coordinate), -0.75)) for place in places]


def _interpolated(images: Term, which: Term, points: Sequence[Term]) -> Term:
    """`Interpolate`, at points that broadcast to any shape whose first axis goes with `which`."""
    shape = broadcast_shapes(*(it.shape for it in points))
    rows = (it.expand(shape).merge_axes(1, len(shape)) for it in points)
    pixels = Interpolate()(images, which.astype(DType.int64), *rows)
    return pixels.reshape((*shape, images.shape[-1]))


@converts("GridSample")
@converts("GridSample", domain=MICROSOFT, schema=_GRID_SAMPLE)
def grid_sample(
    ctx: NodeContext, x: Term, grid: Term, *, mode: str, padding_mode: str, align_corners: int
) -> Term:
    filters = {"nearest": _nearest_taps, "linear": None, "cubic": _cubic_taps}
    taps_at = choice(filters, mode.removeprefix("bi"), "the mode")
    reflects = choice({"zeros": None, "border": False, "reflection": True}, padding_mode, "padding")
    grid.type.require_rank(x.rank, "the grid")
    working = DType.float64 if grid.dtype is DType.float64 else interpolated_type(x.dtype)
    images = (x if taps_at is _nearest_taps else x.astype(working)).moveaxis(1, -1)

    def apply_padding(place: Term, size: Size) -> Term:
        if reflects:
            low, span = (0, place.coerce(size - 1)) if align_corners else (-0.5, place.coerce(size))
            phase = abs(place - low) % (span * 2)
            place = span.equals(0).where(0, Min()(phase, span * 2 - phase) + low)
        return place if reflects is None else place.clip(0, size - 1)

    places = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.at(-1, x.rank - 3 - axis).astype(working) + 1
        places.append((unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2, size))
    batch = ctx.writer.iota(grid.shape[0])
    if taps_at is None:
        y = _interpolated(images, batch, [apply_padding(*it) for it in places])
    else:
        taps = [[(apply_padding(at, size), w) for at, w in taps_at(it)] for it, size in places]
        y = sample(images, batch.along(0, x.rank - 1), taps)
    return y.moveaxis(-1, 1).astype(x.dtype)


@converts("CropAndResize", domain=MICROSOFT, schema=_CROP_AND_RESIZE)
def crop_and_resize(
    ctx: NodeContext,
    x: Term,
    boxes: Term,
    batch: Term,
    crop_size: Term,
    *,
    mode: str,
    extrapolation_value: float,
) -> Term:
    """A box is top, left, bottom and right, where 0 and 1 are the outermost pixels."""
    is_nearest = choice({"bilinear": False, "nearest": True}, mode.lower(), "the mode")
    x.type.require_rank(4)
    batch.type.require_rank(1, "the batch indices")
    corners = with_shape(boxes, (*batch.shape, 4), "the boxes").widened()
    places, inside = [], []
    for axis, count in enumerate(ctx.shape(with_shape(crop_size, (2,), "the crop size"))):
        start, end = (corners.at(1, column).along(0, 3) for column in (axis, axis + 2))
        steps, last = ctx.writer.iota(count).along(1 + axis, 3), x.shape[2 + axis] - 1
        stride = (end - start) * last / sizes.maximum(count - 1, 1)
        place = start * last + steps.astype(start.dtype) * stride
        # Rounding must not push the last sample outside the image.
        place = steps.equals(count - 1).where(end * last, place)
        place = (steps.coerce(count) > 1).where(place, (start + end) / 2 * last)
        places.append(place)
        inside.append((place >= 0) & (place <= last))
    images = x.widened().moveaxis(1, -1)
    if is_nearest:
        taps = [_nearest_taps(Floor()(it + 0.5)) for it in places]
        pixels = sample(images, batch.along(0, 3), taps)
    else:
        pixels = _interpolated(images, batch, [it.astype(images.dtype) for it in places])
    crops = reduce(And(), inside).unsqueeze(-1).where(pixels, extrapolation_value)
    return crops.moveaxis(-1, 1).astype(x.dtype)


@converts("AffineGrid")
def affine_grid(ctx: NodeContext, theta: Term, size: Term, *, align_corners: int) -> Term:
    batch, _, *extents = ctx.shape(size)
    rank = len(extents)
    theta.type.require_rank(3, "theta")
    matrices = theta.widened().ensure_shape((batch, rank, rank + 1))
    columns = matrices.reshape((batch, *[1] * rank, rank, rank + 1))
    grid = columns.at(-1, rank)
    for axis, extent in enumerate(extents):
        places = ctx.writer.iota(extent).astype(matrices.dtype) * 2
        units = places / sizes.maximum(extent - 1, 1) if align_corners else (places + 1) / extent
        grid = grid + columns.at(-1, rank - 1 - axis) * (units - 1).along(1 + axis, rank + 2)
    return grid.astype(theta.dtype)


@converts("DeformConv", ignoring=WINDOW_ATTRIBUTES)
def deformable_conv(
    ctx: NodeContext,
    x: Term,
    w: Term,
    offset: Term,
    bias: Term | None = None,
    mask: Term | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
) -> Term:
    windows = windows_over(ctx, x, w.shape[2:])
    rank, kernel = len(windows), [window.taps for window in windows]
    batch, channels, positions = x.shape[0], x.shape[1], Unfold(windows).positions(x.type)
    images = x.widened().split_axis(1, (offset_group, channels // offset_group)).merge_axes(0, 2)

    def by_tap(given: Term, *parts: int) -> Term:
        """As `[batch * offset groups, *positions, *kernel, *parts]`."""
        split = given.widened().reshape((images.shape[0], *kernel, *parts, *positions))
        spatial = split.rank - rank
        return split.transpose(0, *range(spatial, split.rank), *range(1, spatial))

    shifts = by_tap(offset.ensure_shape((batch, offset.shape[1], *positions)), rank)
    points = []
    for axis, window in enumerate(windows):
        shift = shifts.at(-1, axis)
        start = shift.positions(1 + axis) * window.stride - window.before
        regular = start + shift.positions(1 + rank + axis) * window.dilation
        points.append(regular.astype(shift.dtype) + shift)
    points += [] if mask is None else [by_tap(mask)]
    sampled = _interpolated(images.moveaxis(1, -1), ctx.writer.iota(images.shape[0]), points)
    # The patches are the left operand, so that the filters can be packed.
    count, taps, depth = sizes.product(positions), math.prod(kernel), w.shape[1]
    patches = sampled.reshape((batch, offset_group, count, taps, images.shape[1])).moveaxis(1, 3)
    patches = patches.reshape((batch, count, taps, group, depth)).moveaxis(3, 1).merge_axes(3, 5)
    filters = w.widened().reshape((group, w.shape[0] // group, depth, taps)).transpose(0, 3, 2, 1)
    y = (patches @ filters.merge_axes(1, 3)).transposed().reshape((batch, w.shape[0], *positions))
    return (y + bias.widened().along(1, x.rank) if bias else y).astype(x.dtype)
