"""Sliding windows over the spatial axes of `[batch, channels, *spatial]`, and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Shape, Size, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.movement import View, not_negative
from tensorkiln.operators.terms import Gradients, Operand, Term
from tensorkiln.tensor.dtypes import FLOATS, NUMBERS, Array, DType

_FEW_TAPS = 16


class Window(NamedTuple):
    """A sliding window along one axis, which is first padded by `before` and `after`.

    `taps` is the kernel size.
    """

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: Size) -> Size:
        return (size + self.before + self.after - self.span) // self.stride + 1

    def for_transpose(self, size: Size) -> Window:
        """This window, padded so that its Fold has exactly this size, unread elements included."""
        reach = (self.positions(size) - 1) * self.stride + self.span
        return self._replace(after=reach - self.before - size)

    def padded_by(self, total: Size, more_after: bool = True) -> Window:
        before = total // 2 if more_after else total - total // 2
        return self._replace(before=before, after=total - before)

    def same_padded(self, size: Size, more_after: bool = True) -> Window:
        """With "same" padding: the result has `ceil(size / stride)` positions."""
        reach = (sizes.ceildiv(size, self.stride) - 1) * self.stride + self.span
        return self.padded_by(sizes.maximum(reach - size, 0), more_after)

    def unpadded(self) -> Window:
        return self._replace(before=0, after=0)


@dataclass(frozen=True)
class Windowed(Op):
    windows: tuple[Window, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(window.taps for window in self.windows)

    @property
    def tap_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.windows), 0))

    def check(self, x: TensorType, rank: int | None = None) -> None:
        x.require_rank(rank or len(self.windows) + 2)
        for window in self.windows:
            if min(window.taps, window.stride, window.dilation) < 1:
                raise ShapeError(f"kernel sizes, strides and dilations must be positive: {window}")

    def positions(self, x: TensorType) -> Shape:
        self.check(x)
        return tuple(map(Window.positions, self.windows, x.shape[2:]))

    def fit_guards(self, x: TensorType) -> Iterator[Guard]:
        for window, size in zip(self.windows, x.shape[2:], strict=True):
            yield from not_negative([window.before, window.after])
            padded = size + window.before + window.after
            yield guards.at_most(window.span, padded, "a window of {} does not fit in a size of {}")

    def slide(self, x: Array, fill: float) -> Array:
        """`[batch, channels, *positions, *taps]`, in NumPy."""
        pads = [sizes.fixed((window.before, window.after)) for window in self.windows]
        padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=np.array(fill, x.dtype))
        view = sliding_window_view(padded, [window.span for window in self.windows], self.tap_axes)
        strides = [slice(None, None, window.stride) for window in self.windows]
        dilations = [slice(None, None, window.dilation) for window in self.windows]
        return view[:, :, *strides, *dilations]

    def padded(self, x: Term, fill: Operand) -> Term:
        before = (0, 0, *(window.before for window in self.windows))
        return x.pad(before, (0, 0, *(window.after for window in self.windows)), fill)

    def unfolded(self, x: Term, fill: Operand) -> Term:
        """`slide`, on terms."""
        return Unfold(tuple(window.unpadded() for window in self.windows))(self.padded(x, fill))


_POOLS = (
    Sample((2, 19, 9, 11), windows=(Window(3, 2, 1, 1, 1), Window(2, 1, 2, 0, 1))),
    Sample((1, 2, 41), windows=(Window(4, 1),)),
    Sample((1, 3, 7, 5), windows=(Window(40, 40, 1, 0, 33), Window(20, 1, 2, 3, 33))),
)


@operator
class Unfold(Windowed, View):
    """im2col without padding: `[batch, channels, *positions, *taps]`."""

    samples = (Sample((2, 3, 9, 20), windows=(Window(3, 2), Window(2, 1, 2))),)

    def infer(self, x: TensorType) -> TensorType:
        if any(window != window.unpadded() for window in self.windows):
            raise ShapeError("Unfold does not pad")
        return x.with_shape(x.shape[:2] + self.positions(x) + self.taps)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        return self.fit_guards(x)

    def reference(self, x: Array) -> Array:
        return self.slide(x, 0)

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return Fold(tuple(map(Window.for_transpose, self.windows, x.shape[2:])))(upstream)


@operator
class Fold(Windowed):
    """col2im, the transpose of Unfold: overlapping windows are summed. Padding is cut off."""

    accepts = NUMBERS
    samples = (
        Sample((2, 19, 4, 5, 3, 2), windows=(Window(3, 2, 1, 1, 0), Window(2, 3, 2, 0, -1))),
        Sample((1, 1, 21, 2), windows=(Window(2, 2),)),
    )

    def infer(self, x: TensorType) -> TensorType:
        self.check(x, 2 * len(self.windows) + 2)
        return x.with_shape(x.shape[:2] + self.output_sizes(x.shape[2:]))

    def output_sizes(self, positions: Shape) -> Shape:
        return tuple(
            (count - 1) * window.stride + window.span - window.before - window.after
            for window, count in zip(self.windows, positions, strict=False)
        )

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from not_negative(self.output_sizes(x.shape[2:]))
        for taps, size in zip(self.taps, x.shape[-len(self.taps) :], strict=True):
            yield guards.equal(taps, size, "windows have {} elements, not {}")

    def reference(self, x: Array) -> Array:
        for axis, window in reversed(list(enumerate(self.windows, 2))):
            x = np.moveaxis(x, axis, 0)
            count = len(x)
            size, before = sizes.fixed((*Fold((window,)).output_sizes((count,)), window.before))
            folded = np.zeros((size, *x.shape[1:-1]), x.dtype)
            for tap in range(window.taps):
                targets = np.arange(count) * window.stride + tap * window.dilation - before
                inside = (targets >= 0) & (targets < size)
                folded[targets[inside]] += x[inside, ..., tap]
            x = np.moveaxis(folded, 0, axis)
        return x

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        for axis, window in enumerate(self.windows, 2):
            before, after = sizes.maximum(window.before, 0), sizes.maximum(window.after, 0)
            reach = y.shape[axis] + window.before + window.after
            upstream = upstream.pad_axis(axis, before, after).slice(
                axis, before - window.before, reach
            )
        return Unfold(tuple(window.unpadded() for window in self.windows))(upstream)


class Pool(Windowed):
    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[:2] + self.positions(x))

    def guards(self, x: TensorType) -> Iterator[Guard]:
        return self.fit_guards(x)

    def trimmed_patches(self, x: Term, fill: float) -> Term:
        """Without the taps beyond the input: exporters write global pooling as a huge window."""
        patches = self.unfolded(x, fill)
        for axis, window, size in zip(self.tap_axes, self.windows, x.shape[2:], strict=True):
            if window.taps > _FEW_TAPS:
                inside = sizes.ceildiv(size + window.before, window.dilation)
                patches = patches.slice(axis, 0, sizes.clamp(inside, 1, window.taps))
        return patches


@operator
class MaxPool(Pool):
    accepts = NUMBERS
    samples = _POOLS

    def reference(self, x: Array) -> Array:
        return np.asarray(self.slide(x, DType.of(x.dtype).lowest).max(self.tap_axes))

    def decompose(self, x: Term) -> Term:
        return self.trimmed_patches(x, x.dtype.lowest).max(self.tap_axes)


@operator
class SumPool(Pool):
    accepts = FLOATS
    samples = _POOLS

    def reference(self, x: Array) -> Array:
        return np.asarray(self.slide(x, 0).sum(self.tap_axes))

    def longest_sum(self, x: Array) -> int:
        return math.prod(self.taps)

    def decompose(self, x: Term) -> Term:
        return self.trimmed_patches(x, 0).sum(self.tap_axes)
