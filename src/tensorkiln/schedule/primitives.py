"""Operators that exist only between lowering and scheduling."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.graph import Node, Origin, Shape, TensorType, Value
from tensorkiln.operators import Op
from tensorkiln.operators.absorbing_products import absorbing_sums
from tensorkiln.operators.quantization import RoundToBytes, Unpack
from tensorkiln.operators.selection import ArgTop
from tensorkiln.operators.trees import TreeEnsemble
from tensorkiln.operators.windows import Window, Windowed
from tensorkiln.tensor.dtypes import Array, DType

SHORT_GROUP = 32  # codes; see `Encoding.short_sums`
_MAX_ACTIVATION_BLOCK = 256


@dataclass(frozen=True)
class Copy(Op):
    """The same tensor, materialised in row-major order."""

    arity = (1, 1)
    computes = False
    takes_strings = True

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
    """A channels-last convolution, summed in `dtype`. Windows slide over the axes before the last.

    The padding holds 0, or a scalar that is the third input.
    """

    dtype: DType
    absorbing: bool = field(default=False, kw_only=True)  # 0 times infinity or NaN is 0
    arity = (2, 3)
    is_arithmetic = False  # its kernel widens half-precision weights

    def sums(self, x: Array, w: Array, fill: float = 0) -> Array:
        raise NotImplementedError

    def reference(self, x: Array, w: Array, *fill: Array) -> Array:
        if self.absorbing:
            return absorbing_sums(self.sums, x, w)
        return self.sums(x, w, *(it.item() for it in fill))

    def output_positions(self, x: TensorType) -> Shape:
        first = x.rank - 1 - len(self.windows)
        return (*x.shape[:first], *map(Window.positions, self.windows, x.shape[first:]))

    def patches(self, x: Array, fill: float) -> Array:
        """`[..., *positions, taps, channels]`, in NumPy."""
        leading, spatial = x.shape[: -1 - len(self.windows)], x.shape[-1 - len(self.windows) : -1]
        flat = x.reshape(math.prod(leading), *spatial, x.shape[-1]).astype(self.dtype.numpy)
        windows = np.moveaxis(self.slide(np.moveaxis(flat, -1, 1), fill), 1, -1)
        positions = windows.shape[1 : 1 + len(spatial)]
        return windows.reshape(*leading, *positions, math.prod(self.taps), x.shape[-1])


@dataclass(frozen=True)
class Contract(SumOfProducts):
    """`[*batch, *rows, K]` by `[*batch, taps, K, N]`.

    Both matrix products and convolutions become this. Only the second input's batch broadcasts.
    """

    def infer(self, x: TensorType, w: TensorType, *others: TensorType) -> TensorType:
        return TensorType(self.dtype, (*self.output_positions(x), w.shape[-1]))

    def sums(self, x: Array, w: Array, fill: float = 0) -> Array:
        patches, (*batch, taps, depth, columns) = self.patches(x, fill), w.shape
        leading, rows = patches.shape[: len(batch)], patches.shape[len(batch) : -2]
        left = patches.reshape(*leading, math.prod(rows), taps * depth)
        right = w.reshape(*batch, taps * depth, columns).astype(left.dtype)
        return np.asarray(left @ right).reshape(*leading, *rows, columns)


@dataclass(frozen=True)
class Encoding:
    """How block-quantised weights are stored: as unsigned codes, packed along K.

    Each `block` of a column has a scale. A weight is `(code - zero) * scale`, or with a `codebook`
    its entry times the scale. `zero` is None if each block has its own.

    With `short_sums`, `SHORT_GROUP` codes less a fixed zero point can be multiplied by bytes and
    summed in two int16: one for the even pairs of bytes, and one for the odd pairs.
    """

    bits: int
    block: int
    zero: int | None
    highest: int  # code
    short_sums: bool
    codebook: tuple[float, ...] = ()

    @property
    def per_word(self) -> int:
        """The codes in 32 bits, which is what one lane of a vector loads."""
        return 32 // self.bits

    def takes_bytes(self, activation_block: int) -> bool:
        """Whether a kernel can multiply these by activations rounded in blocks of this size."""
        is_aligned = self.block % activation_block == activation_block % self.per_word == 0
        return is_aligned and activation_block <= _MAX_ACTIVATION_BLOCK and not self.codebook


@dataclass(frozen=True)
class BlockContract(Contract):
    """`[*rows, K]` by constant codes `[1, bytes, N]`, with scales and zero points `[1, blocks, N]`.

    With an `activation_block`, the first input goes through `RoundToBytes` of that size.
    """

    encoding: Encoding
    activation_block: int = 0
    arity = (3, 4)

    def reference(self, x: Array, w: Array, *parameters: Array) -> Array:
        encoding, depth = self.encoding, x.shape[-1]
        codes = Unpack(encoding.bits, depth, encoding.codebook).reference(w.mT).mT
        scales, *zeros = (np.repeat(it, encoding.block, -2) for it in parameters)
        weights = (codes.astype(np.float32) - (zeros[0] if zeros else encoding.zero or 0)) * scales
        rounded = RoundToBytes(self.activation_block).reference(x) if self.activation_block else x
        return self.sums(rounded, weights)


@dataclass(frozen=True)
class Depthwise(SumOfProducts):
    """`[batch, *spatial, channels]`, filtered by `[taps, channels]`."""

    def infer(self, x: TensorType, w: TensorType, *fill: TensorType) -> TensorType:
        return TensorType(self.dtype, (*self.output_positions(x), x.shape[-1]))

    def sums(self, x: Array, w: Array, fill: float = 0) -> Array:
        return np.asarray((self.patches(x, fill) * w).sum(-2))


class Standalone(Op):
    """It has a kernel of its own, which reads its first input densely and fuses with nothing."""


@dataclass(frozen=True)
class SmallestKeys(ArgTop, Standalone):
    """An ascending `ArgTop` of the last axis, for int64, or for int32 in rows below 2**31."""


@dataclass(frozen=True)
class ConstantTrees(TreeEnsemble, Standalone):
    """An ensemble whose tables are constants, which a kernel can lay out as it likes."""
