"""Block-quantised weights in the one form that kernels read, whichever way a model spells them.

It is MatMulNBits' own, so those weights are neither unpacked nor copied on the way.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.movement import Transpose
from tensorkiln.operators.quantization import (
    LARGEST_BYTE,
    Dequantize,
    RepeatBlocks,
    Unpack,
    packed,
)
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.constant_folding import constant_behind
from tensorkiln.schedule.primitives import SHORT_GROUP, BlockContract, Encoding
from tensorkiln.tensor.dtypes import Array, DType

_SHORT_TERMS = SHORT_GROUP // 2  # codes in one short sum
_MAX_SHORT_SUM = DType.int16.highest // LARGEST_BYTE  # of their magnitudes
_UNIT = 32  # codes; whole-column blocks are padded to a multiple of this


class BlockWeights(NamedTuple):
    """Codes `[N, bytes]`, and scales and any zero points `[N, blocks]`. K fills whole blocks."""

    encoding: Encoding
    codes: Array
    parameters: tuple[Array, ...]

    @staticmethod
    def behind(weights: Term) -> BlockWeights | None:
        """Those of a `[K, N]` operand, if it is a dequantised constant with blocks along K."""
        transposed = match_producer(weights, Transpose)
        found = match_producer(transposed[1][0] if transposed else weights, Dequantize)
        if not found or weights.rank != 2 or sizes.symbols_in(weights.shape) or 0 in weights.shape:
            return None
        (depth, columns), k_axis = sizes.fixed(weights.shape), 1 if transposed else 0
        codes, *terms = found[1]
        parameters = [it for term in terms if (it := _per_block(term, k_axis))]
        blocks = {block for _, block in parameters if block}
        if len(parameters) < 2 or len(blocks) > 1 or not (stored := _stored(codes, k_axis)):
            return None
        block = min([*blocks, depth + -depth % _UNIT])
        shape = (columns, math.ceil(depth / block))
        scales, zeros = (np.broadcast_to(array, shape) for array, _ in parameters)
        return stored.with_parameters(block, scales, zeros)

    @staticmethod
    def quantized(weights: Array, block: int, short_sums: bool) -> BlockWeights:
        """From finite `[K, N]` weights, to symmetric codes of 8 bits, or of 7 for short sums.

        Those also bound the total of the codes' magnitudes, so blocks are at most `SHORT_GROUP`.
        """
        depth, columns = weights.shape
        padded = np.zeros((columns, depth + -depth % block), np.float32)
        padded[:, :depth] = weights.T
        split, zero = padded.reshape(columns, -1, block), 64 if short_sums else LARGEST_BYTE
        magnitudes = np.abs(split)
        scales = magnitudes.max(-1) / np.float32(zero)
        if short_sums:
            magnitudes /= _MAX_SHORT_SUM - _SHORT_TERMS / 2  # rounding may add half to each
            halves = np.einsum("nbsht->nbh", magnitudes.reshape(columns, -1, block // 4, 2, 2))
            scales = np.maximum(scales, halves.max(-1))
        scales = np.maximum(scales, np.finfo(np.float32).smallest_normal)
        split /= scales[..., None]
        codes = (np.rint(padded) + zero).astype(np.uint8)
        return BlockWeights(Encoding(8, block, zero, 2 * zero, short_sums), codes, (scales,))

    def product(self, x: Term, activation_block: int = 0) -> Term:
        depth = self.parameters[0].shape[1] * self.encoding.block
        x = x if x.shape[-1] == depth else x.pad_axis(-1, 0, depth - x.shape[-1])
        constants = (x.writer.constant(it.T[None]) for it in (self.codes, *self.parameters))
        return BlockContract((), DType.float32, self.encoding, activation_block)(x, *constants)


class _Codes(NamedTuple):
    """Unsigned codes, packed along K. They are greater than the model's by `shift`."""

    rows: Array
    bits: int
    highest: int
    shift: int = 0
    codebook: tuple[float, ...] = ()

    def with_parameters(self, block: int, scales: Array, zeros: Array) -> BlockWeights | None:
        zeros = zeros.astype(np.float32) + self.shift
        is_whole = np.array_equal(zeros, zeros.round().clip(0, 255))
        zero = int(zeros.flat[0]) if is_whole and (zeros == zeros.flat[0]).all() else None
        largest = max(self.highest - (zero or 0), zero or 0)
        short_sums = _SHORT_TERMS * largest <= _MAX_SHORT_SUM
        encoding = Encoding(self.bits, block, zero, self.highest, short_sums, self.codebook)
        is_finite = np.isfinite(scales).all() and np.isfinite(zeros).all()
        if block % encoding.per_word or (self.codebook and zero != 0) or not is_finite:
            return None
        parameters = [_halved_if_exact(scales)]
        parameters += [zeros.astype(np.uint8) if is_whole else zeros] if zero is None else []
        nbytes = scales.shape[1] * block * self.bits // 8
        missing = nbytes - self.rows.shape[1]
        rows = np.pad(self.rows, [(0, 0), (0, missing)]) if missing > 0 else self.rows[:, :nbytes]
        return BlockWeights(encoding, rows, tuple(parameters))


def _stored(codes: Term, k_axis: int) -> _Codes | None:
    if k_axis == 1 and (found := match_producer(codes, Unpack)):
        op, rows = found[0], found[1][0].value.array
        if rows is not None and rows.dtype == np.uint8:
            return _Codes(rows, op.bits, 2**op.bits - 1, codebook=op.codebook)
    array = constant_behind(codes.value)
    if array is None or array.itemsize > 1:
        return None
    lowest, highest = int(array.min()), int(array.max())
    rows = (array if k_axis == 1 else array.T).view(np.uint8)
    shift = 0 if array.dtype == np.uint8 else 8 if lowest >= -8 and highest < 8 else 128
    rows = rows + np.uint8(shift) if shift else rows
    if highest + shift > 15:
        return _Codes(rows, 8, highest + shift, shift)
    return _Codes(packed(np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]), 4), 4, 15, shift)


def _per_block(parameter: Term, k_axis: int) -> tuple[Array, int] | None:
    """An array that broadcasts to `[N, blocks]`, and the block size: 0 if it is a whole column."""
    block, found = 0, match_producer(parameter, RepeatBlocks)
    if found and parameter.rank == 2 and parameter.type.axis(found[0].axis) == k_axis:
        block, (parameter,) = found[0].block, found[1]
    if (array := constant_behind(parameter.value)) is None:
        return None
    array = np.moveaxis(np.atleast_2d(array), k_axis, 1)
    return (array, block) if block or array.shape[1] == 1 else None


def _halved_if_exact(scales: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return halves if np.array_equal(halves, scales) else scales
