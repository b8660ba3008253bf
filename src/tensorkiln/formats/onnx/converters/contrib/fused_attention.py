"""ONNX Runtime's multi-head attention: with or without the projections, and for one token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.attention import (
    head_size,
    join_heads,
    like_cache,
    split_heads,
    with_past,
)
from tensorkiln.formats.onnx.converters.granularity import biased, per_tensor
from tensorkiln.formats.onnx.converters.integer_products import matmul_integer_to_float
from tensorkiln.formats.onnx.converters.requirements import (
    forbid,
    refuse_gpu_options,
    require_together,
    require_within,
    with_shape,
)
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.graph import Shape, Size, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.attention import Attention, grouped_product, query_key_products
from tensorkiln.operators.caches import with_rows
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.terms import concatenate, stack
from tensorkiln.tensor.dtypes import DType

LOWEST = float(np.finfo(np.float32).min)

_SCORING = "num_heads: int, scale: float = 0, mask_filter_value: float = -10000"
_PROJECTED = f"""{_SCORING}, unidirectional: int = 0, do_rotary: int = 0,
    past_present_share_buffer: int = 0"""


class Heads(NamedTuple):
    query: Term
    keys: Term
    values: Term

    def matched(self) -> Heads:
        """With guards that the three fit together."""
        batch, heads, _, size = self.query.shape
        length = self.keys.shape[2]
        keys = with_shape(self.keys, (batch, heads, length, size), "the keys")
        values = with_shape(self.values, (batch, heads, length, self.values.shape[3]), "the values")
        return Heads(self.query, keys, values)


def split_features(x: Term, widths: Sequence[Size], role: str) -> list[Term]:
    """The parts that lie side by side along the last axis."""
    x = with_shape(x, (*x.shape[:-1], sizes.total(widths)), role)
    return [x.slice(-1, *span) for span in zip(accumulate([0, *widths]), widths, strict=False)]


def score_bias(bias: Term, shape: Shape) -> Term:
    """The input attention_bias, which may be shared by the batch or by the heads."""
    return _checked_bias(bias, shape).expand(shape)


def _checked_bias(bias: Term, shape: Shape) -> Term:
    bias.type.require_rank(4, "the attention bias")
    return with_shape(bias, (*bias.shape[:2], *shape[2:]), "the attention bias").widened()


# Scores and masks


class _Scoring(NamedTuple):
    """How queries and keys become scores. A key that the mask hides gets `penalty` added.

    That is finite, so a query whose keys are all hidden still gets weights.
    """

    scale: float
    mask: Term | None
    penalty: float
    bias: Term | None
    is_causal: bool

    def attend(self, heads: Heads, past_length: Size = 0, with_scores: bool = False) -> list[Term]:
        """The result and, if asked for, the scores before the softmax."""
        scores = query_key_products(heads.query, heads.keys, self.scale or None)
        zero, ends = scores.coerce(0), self._ends(scores, past_length)
        offsets = self.mask and _unmasked(self.mask, scores).where(zero, self.penalty)
        # A later key gets the lowest score. That hides it, unless the others may be as low.
        may_tie = self.bias or (self.mask and self.penalty < LOWEST / 2)
        if self.is_causal and (may_tie or with_scores):
            offsets = (scores.positions(3) < ends.unsqueeze(1)).where(offsets or zero, LOWEST)
            ends = ends.coerce(scores.shape[3])
        bias = self.bias and _checked_bias(self.bias, scores.shape)
        added = bias + offsets if bias and offsets else bias or offsets

        # The sum of a bias and a mask is as large as the scores, and had better not be stored.
        if with_scores or (bias and offsets):
            scores = scores + added.expand(scores.shape) if added else scores
            y = grouped_product(Softmax(3)(scores), heads.values)
        else:
            y = Attention(self.scale or None)(*heads, ends.coerce(0), ends, added or zero)
            if added and (bias or self.penalty == -math.inf):  # a softmax of -inf alone is NaN
                y = added.max([-1], keepdims=True).equals(-math.inf).where(math.nan, y)
        results = [join_heads(y), scores] if with_scores else [join_heads(y)]
        return [it.astype(heads.values.dtype) for it in results]

    def _ends(self, scores: Term, past_length: Size) -> Term:
        """The last query sees every key, even where there are more new keys than queries."""
        queries, length = scores.writer.iota(scores.shape[2]), scores.shape[3]
        if not self.is_causal:
            return queries.coerce(length)
        is_last = queries >= scores.shape[2] - 1
        return is_last.where(queries.coerce(length), queries + (past_length + 1))


def _unmasked(mask: Term, scores: Term) -> Term:
    """A mask is a list of positions, or has a flag for each key, or for each query and key."""
    batch, _, queries, keys = scores.shape
    if mask.rank == 1:
        return _between_listed_positions(mask.astype(DType.int64), scores)
    if mask.rank == 2:  # one flag for all the keys hides none of them
        is_broadcast = mask.writer.sizes([keys], ()) > mask.shape[1]
        return ((mask.expand((batch, keys)) > 0) | is_broadcast).unsqueeze(1, 2)
    if mask.rank != 3:
        raise UnsupportedError(f"the mask cannot have {mask.rank} axes; it may have 1, 2 or 3")
    return (with_shape(mask, (batch, queries, keys), "the mask") > 0).unsqueeze(1)


def _between_listed_positions(mask: Term, scores: Term) -> Term:
    """The list begins with where each sequence's keys end. Where they start may follow.

    In the longest form, what follows is of use only to GPU kernels.
    """
    (count,), batch, keys = mask.shape, scores.shape[0], scores.positions(3)
    margins = (guards.equal(count, it, "").margin for it in (batch, 2 * batch, 3 * batch + 2))
    message = "a mask for {} sequences cannot list {} positions"
    mask.writer.require(Guard(sizes.maximum(*margins), message, (batch, count)))
    forbid(mask < 0, "the mask lists a negative position")
    is_before_end = keys < mask.slice(0, 0, batch).along(0, 4)
    if count == batch:
        return is_before_end
    has_starts = mask.writer.sizes([count], ()).equals(2 * batch)
    starts = has_starts.where(mask.pad_axis(0, 0, batch).slice(0, batch, batch), 0)
    return is_before_end & (keys >= starts.along(0, 4))


# Attention with its projections


@converts(
    "Attention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""input: T, weights: T, bias?: T, mask_index?: int32, past?: T,
            attention_bias?: T, past_sequence_length?: int32""",
        outputs="output, present?",
        attributes=f"{_PROJECTED}, qkv_hidden_sizes?: ints, rotary_embedding_dim?: int",
        types=FLOAT_TYPES,
    ),
    ignoring=["rotary_embedding_dim"],
)
def projected_attention(
    ctx: NodeContext,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    mask: Term | None = None,
    past: Term | None = None,
    attention_bias: Term | None = None,
    past_length: Term | None = None,
    *,
    num_heads: int,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
    do_rotary: int,
    past_present_share_buffer: int,
    qkv_hidden_sizes: Sequence[int] = (),
) -> tuple[Term, ...]:
    _check_projection(x, weights, do_rotary, past_present_share_buffer)
    qkv = biased(x.widened() @ weights.widened(), bias).astype(x.dtype)
    scoring = _Scoring(scale, mask, mask_filter_value, attention_bias, bool(unidirectional))
    return _self_attention(ctx, _unpacked(qkv, num_heads, qkv_hidden_sizes), past, scoring)


