"""Operators that exist only between lowering and scheduling."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.graph import Node, Origin, Shape, TensorType, Value
from tensorkiln.operators import Op
from tensorkiln.operators.absorbing_products import absorbing_sums
from tensorkiln.operators.windows import Window, Windowed
from tensorkiln.tensor.dtypes import Array, DType


@dataclass(frozen=True)
class Copy(Op):
    """The same tensor, materialised in row-major order."""

    arity = (1, 1)
    computes = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x


def copy_before(reader: Node, value: Value) -> Node:
    """Insert a Copy of the value. It gets the origin of the value's producer."""
    assert reader.graph is not None
    copy = reader.graph.insert(Node(Copy(), [value], [Value(value.type)]), reader)
    copy.meta.set(value.producer.origin if value.producer else Origin("Copy", value.name))
    return copy


@dataclass(frozen=True)
class SumOfProducts(Windowed):
    """A channels-last convolution: the windows slide over the axes just before the last."""

    absorbing: bool = field(default=False, kw_only=True)  # 0 times infinity or NaN is 0
    arity = (2, 2)

    def sums(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def reference(self, x: Array, w: Array) -> Array:
        return absorbing_sums(self.sums, x, w) if self.absorbing else self.sums(x, w)

    def output_positions(self, x: TensorType) -> Shape:
        first = x.rank - 1 - len(self.windows)
        return (*x.shape[:first], *map(Window.positions, self.windows, x.shape[first:]))

    def patches(self, x: Array) -> Array:
        """`[..., *positions, taps, channels]`, in NumPy."""
        leading, spatial = x.shape[: -1 - len(self.windows)], x.shape[-1 - len(self.windows) : -1]
        flat = x.reshape(math.prod(leading), *spatial, x.shape[-1])
        windows = np.moveaxis(self.slide(np.moveaxis(flat, -1, 1), 0), 1, -1)
        positions = windows.shape[1 : 1 + len(spatial)]
        return windows.reshape(*leading, *positions, math.prod(self.taps), x.shape[-1])


@dataclass(frozen=True)
class Contract(SumOfProducts):
    """`[*batch, *rows, K]` by `[*batch, taps, K, N]`, accumulated in `dtype`.

    Both matrix products and convolutions become this. Only the second input's batch broadcasts.
    """

    dtype: DType

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        return TensorType(self.dtype, (*self.output_positions(x), w.shape[-1]))

    def sums(self, x: Array, w: Array) -> Array:
        patches, (*batch, taps, depth, columns) = self.patches(x).astype(self.dtype.numpy), w.shape
        leading, rows = patches.shape[: len(batch)], patches.shape[len(batch) : -2]
        left = patches.reshape(*leading, math.prod(rows), taps * depth)
        right = w.reshape(*batch, taps * depth, columns).astype(left.dtype)
        return np.asarray(left @ right).reshape(*leading, *rows, columns)


@dataclass(frozen=True)
class Depthwise(SumOfProducts):
    """`[batch, *spatial, channels]`, filtered by `[taps, channels]`."""

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        return x.with_shape((*self.output_positions(x), x.shape[-1]))

    def sums(self, x: Array, w: Array) -> Array:
        return np.asarray((self.patches(x) * w).sum(-2))
