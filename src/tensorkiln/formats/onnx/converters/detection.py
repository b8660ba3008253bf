"""Operators on the boxes of object detectors."""

from __future__ import annotations

import math

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.detection import NonMaxSuppression
from tensorkiln.operators.regions import RoiAlign, RoiMaxPool
from tensorkiln.tensor.dtypes import DType


@converts("NonMaxSuppression")
def non_max_suppression(
    ctx: NodeContext,
    boxes: Term,
    scores: Term,
    max_boxes: Term | None = None,
    iou_threshold: Term | None = None,
    score_threshold: Term | None = None,
    *,
    center_point_box: int,
) -> Term:
    defaults = (ctx.scalar(0, DType.int64), boxes.coerce(0), boxes.coerce(-math.inf))
    given = zip((max_boxes, iou_threshold, score_threshold), defaults, strict=True)
    limits = [default if it is None or it.type.size == 0 else it for it, default in given]
    suppress = NonMaxSuppression(sizes.fresh_symbol("selected"), bool(center_point_box))
    return suppress(boxes, scores, *(limit.reshape(()) for limit in limits))


@converts("RoiAlign")
def roi_align(
    ctx: NodeContext,
    x: Term,
    rois: Term,
    images: Term,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Term:
    shifts = {"half_pixel": True, "output_half_pixel": False}
    aligned = choice(shifts, coordinate_transformation_mode, "the coordinate transformation")
    averages = choice({"avg": True, "max": False}, mode, "the mode")
    align = RoiAlign(
        (output_height, output_width), spatial_scale, sampling_ratio, aligned, averages
    )
    return align(x, rois, images)


@converts("MaxRoiPool")
def max_roi_pool(
    ctx: NodeContext, x: Term, rois: Term, *, pooled_shape: list[int], spatial_scale: float
) -> Term:
    height, width = pooled_shape
    pool = RoiMaxPool((height, width), spatial_scale)
    return pool(x, rois.slice(1, 1, 4), rois.at(1, 0).astype(DType.int64))
