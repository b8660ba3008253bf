"""Attention and rotary position embeddings."""

from __future__ import annotations

import math
from functools import reduce

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import guards, sizes
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import And, Sqrt, Tanh
from tensorkiln.operators.terms import Operand, concatenate, stack
from tensorkiln.tensor.dtypes import DType


def _split_heads(x: Term, heads: int) -> Term:
    """Reshape to `[batch, heads, length, size]`. At rank 3 the last axis holds all the heads."""
    if x.rank != 3:
        x.type.require_rank(4)
        return x
    if heads < 1:
        raise ShapeError("an input with three axes needs the number of its heads")
    return x.split_axis(2, (heads, x.shape[2] // heads)).transpose(0, 2, 1, 3)


def _join_heads(x: Term, rank: int) -> Term:
    return x.transpose(0, 2, 1, 3).merge_axes(2, 4) if rank == 3 else x


def _repeat_kv_heads(x: Term, query: Term) -> Term:
    """Grouped-query attention: repeat each key or value head for the query heads of its group."""
    group = sizes.floordiv(query.shape[1], x.shape[1])
    x = x.expand((query.shape[0], *x.shape[1:]))
    x = x if group == 1 else x.repeated(1, group, whole=False)
    return x.ensure_shape((*query.shape[:2], *x.shape[2:])).astype(query.dtype)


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
    if (past_k is None) != (past_v is None):
        raise ShapeError("past keys and past values must be given together")
    query = _split_heads(q, q_num_heads).widened()
    k, v = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    if past_k and past_v:
        k, v = concatenate([past_k, k], 2), concatenate([past_v, v], 2)
    factor = 1 / Sqrt()(query.coerce(query.shape[3])) if scale is None else scale
    products = (query * factor) @ _repeat_kv_heads(k, query).transposed()
    capped = Tanh()(products / softcap) * softcap if softcap > 0 else products

    ends = lengths.along(0, 4) if lengths else None
    offset = past_k.shape[2] if past_k else ends - query.shape[2] if ends else 0
    window = (left_window_size, 0 if is_causal else right_window_size)
    bias = _bias(ctx, capped, mask, _visible(capped, offset, window, ends))
    scores = capped + bias if bias else capped

    is_double = softmax_precision and element_type(softmax_precision) is DType.float64
    weights = Softmax(3)(scores.astype(DType.float64) if is_double else scores).astype(query.dtype)
    if bias and (mask or ends or left_window_size >= 0):  # a query may then see no key at all
        weights = bias.max([-1], keepdims=True).equals(-math.inf).where(0, weights)
    y = _join_heads(weights @ _repeat_kv_heads(v, query), q.rank)
    qk_output = (products, capped, scores, weights)[qk_matmul_output_mode]
    return y.astype(q.dtype), k, v, qk_output.astype(q.dtype)


def _visible(
    scores: Term, offset: Operand, window: tuple[int, int], ends: Term | None
) -> Term | None:
    """The keys that each query may attend to. A negative side of the window is unbounded."""
    keys, (left, right) = scores.positions(3), window
    ahead = keys - (scores.positions(2) + offset)
    conditions = [keys < ends] if ends else []
    conditions += [ahead >= -left] if left >= 0 else []
    conditions += [ahead <= right] if right >= 0 else []
    return reduce(And(), conditions) if conditions else None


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


@converts("RotaryEmbedding")
def rotary_embedding(
    ctx: NodeContext,
    x: Term,
    cosines: Term,
    sines: Term,
    positions: Term | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Term:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    half = width // 2
    ctx.writer.require(guards.equal(width, 2 * half, "{} elements do not make pairs"))
    cos, sin = (it.gather(positions) if positions else it for it in (cosines, sines))
    cos, sin = (it.slice(2, 0, half).unsqueeze(1) for it in (cos, sin))
    if interleaved:
        real, imaginary = heads.slice(3, 0, half, 2), heads.slice(3, 1, half, 2)
    else:
        real, imaginary = heads.slice(3, 0, half), heads.slice(3, half, half)
    pair = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    rotated = stack(pair, 4).merge_axes(3, 5) if interleaved else concatenate(pair, 3)
    rest = heads.slice(3, 2 * half, heads.shape[3] - 2 * half)
    return _join_heads(concatenate([rotated, rest], 3), x.rank).ensure_shape(x.shape)
