"""ONNX Runtime's attention for decoders, with a KV cache and a length for each sequence.

One graph serves prompts and single tokens. The cache may grow with each step, or be a buffer that
is longer than the sequences.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.attention import (
    head_size,
    join_heads,
    like_cache,
    split_heads,
)
from tensorkiln.formats.onnx.converters.contrib.fused_attention import (
    Heads,
    score_bias,
    split_features,
)
from tensorkiln.formats.onnx.converters.contrib.kv_cache import (
    CacheCodec,
    appended,
    evicted,
    shifted,
)
from tensorkiln.formats.onnx.converters.requirements import (
    refuse_gpu_options,
    require_together,
    require_within,
    with_shape,
    with_size,
)
from tensorkiln.formats.onnx.converters.rotary import Rotation
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import Term
from tensorkiln.operators.attention import (
    Attention,
    attention_weights,
    grouped_product,
    query_key_products,
    seen_keys,
    soft_capped,
)
from tensorkiln.operators.elementwise import Max, Min
from tensorkiln.operators.indexing import Put, Take
from tensorkiln.operators.reductions import CumSum
from tensorkiln.tensor.dtypes import DType

_ATTRIBUTES = """num_heads: int, kv_num_heads: int, scale: float = 0, do_rotary: int = 0,
    rotary_interleaved: int = 0"""
_WEIGHTS_AFTER_SOFTMAX = 2  # a value of `qk_output`


class _Step(NamedTuple):
    """Where a call's tokens lie in their sequences. Each term has a number for each sequence."""

    starts: Term  # the position of the first query
    cached: Term  # tokens in the past
    added: Term | None  # new rows of the cache, unless they all are
    ends: Term  # tokens after the call, without padding
    longest: Size  # a bound on `ends`
    queries: Size

    @staticmethod
    def of(ctx: NodeContext, heads: Heads, ends: Term, total: Term, counts: Term | None) -> _Step:
        """`counts` are the queries that are not padding. A first prompt may be padded without."""
        (batch, _, queries, _), keys = heads.query.shape, heads.keys.shape[2]
        longest = ctx.dimension(ctx.size(total))
        ends = _per_sequence(ends, batch, "the sequences' lengths")
        require_within(ctx, ends, "a sequence's length", 1, longest)
        if counts is None:
            ctx.writer.require(guards.at_most(queries, longest, "{} tokens exceed the total, {}"))
            starts, added = Max()(ends - queries, 0), None
        else:
            counts = _per_sequence(counts, batch, "query_seqlens")
            require_within(ctx, counts, "a count of queries", 0, queries)
            starts, added = ends - counts, Min()(counts, keys)
            require_within(ctx, starts, "a sequence's length before its queries")
        # With no new keys, the layer reads the cache of another, which has this call's tokens.
        cached = starts if keys == queries else Min()(starts + (queries - keys), ends)
        return _Step(starts, cached, added, ends, longest, queries)

    @property
    def positions(self) -> Term:
        """Of the queries, `[batch, queries]`."""
        return self.starts.unsqueeze(1) + self.starts.writer.iota(self.queries)

    def visible(self, causal: int, window: int) -> tuple[Term, Term]:
        """The range of positions that each query sees. A window counts the query's own token."""
        positions, ends = self.positions, self.ends.unsqueeze(1)
        first = positions + (1 - window) if window > 0 else positions.coerce(0)
        return first, Min()(positions + 1, ends) if causal else ends


