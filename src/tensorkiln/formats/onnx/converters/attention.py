"""The standard's Attention, and the parts that every spelling of attention is made of.

Queries, keys and values are `[batch, heads, length, size]`, and scores `[batch, heads, queries,
keys]`.
"""

from __future__ import annotations

import math
from functools import reduce

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.requirements import require_together
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import And, Sqrt, Tanh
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


def query_key_products(query: Term, keys: Term, scale: float | None) -> Term:
    """The default scale is one over the root of the head size."""
    query = query.widened()
    factor = 1 / Sqrt()(query.coerce(query.shape[3])) if scale is None else scale
    return grouped_product(query, keys.transposed()) * factor


def grouped_product(a: Term, b: Term) -> Term:
    """`a @ b`, where adjacent heads of `a` may share a head of `b`.

    The heads of a group become rows of one product, which then reads the keys or values once.
    """
    batch, heads, length, depth = a.shape
    rows = a.reshape((batch, b.shape[1], group_size(a.writer, heads, b.shape[1]) * length, depth))
    product = rows @ b.expand((batch, *b.shape[1:])).astype(a.dtype)
    return product.reshape((batch, heads, length, b.shape[3]))


def soft_capped(scores: Term, cap: float) -> Term:
    return Tanh()(scores / cap) * cap if cap > 0 else scores


def visible_keys(
    keys: Term, queries: Term, window: tuple[int, int], ends: Term | None = None
) -> Term | None:
    """Which keys each query may attend to, given their positions.

    The window reaches so many keys back and ahead. A negative side is unbounded.
    """
    (left, right), ahead = window, keys - queries
    conditions = [keys < ends] if ends else []
    conditions += [ahead >= -left] if left >= 0 else []
    conditions += [ahead <= right] if right >= 0 else []
    return reduce(And(), conditions) if conditions else None


def with_past(past: Term | None, new: Term) -> Term:
    return concatenate([past, new], 2) if past else new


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
    products = query_key_products(query, k, scale)
    capped = soft_capped(products, softcap)

    ends = lengths.along(0, 4) if lengths else None
    offset = past_k.shape[2] if past_k else ends - query.shape[2] if ends else 0
    window = (left_window_size, 0 if is_causal else right_window_size)
    visible = visible_keys(capped.positions(3), capped.positions(2) + offset, window, ends)
    bias = _bias(ctx, capped, mask, visible)
    scores = capped + bias if bias else capped

    is_double = softmax_precision and element_type(softmax_precision) is DType.float64
    weights = Softmax(3)(scores.astype(DType.float64) if is_double else scores).astype(query.dtype)
    if bias and (mask or ends or left_window_size >= 0):  # a query may then see no key at all
        weights = bias.max([-1], keepdims=True).equals(-math.inf).where(0, weights)
    y = join_heads(grouped_product(weights, v), q.rank)
    qk_output = (products, capped, scores, weights)[qk_matmul_output_mode]
    return y.astype(q.dtype), k, v, qk_output.astype(q.dtype)


def _bias(ctx: NodeContext, scores: Term, mask: Term | None, visible: Term | None) -> Term | None:
    """The additive mask. Keys beyond the end of a short mask are masked out."""
    hidden = scores.coerce(-math.inf)
    if mask is None:
        return visible and visible.where(0, hidden)
    bias = mask.where(0, hidden) if mask.dtype is DType.bool else mask.astype(scores.dtype)
    if mask.rank and ctx.opset >= 24:
        bias = bias.pad_axis(-1, 0, scores.shape[3] - mask.shape[-1], hidden)
    for guard in broadcast_guards([bias.shape], scores.shape):
        ctx.writer.require(guard)
    bias = bias if bias.rank else bias.unsqueeze(0)
    return visible.where(bias, hidden) if visible else bias
