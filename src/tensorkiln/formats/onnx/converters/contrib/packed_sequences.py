"""Batches of sequences that lie end to end, without padding."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.requirements import require_within, with_shape
from tensorkiln.graph import Size, guards
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.indexing import Take
from tensorkiln.tensor.dtypes import DType

_MAX_CAPTURED = 8


class PackedSequences(NamedTuple):
    """Converts between tokens that lie end to end and a batch that is padded with zeros."""

    offsets: Term
    lengths: Term
    longest: Size
    total: Size

    @staticmethod
    def of(ctx: NodeContext, offsets: Term, total: Size) -> PackedSequences:
        offsets.type.require_rank(1, "the sequences' offsets")
        offsets, batch = offsets.astype(DType.int64), offsets.shape[0] - 1
        ctx.writer.require(guards.at_most(1, batch, "the offsets must be of one sequence or more"))
        lengths = offsets.slice(0, 1, batch) - offsets.slice(0, 0, batch)
        require_within(ctx, offsets.at(0, 0), "the first offset", 0, 0)
        require_within(ctx, offsets.at(0, batch), "the last offset", total, total)
        require_within(ctx, lengths, "a sequence's length")
        longest = ctx.dimension(ctx.size(lengths.max([0])))
        return PackedSequences(offsets.slice(0, 0, batch), lengths, longest, total)

    def padded(self, x: Term) -> Term:
        times = x.writer.iota(self.longest)
        is_token = times < self.lengths.unsqueeze(1)
        rows = is_token.where(self.offsets.unsqueeze(1) + times, self.total)
        return x.pad_axis(0, 0, 1).gather(rows)

    def packed(self, x: Term) -> Term:
        tokens = x.writer.iota(self.total)
        owners = (self.offsets <= tokens.unsqueeze(1)).astype(DType.int64).sum([1]) - 1
        return Take()(x, owners, tokens - self.offsets.gather(owners))


def first_tokens(x: Term, counts: Term | None, lengths: Term, capacity: int) -> Term:
    """The first `counts` tokens of each sequence, then zeros, for speculative decoding."""
    if not 0 <= capacity <= _MAX_CAPTURED or (capacity > 0) != (counts is not None):
        raise ShapeError(
            f"state_update_capacity is {capacity}; it must be from 1 to {_MAX_CAPTURED} with "
            "capture_count, and 0 without"
        )
    first = x.pad_axis(1, 0, capacity).slice(1, 0, capacity)
    if counts is None:
        return first
    counts = Min()(with_shape(counts, x.shape[:1], "capture_count").astype(DType.int64), lengths)
    return (first.positions(1) < counts.along(0, x.rank)).where(first, 0)