@converts(
    "QAttention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""input: TA, weight: TB, bias: T, input_scale: T, weight_scale: T,
            mask_index?: int32, input_zero_point?: TA, weight_zero_point?: TB, past?: T""",
        outputs="output, present?",
        attributes=_PROJECTED,
        types="TA: uint8 | int8, TB: uint8 | int8, T: float | float16",
    ),
)
def quantized_attention(
    ctx: NodeContext,
    x: Term,
    weights: Term,
    bias: Term,
    x_scale: Term,
    w_scale: Term,
    mask: Term | None = None,
    x_zero: Term | None = None,
    w_zero: Term | None = None,
    past: Term | None = None,
    *,
    num_heads: int,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
    do_rotary: int,
    past_present_share_buffer: int,
) -> tuple[Term, ...]:
    _check_projection(x, weights, do_rotary, past_present_share_buffer)
    x_scale = per_tensor(x_scale, "the input's scale")
    qkv = matmul_integer_to_float(ctx, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    scoring = _Scoring(scale, mask, mask_filter_value, None, bool(unidirectional))
    return _self_attention(ctx, _unpacked(qkv, num_heads), past, scoring)


def _check_projection(x: Term, weights: Term, rotates: int, shares_buffer: int) -> None:
    refuse_gpu_options(do_rotary=rotates, past_present_share_buffer=shares_buffer)
    x.type.require_rank(3, "the input")
    weights.type.require_rank(2, "the weights")


def _unpacked(qkv: Term, heads: int, widths: Sequence[Size] = ()) -> Heads:
    qkv.type.require_rank(3, "the packed queries, keys and values")
    if widths and (len(widths) != 3 or min(sizes.fixed(widths)) < 1):
        raise ShapeError(f"qkv_hidden_sizes must be three positive sizes, not {widths}")
    widths = widths or [head_size(qkv, 3 * heads) * heads] * 3
    parts = split_features(qkv, widths, "the packed queries, keys and values")
    return Heads(*(split_heads(it, heads) for it in parts)).matched()


def _self_attention(
    ctx: NodeContext, heads: Heads, past: Term | None, scoring: _Scoring
) -> tuple[Term, ...]:
    """One tensor holds the past keys and values, and another the present ones."""
    if not past and not ctx.has_output(1):
        return (scoring.attend(heads)[0],)
    values = with_shape(heads.values, heads.keys.shape, "values that are cached with the keys")
    present = stack([heads.keys, values], 0)
    if past:
        past.type.require_rank(5, "the past")
        past = with_shape(past, present.type.with_size(3, past.shape[3]).shape, "the past")
        present = concatenate([past, present], 3)
    cached = Heads(heads.query, present.at(0, 0), present.at(0, 1))
    return scoring.attend(cached, past.shape[3] if past else 0)[0], present


# Attention on inputs that are projected already


@converts(
    "MultiHeadAttention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""query: T, key?: T, value?: T, bias?: T, key_padding_mask?: int32,
            attention_bias?: T, past_key?: T, past_value?: T, past_sequence_length?: int32,
            cache_indirection?: int32""",
        outputs="output, present_key?, present_value?, qk?",
        attributes=f"{_SCORING}, unidirectional: int = 0",
        types=FLOAT_TYPES,
    ),
)
def multi_head_attention(
    ctx: NodeContext,
    q: Term,
    k: Term | None = None,
    v: Term | None = None,
    bias: Term | None = None,
    mask: Term | None = None,
    attention_bias: Term | None = None,
    past_k: Term | None = None,
    past_v: Term | None = None,
    past_length: Term | None = None,
    beams: Term | None = None,
    *,
    num_heads: int,
    scale: float,
    mask_filter_value: float,
    unidirectional: int = 0,
) -> tuple[Term, ...]:
    """With a `past_length`, the past is a buffer of which only so much is filled."""
    require_together(past_k, past_v, "past keys and past values")
    query, *new = _given_heads(q, k, v, bias, num_heads)
    cached: Size = 0
    present = seen = new
    if past_k and past_v:
        pasts = list(map(like_cache, (past_k, past_v), new, ("the past keys", "the past values")))
        if past_length:
            cached = ctx.dimension(ctx.size(past_length))
            present = [_overwritten(*it, cached) for it in zip(pasts, new, strict=True)]
            seen = [it.slice(2, 0, cached + new[0].shape[2]) for it in present]
            seen = _along_beams(ctx, seen, beams, cached) if beams else seen
        else:
            cached = past_k.shape[2]
            present = seen = list(map(with_past, pasts, new))
    scoring = _Scoring(scale, mask, mask_filter_value, attention_bias, bool(unidirectional))
    y, *scores = scoring.attend(Heads(query, *seen).matched(), cached, ctx.has_output(3))
    return y, *present, *scores


