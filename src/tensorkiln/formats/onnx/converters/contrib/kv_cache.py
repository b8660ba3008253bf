"""KV caches whose sequences differ in length: appending, sliding windows, and quantised entries."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import choice
from tensorkiln.graph import Size, guards
from tensorkiln.operators import Term
from tensorkiln.operators.caches import ReserveRows, sequences_and_heads, with_rows
from tensorkiln.operators.elementwise import Max, Min, ShiftLeft
from tensorkiln.operators.indexing import Put, Take
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import Dequantize, Quantize
from tensorkiln.tensor.dtypes import DType

_NIBBLE_ZERO = 8


def appended(past: Term, kept: Term, new: Term, added: Term | None, rows: Size) -> Term:
    """For each sequence, its first `kept` past rows, and then its first `added` new ones, or all.

    The result has at least so many `rows`. In place, this costs only the new ones.
    """
    cache = ReserveRows(rows)(past, kept)
    if added is None:
        return with_rows(cache, new, kept)
    # Padding may lie beyond the cache, so it repeats the last new row, or else keeps an old one.
    steps = Max()(Min()(new.writer.iota(new.shape[2]), added.along(0, 3) - 1), 0)
    targets = Min()(kept.along(0, 3) + steps, cache.shape[2] - 1)
    leading = sequences_and_heads(cache)
    new, old = Take()(new, *leading, steps), Take()(cache, *leading, targets)
    return Put()(cache, (added > 0).along(0, 4).where(new, old), *leading, targets)


def shifted(cache: Term, first: Term, end: Term, capacity: Size) -> Term:
    """For each sequence, `capacity` rows from `first` on. Those from `end` on are zeros."""
    rows = cache.writer.iota(capacity) + first.along(0, 3)
    rows = (rows < end.along(0, 3)).where(rows, cache.shape[2])
    return Take()(cache.pad_axis(2, 0, 1), *sequences_and_heads(cache), rows)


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
