"""Reading images at coordinates that come from data, and grids of such coordinates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.convolution import WINDOW_ATTRIBUTES, windows_over
from tensorkiln.formats.onnx.converters.resize import cubic_weights, interpolated_type
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Add, And, Floor, Min, Mul, Round
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.windows import Unfold
from tensorkiln.tensor.dtypes import DType

Taps: TypeAlias = list[tuple[Term, Term]]  # positions along one axis, with their weights


def _nearest(coordinate: Term) -> Taps:
    return [(Round()(coordinate), coordinate.coerce(1))]


def _linear(coordinate: Term) -> Taps:
    below = Floor()(coordinate)
    return [(below, 1 - (coordinate - below)), (below + 1, coordinate - below)]


def _cubic(coordinate: Term) -> Taps:
    places = [Floor()(coordinate) + offset for offset in range(-1, 3)]
    return [(place, cubic_weights(abs(place - coordinate), -0.75)) for place in places]


def _sample(images: Term, which: Sequence[Term], taps: Sequence[Taps]) -> Term:
    """`images[*which, *position]`, summed over the taps. Channels are last, and outside is 0."""
    parts: list[Term] = []
    extents = images.shape[len(which) : -1]
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        pairs = list(zip(places, extents, strict=True))
        inside = reduce(And(), ((place >= 0) & (place <= size - 1) for place, size in pairs))
        indices = [place.astype(DType.int64).clip(0, size - 1) for place, size in pairs]
        pixels = Take()(images, *which, *indices)
        if any(len(it) > 1 for it in taps):  # a nearest pixel is only moved, whatever its type
            pixels = pixels * reduce(Mul(), weights).unsqueeze(-1)
        parts.append(inside.unsqueeze(-1).where(pixels, 0))
    return reduce(Add(), parts)


@converts("GridSample")
def grid_sample(
    ctx: NodeContext, x: Term, grid: Term, *, mode: str, padding_mode: str, align_corners: int
) -> Term:
    filters = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}
    spread: Callable[[Term], Taps] = choice(filters, mode.removeprefix("bi"), "the mode")
    reflects = choice({"zeros": None, "border": False, "reflection": True}, padding_mode, "padding")
    grid.type.require_rank(x.rank, "the grid")
    working = DType.float64 if grid.dtype is DType.float64 else interpolated_type(x.dtype)
    images = x if spread is _nearest else x.astype(working)

    def folded(place: Term, size: Size) -> Term:
        if reflects:
            low, span = (0, place.coerce(size - 1)) if align_corners else (-0.5, place.coerce(size))
            phase = abs(place - low) % (span * 2)
            place = span.equals(0).where(0, Min()(phase, span * 2 - phase) + low)
        return place if reflects is None else place.clip(0, size - 1)

    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.at(-1, x.rank - 3 - axis).astype(working) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if spread is not _linear:
            taps.append([(folded(tap, size), weight) for tap, weight in spread(place)])
        else:
            taps.append(spread(folded(place, size)))
    batch = grid.at(-1, 0).positions(0)
    return _sample(images.moveaxis(1, -1), [batch], taps).moveaxis(-1, 1).astype(x.dtype)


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
    images = x.widened().split_axis(1, (offset_group, x.shape[1] // offset_group)).moveaxis(2, -1)
    positions = Unfold(windows).positions(x.type)
    offset = offset.ensure_shape((x.shape[0], offset.shape[1], *positions))
    shifts = offset.widened().split_axis(1, (offset_group, *kernel, rank))
    taps = []
    for axis, window in enumerate(windows):
        shift = shifts.at(2 + rank, axis)  # [batch, offset groups, *kernel, *positions]
        start = shift.positions(2 + rank + axis) * window.stride - window.before
        regular = start + shift.positions(2 + axis) * window.dilation
        taps.append(_linear(regular.astype(shift.dtype) + shift))
    patches = _sample(images, [shift.positions(0), shift.positions(1)], taps)
    if mask is not None:
        patches = patches * mask.widened().reshape(shift.shape).unsqueeze(-1)
    depth = sizes.product(w.shape[1:])
    columns = patches.moveaxis(-1, 2).reshape((x.shape[0], group, depth, sizes.product(positions)))
    filters = w.widened().reshape((group, w.shape[0] // group, depth))
    y = (filters @ columns).reshape((x.shape[0], w.shape[0], *positions))
    return (y + bias.widened().along(1, x.rank) if bias else y).astype(x.dtype)
