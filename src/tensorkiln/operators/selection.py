"""Finding a tensor's top elements, and its distinct slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field

import numpy as np

from tensorkiln.graph import Size, Symbol, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.movement import not_negative
from tensorkiln.operators.reductions import ArgSort
from tensorkiln.tensor.dtypes import Array, DType


@operator
class ArgTop(ArgSort):
    """The first `count` results of `ArgSort`."""

    count: Size = field(kw_only=True)
    samples = (
        Sample((3, 83), axis=1, count=5, descending=True),
        Sample((7, 2), axis=0, count=7),
        Sample((2, 3), axis=-1, count=0),
    )

    def infer(self, x: TensorType) -> TensorType:
        return super().infer(x).with_size(self.axis, self.count)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from not_negative([self.count])
        yield guards.at_most(self.count, x.shape[self.axis], "cannot take the top {} of {}")

    def reference(self, x: Array) -> Array:
        return super().reference(x).take(np.arange(*sizes.fixed([self.count])), self.axis)


@operator
class Unique(Op):
    """The first index of each distinct slice, the inverse mapping, and the counts."""

    count: Symbol
    axis: int = 0
    sorted: bool = True
    takes_strings = True
    samples = (Sample(np.array([2, 1, 1, 3, 2], np.int32), count=Symbol("found"), sorted=False),)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        lengths = (self.count, x.shape[x.axis(self.axis)], self.count)
        return [TensorType(DType.int64, (length,)) for length in lengths]

    def reference(self, x: Array) -> Sequence[Array]:
        if x.dtype == object:  # NumPy compares slices only of numbers
            x = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        axis = self.axis if x.ndim > 1 else None
        _, first, inverse, counts = np.unique(x, True, True, True, axis)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        return first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (len(results[0]),)
