"""Resize and its relatives, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice, list_pieces
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import Size
from tensorkiln.graph.estimates import estimate
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Add, Ceil, Floor, Max, Min, Round
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.tensor.dtypes import DType, holds_every_value

_TIE = 1e-6  # a coordinate this close to a half counts as one, since scales are rounded
_TYPICAL_SIZE = 256
_ROUNDINGS: dict[str, Callable[[Term], Term]] = {
    "floor": Floor(),
    "ceil": Ceil(),
    "round_prefer_floor": lambda x: Ceil()(x - (0.5 + _TIE)),
    "round_prefer_ceil": lambda x: Floor()(x + (0.5 + _TIE)),
}
_RADIUS = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Size
    new: Size
    scale: Term  # a float32 scalar
    exact: bool  # whether `scale` is `new / old`
    region: tuple[Term, Term] | None = None

    def sources(self, transformation: str, dtype: DType) -> Term:
        """For each position of the result, its coordinate in the input."""
        places = self.scale.writer.iota(self.new).astype(dtype)
        old, new = places.coerce(self.old), places.coerce(self.new)
        scale = new / old if self.exact else self.scale.astype(dtype)
        centred = (places + 0.5) / scale - 0.5
        unrounded = new if self.exact else old * scale
        start, end = (places.coerce(it).astype(dtype) for it in self.region or (0, 1))
        cropped = start * (old - 1) + places * (end - start) * (old - 1) / (new - 1)
        coordinates = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + old / 2 * (1 - new / unrounded),
            "pytorch_half_pixel": (new > 1).where(centred, 0),
            "align_corners": (new > 1).where(places * (old - 1) / (new - 1), 0),
            "asymmetric": places / scale,
            "tf_half_pixel_for_nn": (places + 0.5) / scale,
            "tf_crop_and_resize": (new > 1).where(cropped, (start + end) / 2 * (old - 1)),
        }
        return choice(coordinates, transformation, "the coordinate transformation")

    def clamped(self, positions: Term) -> Term:
        return positions.astype(DType.int64).clip(0, self.old - 1)

    @property
    def turn(self) -> tuple[bool, int]:
        """Inner axes cost the most for an element, so they go when the image is at its smallest."""
        grows = estimate(self.new, _TYPICAL_SIZE) > estimate(self.old, _TYPICAL_SIZE)
        return grows, -self.number if grows else self.number

    @property
    def whole_factor(self) -> int | None:
        if isinstance(self.old, int) and self.old == 0:
            return None
        factor = self.new // self.old
        matches = self.exact or scalar_of(self.scale) == factor
        if isinstance(factor, int) and matches and self.new == self.old * factor:
            return factor
        return None


@converts("Upsample")
def upsample(ctx: NodeContext, x: Term, scales: Term | Sequence[float], *, mode: str) -> Term:
    factors = scales if isinstance(scales, Term) else ctx.writer.constant(scales, DType.float32)
    return resize(ctx, x, None, factors, mode=mode)


@converts("Resize")
def resize(
    ctx: NodeContext,
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Term:
    transformation = coordinate_transformation_mode
    radius = choice(_RADIUS, mode, "the mode")
    if ctx.op_type == "Resize" and ctx.opset == 10:
        scales = roi
    crops = transformation == "tf_crop_and_resize"
    chosen = x.type.axes(axes or range(x.rank))
    if sizes is not None and sizes.type.size != 0:
        plan = _axes_from_sizes(ctx, x, chosen, ctx.shape(sizes), keep_aspect_ratio_policy)
    elif scales is not None and (scales.type.size != 0 or not chosen):
        plan = _axes_from_scales(ctx, x, chosen, scales)
    else:
        raise ShapeError("it needs scales or sizes")
    y = x if radius == 0 else x.astype(interpolated_type(x.dtype))
    outside = []
    for position, axis in sorted(enumerate(plan), key=lambda pair: pair[1].turn):
        if crops and roi is not None:
            axis = replace(axis, region=(roi.at(0, position), roi.at(0, position + len(plan))))
        elif axis.whole_factor == 1:
            continue
        sources = axis.sources(transformation, y.dtype if radius else DType.float32)
        if radius == 0:
            y = _nearest(y, axis, sources, transformation, nearest_mode)
        else:
            stretch = min(float(ctx.constant(axis.scale)), 1.0) if antialias else 1.0
            y = _interpolated(y, axis, sources, radius, stretch, cubic_coeff_a, exclude_outside)
        if crops:
            outside.append(((sources < 0) | (sources > axis.old - 1)).along(axis.number, x.rank))
    for mask in outside:
        y = mask.where(extrapolation_value, y)
    return (Round()(y) if y.dtype.is_float and not x.dtype.is_float else y).astype(x.dtype)


def _axes_from_sizes(
    ctx: NodeContext, x: Term, chosen: Sequence[int], wanted: list[Size], policy: str
) -> list[_Axis]:
    if len(wanted) != len(chosen):
        raise ShapeError(f"there are {len(wanted)} sizes for {len(chosen)} axes")
    one = ctx.scalar(1, DType.float32)
    olds = [x.shape[axis] for axis in chosen]
    ratios = [one.coerce(new) / old for new, old in zip(wanted, olds, strict=True)]
    pick = choice(
        {"stretch": None, "not_larger": Min(), "not_smaller": Max()}, policy, "the policy"
    )
    if pick is None:
        return [_Axis(*it, exact=True) for it in zip(chosen, olds, wanted, ratios, strict=True)]
    scale = reduce(pick, ratios)
    return [
        _Axis(axis, old, _size_of(ctx, scale * old + 0.5), scale, exact=False)
        for axis, old in zip(chosen, olds, strict=True)
    ]


def _size_of(ctx: NodeContext, real: Term) -> Size:
    return ctx.dimension(ctx.size(real.astype(DType.int64)))


def _axes_from_scales(
    ctx: NodeContext, x: Term, chosen: Sequence[int], scales: Term
) -> list[_Axis]:
    if ctx.fixed(scales.type.size) != len(chosen):
        raise ShapeError(f"there are {scales.type.size} scales for {len(chosen)} axes")
    pieces = [piece.reshape([piece.type.size]) for piece in list_pieces(scales)]
    if all(piece.value.array is None for piece in pieces):
        pieces = [ctx.writer.constant(ctx.constant(scales).reshape(-1))]
    factors = [piece.at(0, n) for piece in pieces for n in range(ctx.fixed(piece.shape[0]))]
    plan = []
    for axis, factor in zip(chosen, factors, strict=True):
        old, scale = x.shape[axis], factor.astype(DType.float32)
        number = scalar_of(scale)
        if number is not None and not 0 < number < math.inf:
            raise ShapeError(f"a scale cannot be {number}")
        if number is not None and (number * 256).is_integer():
            new = old * int(number * 256) // 256
        else:
            new = _size_of(ctx, scale * old)
        plan.append(_Axis(axis, old, new, scale, exact=False))
    return plan


def _nearest(x: Term, axis: _Axis, sources: Term, transformation: str, mode: str | None) -> Term:
    floors = transformation == "asymmetric" and (mode or "floor") == "floor"
    is_centred = transformation in ("half_pixel", "pytorch_half_pixel")
    only_repeats = floors or (is_centred and str(mode).startswith("round"))
    if only_repeats and axis.whole_factor:
        return x.repeated(axis.number, axis.whole_factor, whole=False)
    if mode is None:  # before opset 11
        rounded = (axis.scale < 1).where(Ceil()(sources), Floor()(sources))
    else:
        rounded = choice(_ROUNDINGS, mode, "the nearest mode")(sources)
    return x.gather(axis.clamped(rounded), axis.number)


def _interpolated(
    x: Term, axis: _Axis, sources: Term, radius: int, stretch: float, a: float, exclude_outside: int
) -> Term:
    """A weighted sum of neighbours. Antialiasing widens the filter by `1 / stretch`."""
    reach = math.ceil(radius / stretch)
    offsets = x.writer.constant(np.arange(1 - reach, reach + 1, dtype=x.dtype.numpy)[:, None])
    places = Floor()(sources) + offsets
    distances = abs(places - sources) * stretch
    weights = Max()(1 - distances, 0) if radius == 1 else cubic_weights(distances, a)
    if exclude_outside:
        weights = ((places < 0) | (places > axis.old - 1)).where(0, weights)
    if exclude_outside or stretch < 1:
        weights = weights / weights.sum([0], keepdims=True)
    indices, number = axis.clamped(places), axis.number
    if reach > 2:
        spread = weights.reshape((*weights.shape, *[1] * (x.rank - 1 - number)))
        return (x.gather(indices, number) * spread).sum([number])
    parts = [
        x.gather(indices.at(0, tap), number) * weights.at(0, tap).along(number, x.rank)
        for tap in range(2 * reach)
    ]
    return reduce(Add(), parts)


def interpolated_type(dtype: DType) -> DType:
    return DType.float32 if holds_every_value(DType.float32, dtype) else DType.float64


def cubic_weights(distance: Term, a: float) -> Term:
    """Keys's convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).where(near, (distance < 2).where(far, 0))
