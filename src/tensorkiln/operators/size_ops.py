"""Operators that turn sizes into tensors, and tensors into sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Shape, Size, Symbol, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import not_negative
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.terms import Term, stack
from tensorkiln.tensor.dtypes import Array, DType


@operator
class Iota(Op):
    """0, 1, ..., count - 1."""

    count: Size
    samples = (Sample(count=37), Sample(count=0))

    def infer(self) -> TensorType:
        return TensorType(DType.int64, (self.count,))

    def guards(self) -> Iterator[Guard]:
        return not_negative([self.count])

    def reference(self) -> Array:
        return np.arange(*sizes.fixed([self.count]), dtype=np.int64)


@operator
class Sizes(Op):
    """A tensor that holds these sizes."""

    values: Shape
    shape: tuple[int, ...]
    samples = (Sample(values=(3, -1, 7, 2), shape=(2, 2)), Sample(values=(5,), shape=()))

    def infer(self) -> TensorType:
        if len(self.values) != sizes.product(self.shape):
            raise ShapeError(f"{len(self.values)} sizes do not fill the shape {list(self.shape)}")
        return TensorType(DType.int64, self.shape)

    def reference(self) -> Array:
        return np.array(self.values, np.int64).reshape(self.shape)

    def contents(self) -> Array:
        return np.array(self.values, object).reshape(self.shape)


@operator
class ReadSizes(Op):
    """Binds each symbol to one element of the input. This is how a size depends on data."""

    names: tuple[Symbol, ...]
    accepts = frozenset({DType.int64})

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.names

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        if x.size != len(self.names):
            raise ShapeError(f"expected {len(self.names)} elements, not {x.size}")
        return ()

    def reference(self, x: Array) -> Sequence[Array]:
        return ()

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return [int(element) for element in inputs[0].flat]


@operator
class NonZero(Op):
    """The positions of the elements that are not zero, as one row for each axis."""

    count: Symbol
    samples = (Sample((5, 7), count=Symbol("found")),)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(DType.int64, (x.rank, self.count))

    def reference(self, x: Array) -> Array:
        return np.argwhere(x).T

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (results[0].shape[1],)

    def decompose(self, x: Term) -> Term:
        """Stream compaction: scatter each index by a prefix sum, and the zeros' to a spare slot."""
        found = x.reshape([x.type.size]).astype(DType.bool)
        ones = found.astype(DType.int64)
        ReadSizes((self.count,)).results(ones.sum([0]))
        slots = found.where(CumSum(0)(ones) - 1, self.count)
        zeros = ones.coerce(0).expand([self.count + 1])
        flat = Put()(zeros, found.positions(0), slots).slice(0, 0, self.count)
        coordinates = []
        for size in reversed(x.shape[1:]):
            rows = flat / size
            coordinates.append(flat - rows * size)
            flat = rows
        return stack([flat, *reversed(coordinates)], 0).slice(0, 0, x.rank)
