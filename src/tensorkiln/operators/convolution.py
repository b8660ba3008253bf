"""Convolutions over `[batch, channels, *spatial]`, with any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Shape, Size, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Sample, common_dtype, operator
from tensorkiln.operators.movement import not_negative
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.operators.windows import Fold, Window, Windowed
from tensorkiln.tensor.dtypes import FLOATS, NUMBERS, Array


@dataclass(frozen=True)
class Convolution(Windowed):
    groups: int = 1

    def check_filters(self, x: TensorType, w: TensorType, bias: TensorType | None) -> None:
        common_dtype(x, w, bias)
        self.check(x)
        w.require_rank(x.rank, "the weights")
        if bias is not None:
            bias.require_rank(1, "the bias")
        if self.groups < 1:
            raise ShapeError(f"there cannot be {self.groups} groups")

    def filter_guards(
        self, w: TensorType, bias: TensorType | None, filters: Size
    ) -> Iterator[Guard]:
        uneven = f"the weights' first axis, {{}}, does not divide into {self.groups} groups"
        yield guards.equal(w.shape[0], w.shape[0] // self.groups * self.groups, uneven)
        for taps, size in zip(self.taps, w.shape[2:], strict=True):
            yield guards.equal(taps, size, "the kernel's size is {}, but the weights' is {}")
        if bias is not None:
            yield guards.equal(filters, bias.shape[0], "{} channels cannot take {} biases")

    def biased(self, y: Array, bias: Array | None) -> Array:
        return y if bias is None else y + bias.reshape(-1, *[1] * len(self.windows))


@operator
class Conv(Convolution):
    """Weights are `[filters, channels / groups, *taps]`. The primitive form has no bias."""

    accepts = NUMBERS
    samples = (
        Sample((2, 19, 7, 9), (37, 19, 3, 3), (37,), windows=(Window(3, 1, 1, 1, 1),) * 2),
        Sample((1, 3, 15, 14), (8, 3, 5, 5), windows=(Window(5, 2, 1, 2, 1),) * 2),
        Sample((1, 21, 5, 5), (70, 21, 1, 1), windows=(Window(1),) * 2),
        Sample((2, 6, 23), (9, 2, 3), windows=(Window(3, 2, 3, 4, 0),), groups=3),
        Sample((1, 19, 6, 7), (19, 1, 3, 3), windows=(Window(3, 1, 1, 1, 1),) * 2, groups=19),
        Sample((1, 2, 4, 5, 3), (5, 2, 2, 2, 2), windows=(Window(2),) * 3),
    )

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        self.check_filters(x, w, bias)
        return x.with_shape((x.shape[0], w.shape[0], *self.positions(x)))

    def guards(
        self, x: TensorType, w: TensorType, bias: TensorType | None = None
    ) -> Iterator[Guard]:
        message = "the input has {} channels, but the weights take {}"
        yield guards.equal(x.shape[1], w.shape[1] * self.groups, message)
        yield from self.filter_guards(w, bias, w.shape[0])
        yield from self.fit_guards(x)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        summed = (1, *self.tap_axes)
        parts = np.split(self.slide(x, 0), self.groups, 1)
        sums = map(np.tensordot, parts, np.split(w, self.groups), [(summed, summed)] * self.groups)
        return self.biased(np.moveaxis(np.concatenate(list(sums), -1), -1, 1), bias)

    def longest_sum(self, x: Array, w: Array, *bias: Array) -> int:
        return math.prod(w.shape[1:])

    def decompose(self, x: Term, w: Term, bias: Term | None = None) -> Term | None:
        return None if bias is None else self(x, w) + bias.along(1, x.rank)

    def gradient(self, upstream: Term, y: Term, x: Term, w: Term, *bias: Term) -> Gradients:
        d_bias = upstream.sum([0, *range(2, y.rank)]) if bias else None
        d_filters = self.filter_gradient(upstream, x, w.shape)
        return self._input_gradient(upstream, x, w), d_filters, d_bias

    def _input_gradient(self, upstream: Term, x: Term, w: Term) -> Term:
        """With stride 1 this is a convolution by the flipped filters, which is faster."""
        mirrored = tuple(
            it._replace(before=it.span - 1 - it.before, after=it.span - 1 - it.after)
            for it in self.windows
        )
        margins = (margin for window in mirrored for margin in (window.before, window.after))
        if any(it.stride > 1 for it in mirrored) or not all(sizes.at_most(0, n) for n in margins):
            windows = tuple(map(Window.for_transpose, self.windows, x.shape[2:]))
            return ConvTranspose(windows, self.groups)(upstream, w)
        swapped = w.split_axis(0, (self.groups, w.shape[0] // self.groups)).moveaxis(1, 2)
        filters = reduce(type(w).flip, self.tap_axes, swapped.merge_axes(0, 2))
        return Conv(mirrored, self.groups)(upstream, filters)

    def filter_gradient(self, upstream: Term, x: Term, shape: Shape) -> Term:
        """A GEMM for each group: `[filters, positions] @ [positions, taps * channels]`."""
        rank, filters = len(self.windows), shape[0] // self.groups
        if (filters, shape[1]) == (1, 1):  # depthwise: the GEMMs would have a single row
            products = self.unfolded(x, 0) * upstream.unsqueeze(*self.tap_axes)
            return products.sum([0, *range(2, x.rank)]).unsqueeze(1)
        by_filter = upstream.split_axis(1, (self.groups, filters)).moveaxis(0, 2)
        patches = self.unfolded(x, 0).split_axis(1, (self.groups, shape[1]))
        patches = patches.moveaxis(2, -1).moveaxis(0, 1).merge_axes(1, rank + 2)
        product = by_filter.merge_axes(2, rank + 3) @ patches.merge_axes(2, rank + 3)
        return product.reshape((shape[0], *self.taps, shape[1])).moveaxis(-1, 1)


@operator
class ConvTranspose(Convolution):
    """Weights are `[channels, filters / groups, *taps]`. Padding is cut off the result."""

    accepts = FLOATS
    convolution: ClassVar[type[Conv]] = Conv  # what it decomposes into
    samples = (
        Sample((2, 5, 4, 6), (5, 19, 3, 3), (19,), windows=(Window(3, 2, 1, 1, 0),) * 2),
        Sample((1, 4, 9), (4, 3, 4), windows=(Window(4, 3, 2, 0, -2),), groups=2),
    )

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        self.check_filters(x, w, bias)
        spatial = Fold(self.windows).output_sizes(x.shape[2:])
        return x.with_shape((x.shape[0], w.shape[1] * self.groups, *spatial))

    def guards(
        self, x: TensorType, w: TensorType, bias: TensorType | None = None
    ) -> Iterator[Guard]:
        yield guards.equal(x.shape[1], w.shape[0], "the input has {} channels, the weights {}")
        yield from self.filter_guards(w, bias, w.shape[1] * self.groups)
        yield from not_negative(self.infer(x, w).shape)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        groups = zip(np.split(x, self.groups, 1), np.split(w, self.groups), strict=True)
        patches = [np.moveaxis(np.tensordot(a, b, (1, 0)), x.ndim - 1, 1) for a, b in groups]
        return self.biased(Fold(self.windows).reference(np.concatenate(patches, 1)), bias)

    def longest_sum(self, x: Array, w: Array, *bias: Array) -> int:
        return len(w) // self.groups * math.prod(self.taps)

    def decompose(self, x: Term, w: Term, bias: Term | None = None) -> Term:
        """A pointwise convolution gives a patch for each position, and Fold (col2im) sums them."""
        rank, (channels, filters) = len(self.windows), w.shape[:2]
        grouped = w.split_axis(0, (self.groups, channels // self.groups))
        rows = grouped.transpose(0, *range(3, 3 + rank), 2, 1).merge_axes(0, rank + 2)
        pointwise = self.convolution((Window(1),) * rank, self.groups)
        patches = pointwise(x, rows.reshape((*rows.shape, *[1] * rank)))
        patches = patches.split_axis(1, (self.groups, *self.taps, filters))
        spatial, taps = range(3 + rank, 3 + 2 * rank), range(2, 2 + rank)
        y = Fold(self.windows)(patches.transpose(0, 1, 2 + rank, *spatial, *taps).merge_axes(1, 3))
        return y if bias is None else y + bias.along(1, x.rank)
