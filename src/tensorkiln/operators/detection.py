"""Operators on the boxes of object detectors. They have no native kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import RunError
from tensorkiln.graph import Symbol, TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator, require_dtype
from tensorkiln.operators.indexing import out_of_range
from tensorkiln.tensor.dtypes import FLOATS, INTEGERS, Array, DType

_FOUR_COORDINATES = "a box has {} coordinates, not {}"
_MAX_SAMPLES_A_SIDE = 2**13


@operator
class NonMaxSuppression(Op):
    """Rows of (image, class, box): the best boxes that do not overlap a better one too much."""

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
        most: TensorType,
        overlap: TensorType,
        least_score: TensorType,
    ) -> TensorType:
        boxes.require_rank(3, "the boxes")
        scores.require_rank(3, "the scores")
        return TensorType(DType.int64, (self.count, 3))

    def guards(self, boxes: TensorType, scores: TensorType, *limits: TensorType) -> Iterator[Guard]:
        yield guards.equal(boxes.shape[2], 4, _FOUR_COORDINATES)
        yield guards.equal(boxes.shape[0], scores.shape[0], "{} images have scores for {}")
        yield guards.equal(boxes.shape[1], scores.shape[2], "{} boxes have {} scores")

    def reference(self, boxes: Array, scores: Array, *limits: Array) -> Array:
        most, overlap, least_score = limits
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.centred:
            first, second = first - second / 2, first + second / 2
        lows, highs = np.minimum(first, second), np.maximum(first, second)
        selected = []
        for image, kind in np.ndindex(scores.shape[:2]):
            low, high, score = lows[image], highs[image], scores[image, kind]
            areas = (high - low).prod(1)
            left = np.flatnonzero(score > least_score)
            left = left[np.argsort(-score[left], kind="stable")]
            for _ in range(min(int(most), len(left))):
                best, left = left[0], left[1:]
                selected.append((image, kind, best))
                sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
                shared = sides.clip(0).prod(1)
                left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
                if not left.size:
                    break
        return np.array(selected, np.int64).reshape(-1, 3)

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (len(results[0]),)


_REGIONS = (
    (2, 3, 9, 8),
    np.array([[0, 1, 6, 7], [2, 2, 3, 9]], np.float32),
    np.array([1, 0], np.int64),
)


@dataclass(frozen=True)
class RegionPool(Op):
    """Pools each box `(left, top, right, bottom)`, of the image that it names, into `bins`."""

    bins: tuple[int, int]
    scale: float = 1.0
    accepts = FLOATS

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        x.require_rank(4)
        boxes.require_rank(2, "the boxes")
        images.require_rank(1, "the image numbers")
        require_dtype(boxes, FLOATS, "the boxes")
        require_dtype(images, INTEGERS, "the image numbers")
        return x.with_shape((boxes.shape[0], x.shape[1], *self.bins))

    def guards(self, x: TensorType, boxes: TensorType, images: TensorType) -> Iterator[Guard]:
        yield guards.equal(boxes.shape[1], 4, _FOUR_COORDINATES)
        yield guards.equal(boxes.shape[0], images.shape[0], "{} boxes have {} image numbers")
        for size in (*x.shape[2:], *self.bins):
            yield guards.at_most(1, size, "the image or the result is empty")

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        boxes = boxes * self.scale
        if not np.isfinite(boxes).all():
            raise RunError("a box's coordinates are not finite")
        result = np.empty((len(boxes), x.shape[1], *self.bins), x.dtype)
        for number, (box, image) in enumerate(zip(boxes, images, strict=True)):
            if not 0 <= image < len(x):
                raise out_of_range(image, len(x))
            result[number] = self.pool(x[image], box[1::2], box[0::2])
        return result

    def pool(self, image: Array, rows: Array, columns: Array) -> Array:
        raise NotImplementedError


@operator
class RoiAlign(RegionPool):
    """Samples each bin bilinearly, at `ratio` points a side, or about one a pixel if that is 0."""

    ratio: int = 0
    aligned: bool = True
    averages: bool = True
    samples = (Sample(*_REGIONS, bins=(2, 3)),)

    def pool(self, image: Array, rows: Array, columns: Array) -> Array:
        sides = map(self._taps, (rows, columns), self.bins, image.shape[1:])
        corners = [
            image[:, y[:, :, None, None], x] * (y_weight[:, :, None, None] * x_weight)
            for (y, y_weight), (x, x_weight) in itertools.product(*sides)
        ]
        if corners[0].size == 0:
            return np.zeros(self.bins)
        pooled = np.sum(corners, 0).mean((2, 4)) if self.averages else np.max(corners, (0, 3, 5))
        return np.asarray(pooled)

    def _taps(self, ends: Array, bins: int, size: int) -> list[tuple[Array, Array]]:
        """Pixels and weights, as `[bins, points]`, on each side of the sampled points."""
        length = ends[1] - ends[0] if self.aligned else max(ends[1] - ends[0], 1)
        points = max(self.ratio if self.ratio > 0 else math.ceil(length / bins), 0)
        if points * bins > _MAX_SAMPLES_A_SIDE:
            raise RunError(f"a box needs more than {_MAX_SAMPLES_A_SIDE} samples a side")
        steps = np.arange(bins)[:, None] + (np.arange(points) + 0.5) / max(points, 1)
        places = ends[0] - 0.5 * self.aligned + steps * (length / bins)
        inside, places = (places >= -1) & (places <= size), places.clip(0, size - 1)
        below = places.astype(np.int64)
        above = np.minimum(below + 1, size - 1)
        return [(below, (1 - (places - below)) * inside), (above, (places - below) * inside)]


@operator
class RoiMaxPool(RegionPool):
    """The greatest pixel of each bin, or 0 for a bin outside the image."""

    samples = (Sample(*_REGIONS, bins=(2, 3)),)

    def pool(self, image: Array, rows: Array, columns: Array) -> Array:
        spans = map(self._spans, (rows, columns), self.bins)
        cells = [image[:, down, across] for down, across in itertools.product(*spans)]
        peaks = [cell.max((1, 2)) if cell.size else np.zeros(len(image)) for cell in cells]
        return np.stack(peaks, 1).reshape(len(image), *self.bins)

    def _spans(self, ends: Array, bins: int) -> list[slice]:
        first, last = (int(math.copysign(math.floor(abs(end) + 0.5), end)) for end in ends)
        step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
        edges = [(math.floor(n * step), math.ceil((n + 1) * step)) for n in range(bins)]
        return [slice(max(first + low, 0), max(first + high, 0)) for low, high in edges]
