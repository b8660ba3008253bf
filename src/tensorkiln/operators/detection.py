"""Non-maximum suppression."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.graph import Symbol, TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.tensor.dtypes import FLOATS, Array, DType

FOUR_COORDINATES = "a box has {} coordinates, not {}"


@operator
class NonMaxSuppression(Op):
    """Rows of (image, class, box), for the boxes that overlap no better one by too much."""

    count: Symbol
    centred: bool = False
    accepts = FLOATS
    samples = (
        Sample(
            np.array([[[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]], np.float32),
            np.array([[[1, 3, 2]]], np.float32),
            *(np.array(9), np.array(0.5, np.float32), np.array(0, np.float32)),
            count=Symbol("selected"),
        ),
    )

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(
        self,
        boxes: TensorType,
        scores: TensorType,
        max_boxes: TensorType,
        max_overlap: TensorType,
        min_score: TensorType,
    ) -> TensorType:
        boxes.require_rank(3, "the boxes")
        scores.require_rank(3, "the scores")
        return TensorType(DType.int64, (self.count, 3))

    def guards(self, boxes: TensorType, scores: TensorType, *limits: TensorType) -> Iterator[Guard]:
        yield guards.equal(boxes.shape[2], 4, FOUR_COORDINATES)
        yield guards.equal(boxes.shape[0], scores.shape[0], "{} images have scores for {}")
        yield guards.equal(boxes.shape[1], scores.shape[2], "{} boxes have {} scores")

    def reference(self, boxes: Array, scores: Array, *limits: Array) -> Array:
        max_boxes, max_overlap, min_score = limits
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.centred:
            first, second = first - second / 2, first + second / 2
        lows, highs = np.minimum(first, second), np.maximum(first, second)
        selected = []
        for image, kind in np.ndindex(scores.shape[:2]):
            low, high, score = lows[image], highs[image], scores[image, kind]
            areas = (high - low).prod(1)
            left = np.flatnonzero(score > min_score)
            left = left[np.argsort(-score[left], kind="stable")]
            for _ in range(min(int(max_boxes), len(left))):
                best, left = left[0], left[1:]
                selected.append((image, kind, best))
                sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
                intersection = sides.clip(0).prod(1)
                left = left[
                    ~(intersection / (areas[best] + areas[left] - intersection) > max_overlap)
                ]
                if not left.size:
                    break
        return np.array(selected, np.int64).reshape(-1, 3)

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (len(results[0]),)
