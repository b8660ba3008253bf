"""Region-of-interest pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import RunError
from tensorkiln.graph import TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator, require_dtype
from tensorkiln.operators.detection import FOUR_COORDINATES
from tensorkiln.operators.indexing import out_of_range
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import FLOATS, INTEGERS, Array

MAX_SAMPLES_A_SIDE = 2**13

_REGIONS = (
    (2, 3, 9, 8),
    np.array([[0, 1, 6, 7], [2, 2, 3, 9]], np.float32),
    np.array([1, 0], np.int64),
)


class Blend(NamedTuple):
    """Each bin as a weighted sum of pixels. Both broadcast to `[channels, *bins, terms]`."""

    pixels: Array
    weights: Array

    def coordinates(self, image: Array) -> tuple[Array, Array, Array]:
        channels = np.arange(len(image)).reshape(-1, 1, 1, 1)
        return channels, *np.divmod(self.pixels, image.shape[2])

    def terms(self, image: Array) -> Array:
        return np.where(self.weights, image[self.coordinates(image)] * self.weights, 0)


@dataclass(frozen=True)
class RegionPool(Op):
    """Pools each box `(left, top, right, bottom)` of the image numbered beside it into `bins`."""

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
        yield guards.equal(boxes.shape[1], 4, FOUR_COORDINATES)
        yield guards.equal(boxes.shape[0], images.shape[0], "{} boxes have {} image numbers")
        for size in (*x.shape[2:], *self.bins):
            yield guards.at_most(1, size, "the image or the result is empty")

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        return RegionBlend(self).reference(x, x, boxes, images)

    def gradient(self, upstream: Term, y: Term, x: Term, boxes: Term, images: Term) -> Gradients:
        """As in PyTorch, the boxes get no gradient."""
        return RegionBlend(self, transposed=True)(upstream, x, boxes, images)

    def blends(self, x: Array, boxes: Array, images: Array) -> Iterator[tuple[int, Blend]]:
        boxes = boxes * self.scale
        if not np.isfinite(boxes).all():
            raise RunError(guards.UNUSABLE_BOX)
        for box, image in zip(boxes, images, strict=True):
            if not 0 <= image < len(x):
                raise out_of_range(image, len(x))
            yield image, self.blend(x[image], box[1::2], box[0::2])

    def blend(self, image: Array, rows: Array, columns: Array) -> Blend:
        raise NotImplementedError


@operator
class RoiAlign(RegionPool):
    """Samples each bin bilinearly, at `ratio` points a side, or about one a pixel if that is 0."""

    ratio: int = 0
    aligned: bool = True
    averages: bool = True
    samples = (Sample(*_REGIONS, bins=(2, 3)),)

    def blend(self, image: Array, rows: Array, columns: Array) -> Blend:
        down, across = map(self._taps, (rows, columns), self.bins, image.shape[1:])
        pixels = down.pixels[:, None, :, None] * image.shape[2] + across.pixels[:, None, :]
        weights = down.weights[:, None, :, None] * across.weights[:, None, :]
        pixels, weights = (it.reshape(1, *self.bins, -1) for it in (pixels, weights))
        if self.averages or not pixels.size:
            return Blend(pixels, weights / max(pixels.shape[-1] // 4, 1))  # 4 pixels to a point
        best = Blend(pixels, weights).terms(image).argmax(-1, keepdims=True)
        return Blend(np.take_along_axis(pixels, best, -1), np.take_along_axis(weights, best, -1))

    def _taps(self, ends: Array, bins: int, size: int) -> Blend:
        """Along one axis, as `[bins, 2 * points]`: the pixels beside the sampled points."""
        length = ends[1] - ends[0] if self.aligned else max(ends[1] - ends[0], 1)
        points = max(self.ratio if self.ratio > 0 else math.ceil(length / bins), 0)
        if points * bins > MAX_SAMPLES_A_SIDE:
            raise RunError(guards.UNUSABLE_BOX)
        steps = np.arange(bins)[:, None] + (np.arange(points) + 0.5) / max(points, 1)
        coordinates = ends[0] - 0.5 * self.aligned + steps * (length / bins)
        inside = (coordinates >= -1) & (coordinates <= size)
        coordinates = coordinates.clip(0, size - 1)
        below = coordinates.astype(np.int64)
        above = np.minimum(below + 1, size - 1)
        weights = (1 - (coordinates - below)) * inside, (coordinates - below) * inside
        return Blend(np.hstack([below, above]), np.hstack(weights))


@operator
class RoiMaxPool(RegionPool):
    """The greatest pixel of each bin, or 0 for a bin outside the image."""

    samples = (Sample(*_REGIONS, bins=(2, 3)),)

    def blend(self, image: Array, rows: Array, columns: Array) -> Blend:
        numbers = np.arange(math.prod(image.shape[1:])).reshape(image.shape[1:])
        pixels = np.zeros((len(image), *self.bins, 1), np.int64)
        weights = np.zeros((*self.bins, 1), bool)
        spans = map(enumerate, map(self._spans, (rows, columns), self.bins))
        for (row, down), (column, across) in itertools.product(*spans):
            if (cell := numbers[down, across].ravel()).size:
                best = image[:, down, across].reshape(len(image), cell.size).argmax(1)
                pixels[:, row, column, 0], weights[row, column] = cell[best], True
        return Blend(pixels, weights)

    def _spans(self, ends: Array, bins: int) -> list[slice]:
        first, last = (int(math.copysign(math.floor(abs(end) + 0.5), end)) for end in ends)
        step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
        edges = [(math.floor(n * step), math.ceil((n + 1) * step)) for n in range(bins)]
        return [slice(max(first + low, 0), max(first + high, 0)) for low, high in edges]


@operator
class RegionBlend(Op):
    """The linear map that `pool` applies to `x`, or its transpose, applied to `values`."""

    pool: RegionPool
    transposed: bool = False
    accepts = FLOATS
    samples = (
        Sample((2, 3, 9, 8), *_REGIONS, pool=RoiMaxPool((2, 3))),
        Sample((2, 3, 2, 3), *_REGIONS, pool=RoiAlign((2, 3)), transposed=True),
    )

    def infer(
        self, values: TensorType, x: TensorType, boxes: TensorType, images: TensorType
    ) -> TensorType:
        return x if self.transposed else self.pool.infer(x, boxes, images)

    def reference(self, values: Array, x: Array, boxes: Array, images: Array) -> Array:
        shape = x.shape if self.transposed else (len(boxes), x.shape[1], *self.pool.bins)
        result = np.zeros(shape, values.dtype)
        for box, (image, blend) in enumerate(self.pool.blends(x, boxes, images)):
            if self.transposed:
                shares = values[box, ..., None] * blend.weights
                np.add.at(result[image], blend.coordinates(x[image]), shares)
            else:
                result[box] = blend.terms(values[image]).sum(-1)
        return result

    def gradient(self, upstream: Term, y: Term, values: Term, *others: Term) -> Gradients:
        return RegionBlend(self.pool, not self.transposed)(upstream, *others)
