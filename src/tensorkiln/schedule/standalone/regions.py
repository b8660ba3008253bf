"""Region pooling with the channels last, where one weight serves a whole vector of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.graph import TensorType, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Ceil, Max
from tensorkiln.operators.regions import (
    MAX_SAMPLES_A_SIDE,
    RegionBlend,
    RegionPool,
    RoiAlign,
    RoiMaxPool,
)
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.passes.rewriter import Outcome
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone
from tensorkiln.tensor.dtypes import Array, DType


@dataclass(frozen=True)
class ChannelsLastBlend(RegionBlend, Standalone):
    """The image numbers are int64."""

    def infer(
        self, values: TensorType, x: TensorType, boxes: TensorType, images: TensorType
    ) -> TensorType:
        pooled = (boxes.shape[0], *self.pool.bins, x.shape[3])
        return values.with_shape(x.shape if self.transposed else pooled)

    def reference(self, values: Array, x: Array, boxes: Array, images: Array) -> Array:
        planes = (it.transpose(0, 3, 1, 2) for it in (values, x))
        return super().reference(next(planes), next(planes), boxes, images).transpose(0, 2, 3, 1)


@own_kernels.on(RoiAlign, RoiMaxPool)
def pool_channels_last(op: RegionPool, x: Term, boxes: Term, images: Term) -> Outcome:
    return blend_channels_last(RegionBlend(op), x, x, boxes, images)


@own_kernels.on(RegionBlend)
def blend_channels_last(op: RegionBlend, values: Term, x: Term, boxes: Term, images: Term) -> Term:
    _require_usable(op.pool, boxes * op.pool.scale)
    pixels = (it.moveaxis(1, -1) for it in (values, x.astype(values.dtype)))
    blend = ChannelsLastBlend(op.pool, op.transposed)
    return blend(*pixels, boxes, images.astype(DType.int64)).moveaxis(-1, 1)


def _require_usable(pool: RegionPool, boxes: Term) -> None:
    is_usable = abs(boxes) < math.inf
    if isinstance(pool, RoiAlign):
        bins = boxes.writer.constant(pool.bins[::-1], boxes.dtype)
        sides = boxes.slice(1, 2, 2) - boxes.slice(1, 0, 2)
        points = sides.coerce(pool.ratio) if pool.ratio > 0 else Ceil()(sides / bins)
        has_few_samples = Max()(points, 0) * bins <= MAX_SAMPLES_A_SIDE
        is_usable = is_usable.slice(1, 0, 2) & is_usable.slice(1, 2, 2) & has_few_samples
    faults = sizes.fresh_symbol("faults")
    ReadSizes((faults,)).results((~is_usable).astype(DType.int64).sum([0, 1]))
    boxes.writer.require(guards.at_most(faults, 0, guards.UNUSABLE_BOX))
