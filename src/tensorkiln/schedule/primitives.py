"""Operators that exist only between lowering and scheduling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln.graph import Node, Origin, Shape, TensorType, Value
from tensorkiln.operators import Op
from tensorkiln.operators.absorbing_products import absorbing_sums
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.attention import Attention
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.packed_codes import run_length, unpacker
from tensorkiln.operators.quantization import RoundToBytes
from tensorkiln.operators.trees import TreeEnsemble
from tensorkiln.operators.windows import Window, Windowed
from tensorkiln.tensor.dtypes import Array, DType

SHORT_GROUP = 32  # codes; see `Encoding.short_sums`
_MAX_ACTIVATION_BLOCK = 256

Role: TypeAlias = Literal["scale", "zero", "minimum"]
# The rows of attention whose weights are 0 where a softmax gives NaN: those of -inf alone, or all.
ZeroedRows: TypeAlias = Literal["none", "empty", "nan"]
Item = TypeVar("Item")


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
    """A convolution, summed in `dtype`. The channels are last, except in a `PlanarConv`.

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


class Parameter(NamedTuple):
    """A table with an entry for each `block` of a column's codes."""

    role: Role
    block: int


@dataclass(frozen=True)
class Encoding:
    """How block-quantised weights are stored: as unsigned codes, packed along K.

    A weight is `(code - zero) * scale - minimum`, or with a `codebook` its entry times the scale.
    Each of those is the product of the `parameters` in its role, since scales may have scales of
    their own. `zero` is None if it is one of them; there is then no minimum.

    With `short_sums`, `SHORT_GROUP` codes of a block, less a fixed zero point, can be multiplied by
    bytes and summed in two int16: one for the even pairs of bytes, and one for the odd pairs.
    """

    bits: int
    parameters: tuple[Parameter, ...]
    zero: int | None
    highest: int  # code
    short_sums: bool
    codebook: tuple[float, ...] = ()

    @property
    def block(self) -> int:
        """The codes that share all their parameters."""
        return min(it.block for it in self.parameters)

    @property
    def run(self) -> int:
        return run_length(self.bits)

    @property
    def has_minimums(self) -> bool:
        return any(it.role == "minimum" for it in self.parameters)

    def takes_bytes(self, activation_block: int) -> bool:
        """Whether a kernel can multiply these by activations rounded in blocks of this size."""
        small, large = sorted((self.block, activation_block))
        is_aligned = large % small == small % self.run == 0
        return is_aligned and activation_block <= _MAX_ACTIVATION_BLOCK and not self.codebook

    def decoded(self, rows: Array, tables: Sequence[Array]) -> Array:
        """Weights from codes and parameters, all with K along the last axis."""
        depth = rows.shape[-1] * 8 // self.bits
        codes = unpacker(self.bits, depth, self.codebook).reference(rows).astype(np.float32)
        roles: dict[str, Array] = {}
        for (role, block), table in zip(self.parameters, tables, strict=True):
            spread = table.astype(np.float32)[..., np.arange(depth) // block]
            roles[role] = roles.get(role, 1) * spread
        centred = codes - roles.get("zero", self.zero or 0)
        return np.asarray(centred * roles["scale"] - roles.get("minimum", 0))


@dataclass(frozen=True)
class BlockContract(Contract):
    """`[*rows, K]` by constant codes `[1, bytes, N]`, with parameters `[1, blocks, N]`.

    With an `activation_block`, the first input goes through `RoundToBytes` of that size.
    """

    encoding: Encoding
    activation_block: int = 0
    arity = (3, 6)

    def reference(self, x: Array, w: Array, *parameters: Array) -> Array:
        rounded = RoundToBytes(self.activation_block).reference(x) if self.activation_block else x
        return self.sums(rounded, self.encoding.decoded(w.mT, [it.mT for it in parameters]).mT)


@dataclass(frozen=True)
class Depthwise(SumOfProducts):
    """`[batch, *spatial, channels]`, filtered by `[taps * group_size, channels]`.

    Row `r` of a tap weighs the channel that lies `r` further on in the group, cyclically.
    """

    group_size: int = field(default=1, kw_only=True)

    def infer(self, x: TensorType, w: TensorType, *fill: TensorType) -> TensorType:
        return TensorType(self.dtype, (*self.output_positions(x), x.shape[-1]))

    def sums(self, x: Array, w: Array, fill: float = 0) -> Array:
        patches, size = self.patches(x, fill), self.group_size
        groups = patches.reshape(*patches.shape[:-1], patches.shape[-1] // size, size)
        turned = (np.roll(groups, -row, -1).reshape(patches.shape) for row in range(size))
        return np.asarray(sum((it * w[row::size]).sum(-2) for row, it in enumerate(turned)))


@dataclass(frozen=True)
class PlanarConv(SumOfProducts):
    """`[batch, channels, *spatial]` by `[filters, channels / groups * taps]`.

    It has no padding unless it goes `by_columns`, which takes two axes and one channel in a group.
    """

    groups: int
    by_columns: bool = False

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], w.shape[0], *self.positions(x)))

    def sums(self, x: Array, w: Array, fill: float = 0) -> Array:
        return Conv(self.windows, self.groups).reference(x, w.reshape(len(w), -1, *self.taps))


class Standalone(Op):
    """It has a kernel of its own, which reads its inputs from memory and fuses with nothing."""


@dataclass(frozen=True)
class ConstantTrees(TreeEnsemble, Standalone):
    """An ensemble whose tables are constants, which a kernel can lay out as it likes."""


class FusedAttention(Standalone):
    """Attention in float32, with fixed sizes of heads and of groups. Inputs may be strided views.

    The first three are the query, the keys and the values, as for `Attention`.
    """

    def broadcasts_to_scores(self, port: int) -> bool:
        return port > 2


class ScoreStep(NamedTuple):
    """An elementwise operator, which takes the scores as its input number `port`."""

    op: Elementwise
    port: int

    def inputs(self, scores: Item, operands: Iterator[Item]) -> list[Item]:
        """The others are the next `operands`."""
        return [scores if it == self.port else next(operands) for it in range(self.op.arity[0])]


@dataclass(frozen=True)
class SoftmaxAttention(FusedAttention):
    """`Softmax(steps(query @ keys.mT * scale)) @ values`. The other inputs are the steps' operands.

    With `zeroes_nan`, weights that are NaN become 0.
    """

    scale: float
    steps: tuple[ScoreStep, ...]
    zeroes_nan: bool
    arity = (3, math.inf)

    def infer(self, query: TensorType, keys: TensorType, values: TensorType, *_: Any) -> TensorType:
        return query.with_size(3, values.shape[3])

    def reference(self, query: Array, keys: Array, values: Array, *others: Array) -> Array:
        keys, values = (x.repeat(query.shape[1] // max(x.shape[1], 1), 1) for x in (keys, values))
        scores, operands = query @ keys.mT * self.scale, iter(others)
        for step in self.steps:
            scores = np.asarray(step.op.reference(*step.inputs(scores, operands)))
        weights = Softmax(3).reference(scores)
        return np.asarray((np.nan_to_num(weights) if self.zeroes_nan else weights) @ values)


@dataclass(frozen=True)
class RangedAttention(Attention, FusedAttention):
    """An `Attention` whose bias, if it is a scalar, is 0."""

    def broadcasts_to_scores(self, port: int) -> bool:
        return port == 5

    def decompose(self, *inputs: Any, **_: Any) -> Any:
        return None