class _Cache(NamedTuple):
    """The keys or the values."""

    present: Term
    entries: Term  # what the queries may read, decoded
    dropped: Term  # for each sequence, the tokens that came before the entries

    @staticmethod
    def extended(
        ctx: NodeContext, step: _Step, past: Term | None, new: Term, codec: CacheCodec, window: int
    ) -> _Cache:
        """With a `window`, the cache slides: it keeps its size, and drops the oldest tokens."""
        new = codec.encode(new)
        past = like_cache(past, new, "the past") if past else new.slice(2, 0, 0)
        capacity = past.shape[2]
        if not window:
            require_within(ctx, step.cached, "the number of past tokens", None, capacity)
            present = appended(past, step.cached, new, step.added, step.longest)
            entries = present.slice(2, 0, step.longest)
            return _Cache(present, codec.decode(entries), step.ends.coerce(0))
        message = "with a sliding cache, {} queries cannot have {} new keys"
        ctx.writer.require(guards.equal(step.queries, new.shape[2], message))
        before, after = (evicted(it, capacity, window) for it in (step.cached, step.ends))
        entries = appended(past, step.cached - before, new, step.added, capacity + new.shape[2])
        present = shifted(entries, after - before, step.ends - before, capacity)
        return _Cache(present, codec.decode(entries), before.unsqueeze(1))


