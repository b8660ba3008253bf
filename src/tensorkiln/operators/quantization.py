"""Quantisation: integer *codes* that stand for the numbers `(code - zero) * scale`.

Every spelling of a quantised layer is imported as an ordinary operator on dequantised operands.
A back end may find that pattern and multiply the codes themselves, or else decompose it.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkiln.errors import DTypeError, ShapeError
from tensorkiln.graph import Size, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
from tensorkiln.operators.elementwise import (
    Bitcast,
    Elementwise,
    Max,
    Round,
)
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import FLOATS, Array, DType

BYTES = frozenset({DType.int8, DType.uint8})
CODES = BYTES | {DType.int16, DType.uint16}

LARGEST_BYTE = 127  # -128 is left out, so that a code can be negated
SMALLEST_PEAK = 2.0**-80  # keeps a block's scale, and its product with a weight's, normal


class Affine(Elementwise):
    """Takes a tensor, a scale and a zero point. The last two broadcast to the first."""

    def guards(self, *inputs: TensorType) -> Iterator[Guard]:
        return broadcast_guards([it.shape for it in inputs[1:]], inputs[0].shape)


@operator
class Quantize(Affine):
    """`round(x / scale) + zero`, saturated to the zero point's type, or to fewer `bits` of it.

    Halves round to the even integer, and NaN becomes the lowest code.
    """

    bits: int = 0
    accepts = frozenset({DType.float32})
    samples = (
        Sample((3, 37), np.array(0.01, np.float32), np.array(121, np.uint8)),
        Sample((2, 19), np.array([[0.3], [0.1]], np.float32), np.array([[-3], [2]], np.int8)),
        Sample((37,), np.array(0.2, np.float32), np.array(1, np.int8), bits=4),
        Sample((37,), np.array(4e-5, np.float32), np.array(30000, np.uint16)),
    )

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        common_dtype(x, scale)
        require_dtype(zero, CODES, "the zero point")
        if not 0 <= self.bits <= zero.dtype.bits:
            raise DTypeError(f"{zero.dtype} cannot hold codes of {self.bits} bits")
        return x.with_dtype(zero.dtype)

    def limits(self, dtype: DType) -> tuple[int, int]:
        """The lowest and highest codes."""
        count = 1 << (self.bits or dtype.bits)
        lowest = -count // 2 if dtype.kind == "signed" else 0
        return lowest, lowest + count - 1

    def reference(self, x: Array, scale: Array, zero: Array) -> Array:
        lowest, highest = self.limits(DType.of(zero.dtype))
        return np.asarray(np.fmin(np.fmax(np.rint(x / scale) + zero, lowest), highest), zero.dtype)

    def decompose(self, x: Term, scale: Term, zero: Term) -> Term:
        lowest, highest = self.limits(zero.dtype)
        codes = Round()(x / scale) + zero.astype(x.dtype)
        return (codes > lowest).where(codes, lowest).clip(lowest, highest).astype(zero.dtype)


@operator
class Dequantize(Affine):
    """`(codes - zero) * scale`, in the scale's type. Integers are subtracted as int32.

    With an int32 scale of 1 it only removes the zero point, so that products are exact.
    """

    accepts = CODES | {DType.int32, DType.float32}
    samples = (
        Sample((3, 37), np.array(0.01, np.float32), np.array(121, np.uint8)),
        Sample((2, 19), np.array([[0.3], [2]], np.float32), np.array([[7.5], [2]], np.float32)),
        Sample(
            np.arange(-128, 128, 5).astype(np.int8), np.array(1, np.int32), np.array(-9, np.int8)
        ),
    )

    def infer(self, codes: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        are_integers = codes.dtype.is_integer and zero.dtype.is_integer
        allowed = {DType.float32, DType.int32} if are_integers else {DType.float32}
        require_dtype(scale, frozenset(allowed), "the scale")
        require_dtype(zero, self.accepts, "the zero point")
        return codes.with_dtype(scale.dtype)

    @staticmethod
    def difference_type(codes: DType, zero: DType) -> DType:
        return DType.int32 if codes.is_integer and zero.is_integer else DType.float32

    def reference(self, codes: Array, scale: Array, zero: Array) -> Array:
        wide = self.difference_type(DType.of(codes.dtype), DType.of(zero.dtype)).numpy
        return np.asarray((codes.astype(wide) - zero.astype(wide)).astype(scale.dtype) * scale)

    def decompose(self, codes: Term, scale: Term, zero: Term) -> Term:
        wide = self.difference_type(codes.dtype, zero.dtype)
        return (codes.astype(wide) - zero.astype(wide)).astype(scale.dtype) * scale


def centred(codes: Term, zero: Term | None = None) -> Term:
    """`codes - zero` as int32: an operand of an exact integer product."""
    one = codes.writer.constant(1, DType.int32)
    return Dequantize()(codes, one, codes.coerce(0) if zero is None else zero)


@operator
class RepeatBlocks(Op):
    """A scale or zero point for each of `size` elements, from one for each `block` of them."""

    axis: int
    block: int
    size: Size
    computes = False
    samples = (Sample((3, 5), axis=1, block=8, size=37), Sample((2, 19), axis=0, block=3, size=6))

    def infer(self, x: TensorType) -> TensorType:
        if self.block < 1:
            raise ShapeError(f"the block size cannot be {self.block}")
        return x.with_size(self.axis, self.size)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        message = f"blocks of {self.block} need {{}} scales or zero points, not {{}}"
        yield guards.equal(sizes.ceildiv(self.size, self.block), x.shape[self.axis], message)

    def reference(self, x: Array) -> Array:
        return x.take(np.arange(sizes.evaluate(self.size, {})) // self.block, self.axis)

    def decompose(self, x: Term) -> Term:
        repeated = x.repeated(x.type.axis(self.axis), sizes.minimum(self.block, self.size), False)
        return repeated.slice(self.axis, 0, self.size)


@operator
class RoundToBytes(Op):
    """Each `block` along the last axis, rounded to multiples of 1/127 of its largest magnitude.

    A product can then take them as bytes. A block that is not finite becomes NaN. The gradient
    passes straight through.
    """

    block: int
    accepts = FLOATS - {DType.float64}
    samples = (Sample((3, 64), block=32), Sample((2, 1, 37), block=16), Sample((2, 0), block=16))

    def infer(self, x: TensorType) -> TensorType:
        x.require_rank(1, or_more=True)
        if self.block < 1:
            raise ShapeError(f"the block size cannot be {self.block}")
        return x

    def reference(self, x: Array) -> Array:
        starts = np.arange(0, x.shape[-1], self.block)
        peaks = np.maximum(np.maximum.reduceat(np.abs(x), starts, -1), SMALLEST_PEAK)
        peaks = RepeatBlocks(-1, self.block, x.shape[-1]).reference(peaks)
        return np.asarray(np.rint(x * (LARGEST_BYTE / peaks)) * (peaks / LARGEST_BYTE))

    def decompose(self, x: Term) -> Term:
        size, blocks = x.shape[-1], sizes.ceildiv(x.shape[-1], self.block)
        split = x.pad_axis(-1, 0, blocks * self.block - size).split_axis(-1, (blocks, self.block))
        peaks = Max()(abs(split).max([-1], keepdims=True), SMALLEST_PEAK)
        rounded = Round()(split * (LARGEST_BYTE / peaks)) * (peaks / LARGEST_BYTE)
        return rounded.merge_axes(x.rank - 1, x.rank + 1).slice(-1, 0, size)

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream


def with_sign(codes: Term, dtype: DType) -> Term:
    """Bytes as int8 or uint8, shifted by 128. If their zero point is too, they mean the same."""
    if codes.dtype is dtype:
        return codes
    return Bitcast(dtype)(codes) + (128 if dtype is DType.uint8 else -128)
