"""`NonMaxSuppression` in two kernels: one picks each class's boxes, and the other lists them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.detection import NonMaxSuppression
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.passes.rewriter import Outcome, scalar_of
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone
from tensorkiln.tensor.dtypes import Array, DType


@dataclass(frozen=True)
class PickBoxes(Standalone):
    """For each image and class: how many boxes are picked, and then their numbers.

    The rest of the row is undefined. The boxes, scores and thresholds have one element type.
    """

    most: Size
    centred: bool
    arity = (4, 4)

    def infer(self, boxes: TensorType, scores: TensorType, *thresholds: TensorType) -> TensorType:
        return TensorType(DType.int64, (*scores.shape[:2], 1 + self.most))

    def reference(self, boxes: Array, scores: Array, *thresholds: Array) -> Array:
        (most,) = sizes.fixed([self.most])
        suppress = NonMaxSuppression(Symbol("selected"), self.centred)
        picks = np.zeros((*scores.shape[:2], 1 + most), np.int64)
        for image, kind, box in suppress.reference(boxes, scores, np.array(most), *thresholds):
            row = picks[image, kind]
            row[0] += 1
            row[row[0]] = box
        return picks


@dataclass(frozen=True)
class ListPicks(Standalone):
    """Rows of (image, class, box), from `PickBoxes` and the running total of its counts."""

    count: Size
    arity = (2, 2)

    def infer(self, picks: TensorType, ends: TensorType) -> TensorType:
        return TensorType(DType.int64, (self.count, 3))

    def reference(self, picks: Array, ends: Array) -> Array:
        is_picked = np.arange(picks.shape[2] - 1) < picks[..., :1]
        return np.column_stack([np.argwhere(is_picked)[:, :2], picks[..., 1:][is_picked]])


@own_kernels.on(NonMaxSuppression)
def pick_then_list(
    op: NonMaxSuppression, boxes: Term, scores: Term, max_boxes: Term, *thresholds: Term
) -> Outcome:
    floats = (boxes, scores, *thresholds)
    dtype = DType.float64 if any(it.dtype is DType.float64 for it in floats) else DType.float32
    pick = PickBoxes(_at_most(max_boxes, boxes.shape[1]), op.centred)
    picks = pick(*(it.astype(dtype) for it in floats))
    counts = picks.at(2, 0).merge_axes(0, 2)
    ReadSizes((op.count,)).results(counts.sum([0]))
    return ListPicks(op.count)(picks, CumSum(0)(counts))


def _at_most(wanted: Term, available: Size) -> Size:
    if (known := scalar_of(wanted)) is not None:
        return sizes.minimum(max(int(known), 0), available)
    most = sizes.fresh_symbol("most")
    ReadSizes((most,)).results(wanted.astype(DType.int64).clip(0, available))
    return most
