"""KV caches whose sequences differ in length: appending, sliding windows, and quantised entries."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import choice
from tensorkiln.graph import Size, guards
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Max, ShiftLeft
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import Dequantize, Quantize
from tensorkiln.tensor.dtypes import DType

_NIBBLE_ZERO = 8


def appended(past: Term, kept: Term, new: Term, added: Term, capacity: Size) -> Term:
    """For each sequence, its first `kept` past rows, its first `added` new ones, and zeros.

    A buffer's other rows may hold anything, and a weight of 0 would not cancel a NaN.
    """
    is_past = past.writer.iota(capacity).along(2, 4) < kept.along(0, 4)
    old = past.pad_axis(2, 0, capacity - past.shape[2])
    return is_past.where(old, shifted(new, -kept, added, capacity))


def shifted(cache: Term, first: Term, end: Term, capacity: Size) -> Term:
    """For each sequence, `capacity` rows from `first` on. Those outside `range(end)` are zeros."""
    iota, (batch, heads, length, _) = cache.writer.iota, cache.shape
    rows = iota(capacity) + first.along(0, 3)
    rows = ((rows >= 0) & (rows < end.along(0, 3))).where(rows, length)
    return Take()(cache.pad_axis(2, 0, 1), iota(batch).along(0, 3), iota(heads).along(1, 3), rows)


def evicted(tokens: Term, capacity: Size, window: int) -> Term:
    """How many of so many tokens a sliding cache has dropped.

    When it overflows, it drops all that the window of the next token does not reach.
    """
    message = "a window of {} does not fit a cache for {}"
    tokens.writer.require(guards.at_most(window, capacity, message))
    step = Max()(tokens.coerce(capacity - window + 1), 1)
    return Max()(tokens - window, 0) / step * step


class CacheCodec(NamedTuple):
    """How entries are stored: as they are, as int8, or as two codes of 4 bits to a byte."""

    scale: Term | None = None
    bits: int = 0

    @staticmethod
    def parse(kind: str, bits: int, scale: Term | None, heads: Term) -> CacheCodec:
        _, count, _, size = heads.shape
        shapes = {"NONE": None, "PER_TENSOR": (), "PER_CHANNEL": (count, 1, size)}
        shape = choice(shapes, kind, "the cache's quantisation")
        if bits not in ((0,) if shape is None else (4, 8)):
            raise UnsupportedError(f"kv_cache_bit_width cannot be {bits} with quantisation {kind}")
        if shape is None:
            return CacheCodec()
        if scale is None:
            raise ShapeError("a quantised cache needs its scales")
        return CacheCodec(scale.reshape(shape), bits)

    def encode(self, entries: Term) -> Term:
        if self.scale is None:
            return entries
        if self.bits == 8:
            return Quantize()(entries.widened(), self.scale, self._zero)
        codes = Quantize(4)(entries.widened(), self.scale, self._zero)
        pairs = codes.split_axis(3, (codes.shape[3] // 2, 2))
        return pairs.at(4, 0) | ShiftLeft()(pairs.at(4, 1), 4)

    def decode(self, stored: Term) -> Term:
        if self.scale is None:
            return stored
        codes = stored if self.bits == 8 else Unpack(4, 2 * stored.shape[3])(stored)
        return Dequantize()(codes, self.scale, self._zero)

    @property
    def _zero(self) -> Term:
        assert self.scale is not None
        zero, dtype = (0, DType.int8) if self.bits == 8 else (_NIBBLE_ZERO, DType.uint8)
        return self.scale.writer.constant(zero, dtype)
