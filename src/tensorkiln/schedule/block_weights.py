"""Block-quantised weights in the one form that kernels read, whichever way a model spells them.

It is MatMulNBits' own, so those weights are neither unpacked nor copied on the way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.movement import Transpose
from tensorkiln.operators.packed_codes import Unpack, packed
from tensorkiln.operators.quantization import BYTES, LARGEST_BYTE, Dequantize, RepeatBlocks
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.constant_folding import constant_behind
from tensorkiln.passes.quantization import less_minimums
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.schedule.primitives import SHORT_GROUP, BlockContract, Encoding, Parameter, Role
from tensorkiln.tensor.dtypes import Array, DType

_SHORT_TERMS = SHORT_GROUP // 2  # codes in one short sum
_MAX_SHORT_SUM = DType.int16.highest // LARGEST_BYTE  # of their magnitudes
_UNIT = 32  # codes; whole-column blocks are padded to a multiple of this


class BlockWeights(NamedTuple):
    """Codes `[N, bytes]`, and the encoding's parameters `[N, blocks]`. K fills whole blocks."""

    encoding: Encoding
    codes: Array
    parameters: tuple[Array, ...]

    @staticmethod
    def behind(weights: Term) -> BlockWeights | None:
        """Those of a `[K, N]` operand, if it is a dequantised constant with blocks along K."""
        transposed = match_producer(weights, Transpose)
        rows = transposed[1][0] if transposed else weights
        rows, *minimums = less_minimums(rows) or [rows]
        found = match_producer(rows, Dequantize)
        if not found or weights.rank != 2 or sizes.symbols_in(weights.shape) or 0 in weights.shape:
            return None
        (depth, columns), k_axis = sizes.fixed(weights.shape), 1 if transposed else 0
        codes, *terms = found[1]
        factors = [_factors(term, k_axis) for term in (*terms, *minimums)]
        blocks = {it[0].block for it in factors if it} - {0}
        if not all(factors) or len(blocks) > 1 or not (stored := _stored(codes, k_axis)):
            return None
        block = min([*blocks, depth + -depth % _UNIT])

        def whole(array: Array, size: int) -> _Table:
            return _Table(np.broadcast_to(array, (columns, math.ceil(depth / size))), size)

        tables = ([whole(it[0].array, block), *starmap(whole, it[1:])] for it in factors)
        return stored.with_parameters(*tables)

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
        encoding = Encoding(8, (Parameter("scale", block),), zero, 2 * zero, short_sums)
        return BlockWeights(encoding, codes, (scales,))

    @property
    def depth(self) -> int:
        return int(self.parameters[0].shape[1]) * self.encoding.block

    def product(self, x: Term, activation_block: int = 0) -> Term:
        depth = self.depth
        x = x if x.shape[-1] == depth else x.pad_axis(-1, 0, depth - x.shape[-1])
        constants = (x.writer.constant(it.T[None]) for it in (self.codes, *self.parameters))
        return BlockContract((), DType.float32, self.encoding, activation_block)(x, *constants)


class _Table(NamedTuple):
    """An array that broadcasts to `[N, blocks]`. A `block` of 0 is a whole column."""

    array: Array
    block: int


class _Codes(NamedTuple):
    """Unsigned codes, packed along K. They are greater than the model's by `shift`."""

    rows: Array
    bits: int
    highest: int
    shift: int = 0
    codebook: tuple[float, ...] = ()

    def with_parameters(
        self, scales: list[_Table], zeros: list[_Table], minimums: Sequence[_Table] = ()
    ) -> BlockWeights | None:
        """Each is the product of its tables. The first ones have the same, smallest block."""
        block, blocks = scales[0].block, scales[0].array.shape[1]
        zero, zero_tables = self._zero_points(zeros[0])
        roles: dict[Role, Sequence[_Table]]
        roles = {"scale": scales, "zero": zero_tables, "minimum": minimums}
        parameters = tuple(Parameter(role, it.block) for role in roles for it in roles[role])
        arrays = tuple(_halved_if_exact(it.array) for role in roles for it in roles[role])
        largest = max(self.highest - (zero or 0), zero or 0)
        short_sums = min(block // 2, _SHORT_TERMS) * largest <= _MAX_SHORT_SUM
        encoding = Encoding(self.bits, parameters, zero, self.highest, short_sums, self.codebook)
        if block % encoding.run or zeros[1:] or not all(map(_is_finite, arrays)):
            return None
        if (self.codebook and zero != 0) or (minimums and (zero != 0 or self.bits == 8)):
            return None
        nbytes = blocks * block * self.bits // 8
        missing = nbytes - self.rows.shape[1]
        rows = np.pad(self.rows, [(0, 0), (0, missing)]) if missing > 0 else self.rows[:, :nbytes]
        return BlockWeights(encoding, rows, arrays)

    def _zero_points(self, table: _Table) -> tuple[int | None, list[_Table]]:
        """One for all blocks, or else a table."""
        distinct = table.array[:1, :1] if not any(table.array.strides) else table.array
        zeros = distinct.astype(np.float32) + self.shift
        is_whole = np.array_equal(zeros, zeros.round().clip(0, 255))
        if is_whole and (zeros == zeros.flat[0]).all():
            return int(zeros.flat[0]), []
        zeros = np.broadcast_to(zeros.astype(np.uint8) if is_whole else zeros, table.array.shape)
        return None, [_Table(zeros, table.block)]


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


def _factors(parameter: Term, k_axis: int) -> list[_Table]:
    """A parameter's table, and that of its scales if it is quantised too. Empty if not constant."""
    block, found = 0, match_producer(parameter, RepeatBlocks)
    if found and parameter.rank == 2 and parameter.type.axis(found[0].axis) == k_axis:
        block, (parameter,) = found[0].block, found[1]
    outer = []
    if block and (quantised := match_producer(parameter, Dequantize)):
        codes, scales, zero = quantised[1]
        tables = _factors(scales, k_axis)
        is_plain = codes.dtype in BYTES and scalar_of(zero) == 0
        if is_plain and len(tables) == 1 and tables[0].block:
            parameter, outer = codes, [_Table(tables[0].array, tables[0].block * block)]
    if (cast := match_producer(parameter, Cast)) and cast[1][0].dtype is DType.float16:
        parameter = cast[1][0] if parameter.dtype is DType.float32 else parameter
    if (array := constant_behind(parameter.value)) is None:
        return []
    array = np.moveaxis(np.atleast_2d(array), k_axis, 1)
    return [_Table(array, block), *outer] if block or array.shape[1] == 1 else []


def _halved_if_exact(table: Array) -> Array:
    if table.dtype != np.float32:
        return table
    with np.errstate(over="ignore"):
        halves = table.astype(np.float16)
    return halves if np.array_equal(halves, table) else table


def _is_finite(table: Array) -> bool:
    if table.dtype == np.float16:  # NumPy's own test would widen each number
        return bool((table.view(np.uint16) & 0x7C00).max() < 0x7C00)
    return bool(np.isfinite(table).all())
