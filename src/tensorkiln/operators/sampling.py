"""Sampling images at coordinates that are data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from tensorkiln.graph import TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
from tensorkiln.operators.elementwise import Add, And, Floor, Mul
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import FLOATS, Array, DType

Taps: TypeAlias = list[tuple[Term, Term]]  # positions along one axis, with their weights


def sample(images: Term, which: Term, taps: Sequence[Taps]) -> Term:
    """`images[which, *position]`, summed over the taps. Channels are last, and outside is 0."""
    parts: list[Term] = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        pairs = list(zip(places, images.shape[1:-1], strict=True))
        inside = reduce(And(), ((place >= 0) & (place <= size - 1) for place, size in pairs))
        indices = [place.astype(DType.int64).clip(0, size - 1) for place, size in pairs]
        pixels = Take()(images, which, *indices)
        if any(len(it) > 1 for it in taps):  # a nearest pixel is only moved, whatever its type
            pixels = pixels * reduce(Mul(), weights).unsqueeze(-1)
        parts.append(inside.unsqueeze(-1).where(pixels, 0))
    return reduce(Add(), parts)


@operator
class Interpolate(Op):
    """Linear interpolation in `[images, *extents, channels]`, which is 0 outside.

    Row `r` of the points samples image `which[r]`. The points are a `[rows, count]` tensor of
    coordinates for each extent, and perhaps one more of gains, which multiply the results.
    """

    accepts = FLOATS
    samples = (
        Sample((2, 4, 3, 5), np.array([1, 0, -1]), (3, 19), (3, 19)),
        Sample((1, 2, 3, 2, 1), np.array([0]), *[(1, 37)] * 4),
    )

    def infer(self, images: TensorType, which: TensorType, *points: TensorType) -> TensorType:
        images.require_rank(len(points) + 1, "the images", or_more=True)
        images.require_rank(max(min(images.rank, len(points) + 2), 3), "the images")
        which.require_rank(1, "the image numbers")
        require_dtype(which, frozenset({DType.int64}), "the image numbers")
        for coordinates in points:
            coordinates.require_rank(2, "the points")
        return TensorType(common_dtype(images, *points), (*points[0].shape, images.shape[-1]))

    def guards(self, images: TensorType, which: TensorType, *points: TensorType) -> Iterator[Guard]:
        for coordinates in points:
            yield guards.equal(which.shape[0], coordinates.shape[0], "{} images have points for {}")
            yield guards.equal(points[0].shape[1], coordinates.shape[1], "{} and {} points differ")
        for extent in images.shape[1:-1]:
            yield guards.at_most(sizes.minimum(points[0].size, 1), extent, "the image is empty")

    def reference(self, images: Array, which: Array, *points: Array) -> Array:
        rank, total = images.ndim - 2, np.zeros((*points[0].shape, images.shape[-1]), images.dtype)
        for corner in itertools.product((0, 1), repeat=rank):
            indices, inside, weight = [which[:, None]], np.ones((), bool), np.ones((), images.dtype)
            for place, step, size in zip(points, corner, images.shape[1:], strict=False):
                at, beyond = np.floor(place) + step, place - np.floor(place)
                inside = inside & (at >= 0) & (at <= size - 1)
                weight = weight * (beyond if step else 1 - beyond)
                indices.append(np.where(inside, at, 0).astype(np.int64))
            pixels = Take().reference(images, *indices)
            total += np.where(inside[..., None], pixels * weight[..., None], 0)
        return math.prod((gain[..., None] for gain in points[rank:]), start=total)

    def decompose(self, images: Term, which: Term, *points: Term) -> Term:
        rank = images.rank - 2
        total = sample(images, which.unsqueeze(1), [*map(_linear_taps, points[:rank])])
        return math.prod((gain.unsqueeze(2) for gain in points[rank:]), start=total)


def _linear_taps(coordinate: Term) -> Taps:
    below = Floor()(coordinate)
    return [(below, 1 - (coordinate - below)), (below + 1, coordinate - below)]
