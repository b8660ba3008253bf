"""Rewrites that multiply narrow operands as they are stored, before folding would widen them.

    MatMul, Conv   of dequantised bytes           an exact int32 sum, dequantised afterwards
    MatMul         by other quantised weights     a `BlockContract`
    MatMul, Conv   by half-precision weights      a `Contract` whose kernel widens them

Zero points are multiplied out, so that the kernel sees plain bytes:
`sum((x - zx) * (w - zw)) == sum(x * w) - zx * sum(w - zw) - zw * sum(x)`.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.quantization import BYTES, Dequantize, RoundToBytes, with_sign
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.constant_folding import constant_behind
from tensorkiln.passes.quantization import MAX_SCALE
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites
from tensorkiln.schedule.block_weights import BlockWeights
from tensorkiln.schedule.preparation import convolution, is_depthwise, product
from tensorkiln.tensor.dtypes import DType

_FEW_FILTERS = 8  # in a group; they are left to the kernels for such layers, which take float32
_MAX_DEPTH = 2**31 // 255**2  # terms that are sure to sum within int32
_TOO_DEEP = Declined(f"a sum of over {_MAX_DEPTH} products of bytes may overflow int32")


class _Bytes(NamedTuple):
    """The inputs of a Dequantize."""

    codes: Term
    scale: Term
    zero: Term

    @staticmethod
    def behind(x: Term) -> _Bytes | None:
        """None too for a scale whose product with another may overflow: sums of 0 would be NaN."""
        if not (found := match_producer(x, Dequantize)):
            return None
        codes, scale, zero = found[1]
        if codes.dtype not in BYTES or zero.dtype is not codes.dtype:
            return None
        if scale.value.array is not None and not (np.abs(scale.value.array) < MAX_SCALE).all():
            return None
        return _Bytes(codes, scale, zero)

    def is_uniform_along(self, *axes: int) -> bool:
        """Whether one scale and one zero point serve these axes, which count from the end."""
        parameters = (self.scale, self.zero)
        return all(it.shape[axis] == 1 for it in parameters for axis in axes if -axis <= it.rank)

    @property
    def is_centred(self) -> bool:
        zero = constant_behind(self.zero.value)
        return zero is not None and not zero.any()

    def with_sign(self, dtype: DType) -> _Bytes:
        return _Bytes(with_sign(self.codes, dtype), self.scale, with_sign(self.zero, dtype))

    def as_weights(self) -> _Bytes:
        """As int8. Constants lose their zero point if they still fit, which spares `sum(x)`."""
        codes, zero = constant_behind(self.codes.value), constant_behind(self.zero.value)
        if codes is None or zero is None:
            return self.with_sign(DType.int8)
        constant = self.codes.writer.constant
        if codes.dtype != np.int8 or zero.any():
            centred = codes.astype(np.int16) - zero
            if not np.array_equal(codes := centred.astype(np.int8), centred):
                return self.with_sign(DType.int8)
        return _Bytes(constant(codes), self.scale, constant(0, DType.int8))


def integer_products(activations: DType) -> Rewrites:
    """Only the rule that keeps MatMulInteger's operands narrow. `activations` is a byte type."""
    rewrites = Rewrites()

    @rewrites.on(MatMul)
    def multiply_integers(op: MatMul, a: Term, b: Term) -> Outcome:
        return None if a.dtype.is_float else _byte_product(activations, op, a, b)

    return rewrites


def narrow_products(activations: DType) -> Rewrites:
    """All the rules."""
    rewrites = Rewrites()

    @rewrites.on(MatMul)
    def multiply_bytes(op: MatMul, a: Term, b: Term) -> Outcome:
        return _byte_product(activations, op, a, b)

    @rewrites.on(Conv)
    def convolve_bytes(op: Conv, x: Term, w: Term) -> Outcome:
        return _byte_convolution(activations, op, x, w)

    rewrites.on(MatMul)(multiply_blocks)
    rewrites.on(MatMul, Conv)(keep_half_precision)
    return rewrites