@converts(
    "GroupQueryAttention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""query: T, key?: T, value?: T, past_key?: C, past_value?: C, seqlens_k: int32,
            total_sequence_length: int32, cos_cache?: T, sin_cache?: T, position_ids?: int64,
            attention_bias?: T, head_sink?: T, k_scale?: float, v_scale?: float, q_norm_weight?: T,
            k_norm_weight?: T, query_seqlens?: int32""",
        outputs="output, present_key?, present_value?, output_qk?",
        attributes=f"""{_ATTRIBUTES}, causal: int = 1, local_window_size: int = -1,
            sliding_window_cache: int = 0, softcap: float = 0, smooth_softmax: int = -1,
            qk_output: int = 0, k_quant_type: string = 'NONE', v_quant_type: string = 'NONE',
            kv_cache_bit_width: int = 0, qk_norm_epsilon?: float, q_norm_epsilon?: float,
            k_norm_epsilon?: float""",
        types=f"{FLOAT_TYPES}, C: float | float16 | bfloat16 | int8 | uint8",
    ),
    ignoring=["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"],
)
def group_query_attention(
    ctx: NodeContext,
    q: Term,
    k: Term | None,
    v: Term | None,
    past_k: Term | None,
    past_v: Term | None,
    last_positions: Term,
    total: Term,
    cosines: Term | None = None,
    sines: Term | None = None,
    position_ids: Term | None = None,
    bias: Term | None = None,
    sinks: Term | None = None,
    k_scale: Term | None = None,
    v_scale: Term | None = None,
    q_norm: Term | None = None,
    k_norm: Term | None = None,
    counts: Term | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float,
    do_rotary: int,
    rotary_interleaved: int,
    causal: int,
    local_window_size: int,
    sliding_window_cache: int,
    softcap: float,
    smooth_softmax: int,
    qk_output: int,
    k_quant_type: str,
    v_quant_type: str,
    kv_cache_bit_width: int,
) -> tuple[Term, ...]:
    refuse_gpu_options(q_norm_weight=bool(q_norm), k_norm_weight=bool(k_norm))
    require_together(past_k, past_v, "past keys and past values")
    _check_window(causal, local_window_size, sliding_window_cache)
    _check_qk_output(ctx, qk_output, sliding_window_cache)
    heads = _grouped_heads(q, k, v, num_heads, kv_num_heads)
    step = _Step.of(ctx, heads, last_positions.astype(DType.int64) + 1, total, counts)
    if do_rotary:
        positions = _rotary_positions(ctx, step, position_ids, counts)
        heads = _rotated(heads, positions, cosines, sines, rotary_interleaved)

    def cache(past: Term | None, new: Term, quantisation: str, scales: Term | None) -> _Cache:
        codec = CacheCodec.parse(quantisation, kv_cache_bit_width, scales, new)
        sliding = local_window_size if sliding_window_cache else 0
        return _Cache.extended(ctx, step, past, new, codec, sliding)

    keys = cache(past_k, heads.keys, k_quant_type, k_scale)
    values = cache(past_v, heads.values, v_quant_type, v_scale)
    first, end = (it - keys.dropped for it in step.visible(causal, local_window_size))
    if bias:
        bias = score_bias(bias, (*heads.query.shape[:3], step.longest))
        if sliding_window_cache:
            columns = keys.entries.positions(2).squeeze(1) + keys.dropped.along(0, 4)
            bias = Take()(bias, *map(bias.positions, range(3)), Min()(columns, step.longest - 1))
    if sinks or smooth_softmax == 1:
        zero = ctx.scalar(0, DType.float32)
        sinks = with_shape(sinks, (num_heads,), "head_sink").widened() if sinks else zero
        bias = bias or zero
    attention, query = Attention(scale or None, softcap), heads.query.widened()
    y = attention(query, keys.entries, values.entries, first, end, *filter(None, (bias, sinks)))
    results = join_heads(y).astype(q.dtype), keys.present, values.present
    if not qk_output:
        return results
    scores = soft_capped(query_key_products(query, keys.entries, scale or None), softcap)
    scores = scores + bias if bias else scores
    seen = seen_keys(first, end, scores.shape) or ctx.scalar(True, DType.bool)
    if qk_output == _WEIGHTS_AFTER_SOFTMAX:
        scores = attention_weights(seen.where(scores, -math.inf), sinks and sinks.along(1, 4))
    return *results, seen.where(scores, 0).astype(q.dtype)


def _check_window(causal: int, size: int, slides: int) -> None:
    if causal not in (0, 1):
        raise ShapeError(f"causal must be 0 or 1, not {causal}")
    if size == 0 or (size > 0 and not causal):
        raise ShapeError(f"local_window_size cannot be {size} when causal is {causal}")
    if slides and size < 0:
        raise ShapeError("sliding_window_cache needs a local_window_size")


def _check_qk_output(ctx: NodeContext, mode: int, slides: int) -> None:
    if mode not in ((1, 2) if ctx.has_output(3) else (0,)):
        raise ShapeError(f"qk_output is {mode}; it must be 1 or 2 with output_qk, and 0 without")
    if mode and slides:
        raise UnsupportedError("a sliding cache gives no output_qk")


def _grouped_heads(q: Term, k: Term | None, v: Term | None, count: int, kv_count: int) -> Heads:
    require_together(k, v, "keys and values")
    q.type.require_rank(3, "the query")
    if min(count, kv_count) < 1:
        raise ShapeError(f"there cannot be {count} query heads and {kv_count} key heads")
    counts, size = (count, kv_count, kv_count), head_size(q, count if k else count + 2 * kv_count)
    if k and v:
        k.type.require_rank(3, "the keys")
        (batch, queries, _), keys = q.shape, k.shape[1]
        margin = sizes.maximum(guards.equal(queries, keys, "").margin, -keys)
        q.writer.require(Guard(margin, "{} queries cannot have {} new keys", (queries, keys)))
        shape = (batch, keys, kv_count * size)
        parts = [q, with_shape(k, shape, "the keys"), with_shape(v, shape, "the values")]
    else:
        parts = split_features(q, [it * size for it in counts], "the packed input")
    return Heads(*map(split_heads, parts, counts))


def _per_sequence(numbers: Term, batch: Size, role: str) -> Term:
    """Exporters also write them as a column."""
    return with_size(numbers, batch, role).astype(DType.int64)


def _rotary_positions(
    ctx: NodeContext, step: _Step, given: Term | None, counts: Term | None
) -> Term:
    """A first prompt counts on from the first position that is given."""
    positions = step.positions
    if given:
        given.type.require_rank(2, "position_ids")
        given = with_shape(given.slice(1, 0, step.queries), positions.shape, "position_ids")
        if counts is None:
            is_first = ctx.writer.sizes([step.longest], ()).equals(step.queries)
            given = is_first.where(given.slice(0, 0, 1).slice(1, 0, 1) + positions, given)
        positions = given
    if counts:  # padding may lie beyond the tables
        positions = (step.positions < step.ends.unsqueeze(1)).where(positions, 0)
    if given:
        require_within(ctx, positions, "a position")
    return positions


def _rotated(
    heads: Heads, positions: Term, cosines: Term | None, sines: Term | None, interleaved: int
) -> Heads:
    if not cosines or not sines:
        raise ShapeError("do_rotary needs cos_cache and sin_cache")
    query, keys = (
        Rotation.at(positions.slice(1, 0, it.shape[2]), cosines, sines, interleaved)(it)
        for it in heads[:2]
    )
    return Heads(query, keys, heads.values)


@converts(
    "SparseAttention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""query: T, key?: T, value?: T, past_key: T, past_value: T,
            block_row_indices: int32, block_col_indices: int32, total_sequence_length: int32,
            key_total_sequence_lengths: int32, cos_cache?: T, sin_cache?: T""",
        outputs="output, present_key, present_value",
        attributes=f"{_ATTRIBUTES}, sparse_block_size: int",
        types=FLOAT_TYPES,
    ),
)
def sparse_attention(
    ctx: NodeContext,
    q: Term,
    k: Term | None,
    v: Term | None,
    past_k: Term,
    past_v: Term,
    row_starts: Term,
    columns: Term,
    total: Term,
    lengths: Term,
    cosines: Term | None = None,
    sines: Term | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float,
    do_rotary: int,
    rotary_interleaved: int,
    sparse_block_size: int,
) -> tuple[Term, ...]:
    """Causal attention to some blocks of keys. The heads take the layouts of blocks in turn."""
    if sparse_block_size < 1:
        raise ShapeError(f"the block size cannot be {sparse_block_size}")
    heads = _grouped_heads(q, k, v, num_heads, kv_num_heads)
    step = _Step.of(ctx, heads, lengths, total, None)
    if do_rotary:
        heads = _rotated(heads, step.positions, cosines, sines, rotary_interleaved)
    keys = _Cache.extended(ctx, step, past_k, heads.keys, CacheCodec(), 0)
    values = _Cache.extended(ctx, step, past_v, heads.values, CacheCodec(), 0)
    scores = query_key_products(heads.query, keys.entries, scale or None)
    layouts = _block_layouts(ctx, row_starts, columns)
    blocks = (
        it / sparse_block_size for it in (step.positions.unsqueeze(1, 3), scores.positions(3))
    )
    is_listed = Take()(layouts, scores.positions(1) % layouts.shape[0], *blocks)
    seen = seen_keys(*step.visible(1, -1), scores.shape)
    weights = attention_weights((seen & is_listed if seen else is_listed).where(scores, -math.inf))
    is_filled = values.entries.positions(2) < step.ends.along(0, 4)  # 0 would not cancel a NaN
    y = join_heads(grouped_product(weights, is_filled.where(values.entries, 0)))
    return y.astype(q.dtype), keys.present, values.present


def _block_layouts(ctx: NodeContext, row_starts: Term, columns: Term) -> Term:
    """Square matrices of flags, from compressed sparse rows. The columns end in padding."""
    row_starts.type.require_rank(2, "block_row_indices")
    columns.type.require_rank(2, "block_col_indices")
    count, blocks, entries = row_starts.shape[0], row_starts.shape[1] - 1, columns.shape[1]
    columns = with_shape(columns, (count, entries), "block_col_indices")
    row_ends = row_starts.slice(1, 1, blocks)
    require_within(ctx, row_starts.at(1, 0), "the start of a layout's first row", 0, 0)
    require_within(ctx, row_ends - row_starts.slice(1, 0, blocks), "the length of a layout's row")
    layouts = columns.positions(0)
    zeros = columns.coerce(0).expand((count, entries + 1))
    rows = CumSum(1)(Put("add")(zeros, zeros.coerce(1), layouts, row_ends)).slice(1, 0, entries)
    columns = (rows < blocks).where(columns, 0)
    require_within(ctx, columns, "a block's column")
    flags = ctx.scalar(False, DType.bool).expand((count, blocks + 1, blocks))
    return Put()(flags, flags.coerce(True), layouts, rows, columns).slice(1, 0, blocks)
