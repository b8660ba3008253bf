"""Reductions, cumulative operators and sorting."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.graph import TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.elementwise import Add, Binary, Max, Min, Mul, Where
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import ANY, FLOATS, NUMBERS, Array, DType


def neutral_element(combine: Binary, dtype: DType) -> int | float:
    """The result of reducing no elements."""
    return {Add: 0, Mul: 1, Max: dtype.lowest, Min: dtype.highest}[type(combine)]


@dataclass(frozen=True)
class OverAxes(Op):
    axes: tuple[int, ...]
    keepdims: bool = False
    accepts = NUMBERS
    samples: ClassVar[Sequence[Sample]] = (
        Sample((5, 83), axes=(-1,)),
        Sample((7, 3, 37), axes=(0,), keepdims=True),
        Sample((3, 4, 5), axes=(0, 2)),
        Sample((3, 0), axes=(1,)),
    )

    def infer(self, x: TensorType) -> TensorType:
        axes = x.axes(self.axes)
        if self.keepdims:
            return x.with_shape(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)

    def with_axes_kept(self, result: Term) -> Term:
        return result if self.keepdims else result.unsqueeze(*self.axes)


class Reduction(OverAxes):
    combine: ClassVar[Binary]

    def reference(self, x: Array) -> Array:
        dtype = DType.of(x.dtype)
        wide = x.astype(np.float64) if dtype.is_float else x
        function, initial = type(self.combine).function, neutral_element(self.combine, dtype)
        assert isinstance(function, np.ufunc)
        total = function.reduce(
            wide, self.axes, wide.dtype, keepdims=self.keepdims, initial=initial
        )
        return np.asarray(total)

    def contents(self, x: Array) -> Array | None:
        on_sizes = type(self.combine).on_sizes
        if x.size == 0 or len(self.axes) != 1 or on_sizes is None:
            return None
        combine = np.frompyfunc(on_sizes, 2, 1)
        return np.asarray(combine.reduce(x, self.axes[0], keepdims=self.keepdims), object)


@operator
class ReduceSum(Reduction):
    combine = Add()

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return self.with_axes_kept(upstream).expand(x.shape)


@operator
class ReduceProd(Reduction):
    combine = Mul()

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        """The product of all the other elements. Some may be 0, so it uses no division."""
        upstream, others = self.with_axes_kept(upstream), []
        for axis in self.axes:
            others.append(_product_before(x, axis) * _product_before(x.flip(axis), axis).flip(axis))
            x = ReduceProd((axis,), keepdims=True)(x)
        return math.prod(others, start=upstream)


class MinMaxReduction(Reduction):
    accepts = ANY

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        """Elements that tie share the gradient."""
        wins = x.equals(self.with_axes_kept(y)) | ~x.equals(x)
        winners = wins.astype(x.dtype).sum(self.axes, keepdims=True)
        return wins.where(self.with_axes_kept(upstream) / winners, 0)


@operator
class ReduceMax(MinMaxReduction):
    combine = Max()


@operator
class ReduceMin(MinMaxReduction):
    combine = Min()


@operator
class ReduceMean(OverAxes):
    accepts = FLOATS

    def reference(self, x: Array) -> Array:
        count = np.prod([x.shape[axis] for axis in self.axes])
        return np.asarray(x.sum(self.axes, np.float64, keepdims=self.keepdims) / count)

    def decompose(self, x: Term) -> Term:
        count = sizes.product(x.shape[axis] for axis in self.axes)
        return x.sum(self.axes, self.keepdims) / count


@operator
class ArgExtreme(Op):
    """Argmax, or argmin if `least`. Ties go to the first, or the `last`. NaN always wins."""

    axis: int
    least: bool = False
    last: bool = False
    accepts = NUMBERS
    samples = (Sample((5, 37), axis=1), Sample((9, 19), axis=0, least=True, last=True))

    def infer(self, x: TensorType) -> TensorType:
        return x.with_size(self.axis, 1).with_dtype(DType.int64)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield guards.at_most(1, x.shape[self.axis], "an empty axis has no extreme element")

    def reference(self, x: Array) -> Array:
        find = np.argmin if self.least else np.argmax
        found: Array = find(np.flip(x, self.axis) if self.last else x, self.axis, keepdims=True)
        return x.shape[self.axis] - 1 - found if self.last else found

    def decompose(self, x: Term) -> Term:
        axes = (self.axis,)
        extreme = x.min(axes, keepdims=True) if self.least else x.max(axes, keepdims=True)
        found = x.equals(extreme) | ~x.equals(x)
        fits = sizes.at_most(x.shape[self.axis], 2**31 - 1)
        positions = x.positions(self.axis).astype(DType.int32 if fits else DType.int64)
        if self.last:
            return Where()(found, positions, -1).max(axes, keepdims=True).astype(DType.int64)
        beyond = positions.dtype.highest
        return Where()(found, positions, beyond).min(axes, keepdims=True).astype(DType.int64)


@dataclass(frozen=True)
class Cumulative(Op):
    """Each result combines the element at its position with all those before it."""

    axis: int
    accepts = NUMBERS
    combine: ClassVar[Binary]
    samples: ClassVar[Sequence[Sample]] = (Sample((3, 19), axis=1), Sample((5, 37), axis=0))

    def infer(self, x: TensorType) -> TensorType:
        x.axis(self.axis)
        return x

    def reference(self, x: Array) -> Array:
        function = type(self.combine).function
        assert isinstance(function, np.ufunc)
        return function.accumulate(x, self.axis, x.dtype)


@operator
class CumSum(Cumulative):
    combine = Add()

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return self(upstream.flip(self.axis)).flip(self.axis)


@operator
class CumProd(Cumulative):
    combine = Mul()

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        """Solves `sums[i] = upstream[i] + x[i + 1] * sums[i + 1]` by doubling, with no division."""
        length, distance = x.shape[self.axis], 1
        sums, factors = upstream, _shifted(x, self.axis, 1)
        while distance < sizes.bounds(length)[1]:
            sums = sums + factors * _shifted(sums, self.axis, distance)
            factors, distance = factors * _shifted(factors, self.axis, distance), 2 * distance
        return _product_before(x, self.axis) * sums


def _product_before(x: Term, axis: int) -> Term:
    return CumProd(axis)(x).pad_axis(axis, 1, 0, fill=1).slice(axis, 0, x.shape[axis])


def _shifted(x: Term, axis: int, distance: int) -> Term:
    """Element `i` is `x[i + distance]`, or 0 beyond the end."""
    dropped = sizes.minimum(distance, x.shape[axis])
    return x.slice(axis, dropped, x.shape[axis] - dropped).pad_axis(axis, 0, dropped)


@operator
class ArgSort(Op):
    """The positions that would sort an axis. Ties keep their order, and NaN is the greatest."""

    axis: int
    descending: bool = False
    accepts = NUMBERS
    samples: ClassVar[Sequence[Sample]] = (
        Sample((3, 19), axis=1),
        Sample((7, 2), axis=0, descending=True),
    )

    def infer(self, x: TensorType) -> TensorType:
        x.axis(self.axis)
        return x.with_dtype(DType.int64)

    def reference(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(x, self.axis, kind="stable")
        backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return np.asarray(x.shape[self.axis] - 1 - np.flip(backwards, self.axis))