def _byte_product(activations: DType, op: MatMul, a: Term, b: Term) -> Outcome:
    x, w, depth = _Bytes.behind(a), _Bytes.behind(b), b.shape[-2]
    if not x or not w or not x.is_uniform_along(-1) or not w.is_uniform_along(-2):
        return None
    if a.dtype.is_float and constant_behind(w.codes.value) is None:
        return Declined("packing a second operand of bytes at run time gains nothing")
    if a.dtype.is_float and not sizes.at_most(depth, _MAX_DEPTH):
        return _TOO_DEEP
    x, w = x.with_sign(activations), w.as_weights()
    sums = product(op, x.codes, w.codes)
    if not w.is_centred:
        sums -= _wide(x.codes).sum([-1], keepdims=True) * _wide(w.zero)
    return _dequantized(sums, x, w, _wide(w.codes).sum([-2], keepdims=True), depth)


def _byte_convolution(activations: DType, op: Conv, image: Term, filters: Term) -> Outcome:
    x, w, rank = _Bytes.behind(image), _Bytes.behind(filters), image.rank
    if not x or not w or not w.is_uniform_along(*range(1 - rank, 0)):
        return None
    if not x.is_uniform_along(*range(-rank, 0)):
        return Declined("the input has more than one scale or zero point")
    depth = sizes.product(filters.shape[1:])
    if image.dtype.is_float and not sizes.at_most(depth, _MAX_DEPTH):
        return _TOO_DEEP
    x = x.with_sign(activations)
    x = _Bytes(x.codes, x.scale.reshape(()), x.zero.reshape(()))
    if is_depthwise(op, filters):  # its kernel widens both operands anyway
        centred = w.codes.astype(DType.int16) - w.zero.astype(DType.int16)
        w = _Bytes(centred, w.scale, centred.coerce(0))
    else:
        w = w.as_weights()
    by_channel = partial(_by_channel, rank=rank)
    w = _Bytes(w.codes, by_channel(w.scale), by_channel(w.zero))
    sums = convolution(op, x.codes, w.codes, x.zero)
    if not w.is_centred:
        sums -= _window_sums(op, x, filters.shape[0]) * _wide(w.zero)
    return _dequantized(sums, x, w, by_channel(_wide(w.codes).sum(range(1, rank))), depth)


def _window_sums(op: Conv, x: _Bytes, filters: Size) -> Term:
    """The sum of the codes that each output reads. Channels are summed first, and only once."""
    channels = x.codes.shape[1] // op.groups
    by_pixel = _wide(x.codes).split_axis(1, (op.groups, channels)).sum([2])
    sums = op.unfolded(by_pixel, _wide(x.zero) * channels).sum(op.tap_axes)
    return sums if op.groups == 1 else sums.repeated(1, filters // op.groups, whole=False)


def _dequantized(sums: Term, x: _Bytes, w: _Bytes, column_sums: Term, depth: Size) -> Term:
    """What remains of the zero points is the zero point of the sums."""
    zero = sums.coerce(0) if x.is_centred else _wide(x.zero) * (column_sums - _wide(w.zero) * depth)
    return Dequantize()(sums, x.scale * w.scale, zero)


def _by_channel(parameter: Term, rank: int) -> Term:
    return parameter.reshape(()) if parameter.type.size == 1 else parameter.along(1, rank)


def _wide(x: Term) -> Term:
    return x.astype(DType.int32)


def multiply_blocks(op: MatMul, a: Term, b: Term) -> Outcome:
    if a.dtype is not DType.float32 or not (weights := BlockWeights.behind(b)):
        return None
    rounded = match_producer(a, RoundToBytes)
    is_whole = rounded and weights.depth % rounded[0].block == 0
    if rounded and is_whole and weights.encoding.takes_bytes(rounded[0].block):
        return weights.product(rounded[1][0], rounded[0].block)
    return weights.product(a)


def keep_half_precision(op: MatMul | Conv, x: Term, w: Term) -> Outcome:
    found = match_producer(w, Cast)
    if not found or w.dtype is not DType.float32:
        return None
    (narrow,) = found[1]
    if not narrow.value.is_constant or not narrow.dtype.is_half:
        return None
    if isinstance(op, Conv):
        has_few_filters = sizes.at_most(w.shape[0], _FEW_FILTERS * op.groups)
        return None if has_few_filters or is_depthwise(op, w) else convolution(op, x, narrow)
    return None if w.shape[-1] == 1 else product(op, x, narrow)