@converts(
    "DecoderMaskedMultiHeadAttention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""query: T, key?: T, value?: T, mask_index?: int32, attention_bias?: T,
            past_key?: T, past_value?: T, past_sequence_length?: int32, beam_width?: int32,
            cache_indirection?: int32, bias?: T""",
        outputs="output, present_key?, present_value?, qk?",
        attributes=f"{_SCORING}, past_present_share_buffer: int = 0, output_qk: int = 0",
        types=FLOAT_TYPES,
    ),
    ignoring=["output_qk"],
)
def single_token_attention(
    ctx: NodeContext,
    q: Term,
    k: Term | None = None,
    v: Term | None = None,
    mask: Term | None = None,
    attention_bias: Term | None = None,
    past_k: Term | None = None,
    past_v: Term | None = None,
    past_length: Term | None = None,
    beam_width: Term | None = None,
    beams: Term | None = None,
    bias: Term | None = None,
    *,
    num_heads: int,
    scale: float,
    mask_filter_value: float,
    past_present_share_buffer: int,
) -> tuple[Term, ...]:
    q.type.require_rank(3, "the query")
    q = with_shape(q, q.type.with_size(1, 1).shape, "the query")
    if past_k and not (past_present_share_buffer and past_length):
        raise ShapeError("a past needs past_present_share_buffer and past_sequence_length")
    if past_k and beam_width:
        listed = beams.shape[1] if beams and beams.rank == 3 else 1
        message = "beam_width is {}, but cache_indirection is for {} beams"
        ctx.writer.require(guards.equal(ctx.size(beam_width), listed, message))
    inputs = (q, k, v, bias, mask, attention_bias, past_k, past_v, past_length, beams)
    return multi_head_attention(
        ctx, *inputs, num_heads=num_heads, scale=scale, mask_filter_value=mask_filter_value
    )


def _given_heads(q: Term, k: Term | None, v: Term | None, bias: Term | None, count: int) -> Heads:
    """Keys and values that come split into heads are from a cache, and have their bias already."""
    if 5 in (q.rank, k and k.rank):
        if bias or v or (k and q.rank == 5):
            raise UnsupportedError("inputs that are packed by head take no bias and no others")
        packed = k or q
        shape = (*packed.shape[:2], count, 2 if k else 3, packed.shape[4])
        packed = with_shape(packed, shape, "the packed input").transpose(3, 0, 2, 1, 4)
        query = split_heads(q, count) if k else packed.at(0, 0)
        return Heads(query, packed.at(0, shape[3] - 2), packed.at(0, shape[3] - 1)).matched()
    require_together(k, v, "keys and values")
    if not k or not v:
        return _unpacked(biased(q.widened(), bias).astype(q.dtype), count)
    q.type.require_rank(3, "the query")
    v.type.require_rank(k.rank, "the values")
    heads = Heads(*(split_heads(it, count) for it in (q, k, v))).matched()
    if not bias:
        return heads
    bias.type.require_rank(1, "the bias")
    biases = split_features(bias, [count * it.shape[3] for it in heads], "the bias")
    shifted = [x + b.reshape((count, 1, x.shape[3])) for x, b in zip(heads, biases, strict=True)]
    return Heads(*shifted) if k.rank == 3 else heads._replace(query=shifted[0])


def _overwritten(buffer: Term, new: Term, start: Size) -> Term:
    end, capacity = start + new.shape[2], buffer.shape[2]
    buffer.writer.require(guards.at_most(end, capacity, "{} tokens do not fit a cache for {}"))
    return with_rows(buffer, new, start)


def _along_beams(ctx: NodeContext, caches: list[Term], beams: Term, cached: Size) -> list[Term]:
    """Beam search does not reorder its caches. `beams` says which beam holds each past token."""
    beams.type.require_rank(3, "cache_indirection")
    (batch, heads, length, _), width = caches[0].shape, beams.shape[1]
    message = "cache_indirection is for {} sequences, not {}"
    ctx.writer.require(guards.equal(beams.shape[0] * width, batch, message))
    owners = beams.slice(2, 0, cached).astype(DType.int64)
    require_within(ctx, owners, "a beam's number", 0, width - 1)
    own = owners.positions(1).expand(owners.type.with_size(2, length - cached).shape)
    rows = concatenate([owners, own], 2) + owners.positions(0) * width
    rows = rows.reshape((batch, 1, length))
    return [
        Take()(it, rows, ctx.writer.iota(heads).unsqueeze(1), rows.positions(2)) for it in caches
    ]
