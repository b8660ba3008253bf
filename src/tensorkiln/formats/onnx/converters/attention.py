"""The standard's Attention, and the parts that every spelling of attention is made of.

Queries, keys and values are `[batch, heads, length, size]`, and scores `[batch, heads, queries,
keys]`.
"""

from __future__ import annotations

import math

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.requirements import require_together, with_shape
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import Shape, Size, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.attention import (
    Attention,
    attention_weights,
    grouped_product,
    query_key_products,
    seen_keys,
    soft_capped,
)
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import DType


def split_heads(x: Term, heads: Size) -> Term:
    """At rank 3 the last axis holds all the heads. At rank 4 they are split already."""
    if x.rank != 3:
        x.type.require_rank(4)
        return x
    if sizes.at_most(heads, 0):
        raise ShapeError("an input with three axes needs the number of its heads")
    return x.split_axis(2, (heads, head_size(x, heads))).transpose(0, 2, 1, 3)


def head_size(x: Term, heads: Size) -> Size:
    """Of heads that lie side by side along the last axis."""
    if sizes.at_most(heads, 0):
        raise ShapeError(f"there cannot be {heads} heads")
    return _exact_quotient(x.writer, x.shape[-1], heads, "{} features do not divide into {} heads")


def group_size(writer: Writer, heads: Size, shared: Size) -> Size:
    """How many of the heads go to each of the shared ones."""
    return _exact_quotient(writer, heads, shared, "{} heads do not divide into {} groups")


def _exact_quotient(writer: Writer, whole: Size, parts: Size, message: str) -> Size:
    quotient = sizes.floordiv(whole, parts)
    writer.require(Guard(quotient * parts - whole, message, (whole, parts)))
    return quotient


def join_heads(x: Term, rank: int = 3) -> Term:
    return x.transpose(0, 2, 1, 3).merge_axes(2, 4) if rank == 3 else x


def like_cache(past: Term, new: Term, role: str) -> Term:
    """Past keys or values, which must match the new ones in all but their length."""
    past.type.require_rank(4, role)
    return with_shape(past, new.type.with_size(2, past.shape[2]).shape, role)


def with_past(past: Term | None, new: Term) -> Term:
    return concatenate([like_cache(past, new, "the past"), new], 2) if past else new


@converts("Attention")
def attention(
    ctx: NodeContext,
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None = None,
    past_k: Term | None = None,
    past_v: Term | None = None,
    lengths: Term | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Term, ...]:
    require_together(past_k, past_v, "past keys and past values")
    query = split_heads(q, q_num_heads).widened()
    k = with_past(past_k, split_heads(k, kv_num_heads))
    v = with_past(past_v, split_heads(v, kv_num_heads))
    keys, values = (x.expand((query.shape[0], *x.shape[1:])) for x in (k, v))
    shape = (*query.shape[:3], keys.shape[2])
    bias = mask and _bias(ctx, mask, shape, query.dtype)

    ends = lengths.along(0, 2) if lengths else ctx.writer.sizes([keys.shape[2]], ())
    offset = past_k.shape[2] if past_k else ends - query.shape[2] if lengths else 0
    window = (left_window_size, 0 if is_causal else right_window_size)
    first, end = _key_range(ctx.writer.iota(query.shape[2]) + offset, ends, window)

    is_double = softmax_precision and element_type(softmax_precision) is DType.float64
    if not ctx.has_output(3) and not is_double:
        y = Attention(scale, softcap)(query, keys, values, first, end, *([bias] if bias else []))
        return join_heads(y, q.rank).astype(q.dtype), k, v

    products = query_key_products(query, keys, scale)
    capped = soft_capped(products, softcap)
    scores = capped + bias if bias else capped
    if seen := seen_keys(first, end, shape):
        scores = seen.where(scores, -math.inf)
    weights = attention_weights(scores.astype(DType.float64) if is_double else scores)
    weights = weights.astype(query.dtype)
    y = join_heads(grouped_product(weights, values), q.rank)
    qk_output = (products, capped, scores, weights)[qk_matmul_output_mode]
    return y.astype(q.dtype), k, v, qk_output.astype(q.dtype)


def _key_range(places: Term, ends: Term, window: tuple[int, int]) -> tuple[Term, Term]:
    """The window reaches so many keys back and ahead of a query. A negative side is unbounded."""
    left, right = (min(side, sizes.MAX_FREE_SIZE) for side in window)
    first = places - left if left >= 0 else places.coerce(0)
    return first, Min()(ends, places + (right + 1)) if right >= 0 else ends


def _bias(ctx: NodeContext, mask: Term, shape: Shape, dtype: DType) -> Term:
    """The additive mask. Keys beyond the end of a short mask are masked out."""
    hidden = ctx.writer.constant(-math.inf, dtype)
    bias = mask.where(0, hidden) if mask.dtype is DType.bool else mask.astype(dtype)
    if mask.rank and ctx.opset >= 24:
        bias = bias.pad_axis(-1, 0, shape[3] - mask.shape[-1], hidden)
    for guard in broadcast_guards([bias.shape], shape):
        ctx.writer.require(guard)
    return bias
