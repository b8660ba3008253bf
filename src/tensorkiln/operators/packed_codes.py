"""Codes of fewer than 8 bits, packed into bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Size, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.elementwise import ShiftLeft, ShiftRight
from tensorkiln.operators.quantization import BYTES
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import Array, DType

WORD = 4  # bytes


@operator
class Unpack(Op):
    """The first `count` codes along the last axis, of `bits` each, from the low end of each byte.

    They are signed if the bytes are. With a `codebook`, each is replaced by that float32 entry.
    """

    bits: int
    count: Size
    codebook: tuple[float, ...] = ()
    accepts = BYTES
    samples: ClassVar[Sequence[Sample]] = (
        Sample((3, 9), bits=2, count=33),
        Sample(np.arange(256, dtype=np.uint8).reshape(4, 64), bits=4, count=127),
        Sample(np.arange(-128, 128, dtype=np.int8), bits=4, count=512),
        Sample(
            np.arange(37, dtype=np.uint8) * 7, bits=2, count=33, codebook=(-1.0, -0.25, 0.0, 1.5)
        ),
    )

    def infer(self, x: TensorType) -> TensorType:
        x.require_rank(1, or_more=True)
        if self.bits not in (1, 2, 4, 8):
            raise ShapeError(f"codes of {self.bits} bits do not fill a byte")
        if self.codebook and (len(self.codebook), x.dtype) != (2**self.bits, DType.uint8):
            raise ShapeError(f"a codebook needs {2**self.bits} entries, and unsigned codes")
        return x.with_size(-1, self.count).with_dtype(DType.float32 if self.codebook else x.dtype)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield guards.at_most(0, self.count, "the size {1} is negative")
        yield guards.at_most(self.count, x.shape[-1] * 8 // self.bits, "{} codes do not fit in {}")

    @property
    def _left_shifts(self) -> Array:
        """Each moves one code to the top of the byte, from where a right shift extends its sign."""
        return np.arange(8 - self.bits, -1, -self.bits)

    def reference(self, x: Array) -> Array:
        shifted = [x << shift >> 8 - self.bits for shift in self._left_shifts.tolist()]
        codes = np.stack(shifted, -1).reshape(*x.shape[:-1], x.shape[-1] * len(shifted))
        codes = codes[..., : sizes.evaluate(self.count, {})]
        return np.array(self.codebook, np.float32)[codes] if self.codebook else codes

    def decompose(self, x: Term) -> Term:
        at_top = ShiftLeft()(x.unsqueeze(-1), x.writer.constant(self._left_shifts, x.dtype))
        codes = ShiftRight()(at_top, 8 - self.bits).merge_axes(x.rank - 1, x.rank + 1)
        codes = codes.slice(-1, 0, self.count)
        if not self.codebook:
            return codes
        return x.writer.constant(self.codebook, DType.float32).gather(codes.astype(DType.int32))


@operator
class UnpackSplit(Unpack):
    """Like `Unpack`, for unsigned codes of 5 or 6 bits, which are split so that none spans bytes.

    A *run* of codes has their low four bits, packed as usual, and then one word of their high bits.
    Byte `b` of that word serves byte `b` of each of the words before it.
    """

    accepts = frozenset({DType.uint8})
    samples = (
        Sample((np.arange(120) * 37).astype(np.uint8).reshape(3, 40), bits=5, count=64),
        Sample((np.arange(36) * 91).astype(np.uint8), bits=6, count=45),
    )

    def infer(self, x: TensorType) -> TensorType:
        x.require_rank(1, or_more=True)
        if self.bits not in (5, 6) or self.codebook:
            raise ShapeError(f"only plain codes of 5 or 6 bits are split, not of {self.bits}")
        return x.with_size(-1, self.count)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from super().guards(x)
        whole = x.shape[-1] // self._run_bytes * self._run_bytes
        yield guards.equal(whole, x.shape[-1], "whole runs take {} bytes, not {}")

    @property
    def _run_bytes(self) -> int:
        return run_length(self.bits) * self.bits // 8

    def reference(self, x: Array) -> Array:
        run, runs = run_length(self.bits), x.reshape(-1, self._run_bytes)
        low = Unpack(4, run).reference(runs[:, :-WORD])
        high = Unpack(self.bits - 4, run).reference(runs[:, -WORD:])
        high = high.reshape(-1, WORD, run // 8, 2).swapaxes(1, 2).reshape(low.shape)
        codes: Array = (low | high << 4).reshape(*x.shape[:-1], x.shape[-1] * 8 // self.bits)
        return codes[..., : sizes.evaluate(self.count, {})]

    def decompose(self, x: Term) -> Term:
        run = run_length(self.bits)
        runs = x.split_axis(-1, (x.shape[-1] // self._run_bytes, self._run_bytes))
        low = Unpack(4, run)(runs.slice(-1, 0, run // 2))
        high = Unpack(self.bits - 4, run)(runs.slice(-1, run // 2, WORD))
        high = high.split_axis(-1, (WORD, run // 8, 2)).moveaxis(-3, -2).reshape(low.shape)
        codes = low | ShiftLeft()(high, 4)
        return codes.merge_axes(x.rank - 1, x.rank + 1).slice(-1, 0, self.count)


def unpacker(bits: int, count: Size, codebook: tuple[float, ...] = ()) -> Unpack:
    return (UnpackSplit if 8 % bits else Unpack)(bits, count, codebook)


def run_length(bits: int) -> int:
    """The fewest codes that fill whole words."""
    return 8 * WORD // (bits - 4 if 8 % bits else bits)


def packed(codes: Array, bits: int) -> Array:
    """The inverse of the `unpacker`, for unsigned codes whose rows fill whole bytes, or runs."""
    codes = np.ascontiguousarray(codes, np.uint8)
    if 8 % bits:
        return _packed_split(codes, bits)
    return codes if bits == 8 else packed(_paired(codes, bits), 2 * bits)


def _packed_split(codes: Array, bits: int) -> Array:
    words, high_bits = run_length(bits) // 8, bits - 4
    low = packed(codes & 15, 4).view("<u4").reshape(-1, words)
    pairs = _paired(codes >> 4, high_bits).view("<u4").reshape(-1, words)
    high = sum(pairs[:, word] << 2 * high_bits * word for word in range(words))
    return np.column_stack([low, high]).view(np.uint8).reshape(*codes.shape[:-1], -1)


def _paired(codes: Array, bits: int) -> Array:
    """Each two neighbours as one code of twice the bits."""
    both = np.ascontiguousarray(codes).view("<u2")
    return np.asarray(both | both >> 8 - bits).astype(np.uint8)
