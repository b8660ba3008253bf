"""Scaled dot-product attention, over a range of keys for each query."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorkiln.graph import Shape, Size, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators.base import Op, Sample, operator, require_dtype
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.elementwise import Exp, Max, Sqrt, Tanh
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import FLOATS, Array, DType

_HEADS = ((2, 4, 3, 5), (2, 2, 7, 5), (2, 2, 7, 3))
_RANGES = (np.array([[-1, 2, 5], [0, 4, 6]]), np.array([1, 4, 9]))


@operator
class Attention(Op):
    """Queries `[B, H, T, D]`, keys `[B, Hkv, L, D]` and values `[B, Hkv, L, Dv]`.

    Adjacent heads of the query share a head of the keys and values, which may be of any float
    type. The result `[B, H, T, Dv]` has the query's.

    Each query sees those keys that are in `range(first, end)`; both broadcast to `[B, T]`. Keys and
    values that no query sees may hold anything. A query that sees no key gives 0, and so does one
    whose scores are all -inf.

    A score is a dot product times `scale`, which defaults to `D ** -0.5`. A positive `softcap`
    squeezes it into that bound by tanh. Then `bias` is added, which broadcasts to `[B, H, T, L]`.
    `sinks` broadcast to `[H]`: each is one more score, whose value is 0. For sinks alone, give a
    constant 0 as the bias, which costs nothing.
    """

    scale: float | None = None
    softcap: float = 0.0
    accepts = FLOATS
    is_arithmetic = False  # a half-precision cache is widened only as it is read
    samples = (
        Sample(*_HEADS, np.array(0), np.array([5, 6, 7])),
        Sample(*_HEADS, *_RANGES, (4, 1, 7), (4,), scale=0.7, softcap=2.0),
    )

    def infer(
        self,
        query: TensorType,
        keys: TensorType,
        values: TensorType,
        first: TensorType,
        end: TensorType,
        bias: TensorType | None = None,
        sinks: TensorType | None = None,
    ) -> TensorType:
        for role, x in {"the query": query, "the keys": keys, "the values": values}.items():
            x.require_rank(4, role)
            require_dtype(x, FLOATS, role)
        for bound in (first, end):
            require_dtype(bound, frozenset({DType.int64}), "a bound of the keys")
        for term in filter(None, (bias, sinks)):
            require_dtype(term, FLOATS, "a bias or a sink")
        return query.with_size(3, values.shape[3])

    def guards(
        self, query: TensorType, keys: TensorType, values: TensorType, *others: TensorType
    ) -> Iterator[Guard]:
        (batch, heads, queries, size), (_, shared, length, _) = query.shape, keys.shape
        yield guards.equal(batch, keys.shape[0], "the query has a batch of {}, the keys of {}")
        yield guards.equal(size, keys.shape[3], "the query has a head size of {}, the keys of {}")
        for axis, what in enumerate(("a batch of {}", "{} heads", "a length of {}")):
            message = f"the keys have {what}, but the values {what}"
            yield guards.equal(keys.shape[axis], values.shape[axis], message)
        yield _divides_into_groups(heads, shared)
        targets = [(batch, queries), (batch, queries), (batch, heads, queries, length), (heads,)]
        for x, target in zip(others, targets, strict=False):
            yield from broadcast_guards([x.shape], target)

    def reference(
        self,
        query: Array,
        keys: Array,
        values: Array,
        first: Array,
        end: Array,
        bias: Array | float = 0,
        sinks: Array | float = -math.inf,
    ) -> Array:
        (batch, heads, queries, size), (_, shared, length, _) = query.shape, keys.shape
        places = np.arange(length)
        seen = (first[..., None] <= places) & (places < end[..., None])
        seen = np.broadcast_to(seen, (batch, queries, length))[:, None]
        keys, values = (
            np.where(np.any(seen.mT, 3, keepdims=True), x, 0).repeat(heads // max(shared, 1), 1)
            for x in (keys, values)
        )
        scale = max(size, 1) ** -0.5 if self.scale is None else self.scale
        scores = query.astype(np.float64) @ keys.mT * scale
        scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap > 0 else scores
        scores, sinks = np.where(seen, scores + bias, -np.inf), np.reshape(sinks, (-1, 1, 1))
        peak = np.maximum(scores.max(3, keepdims=True, initial=-np.inf), sinks)
        peak = np.where(peak == -np.inf, 0, peak)
        weights = np.exp(scores - peak)
        total = weights.sum(3, keepdims=True) + np.exp(sinks - peak)
        return np.asarray(weights / np.where(total == 0, 1, total) @ values)

    def decompose(
        self,
        query: Term,
        keys: Term,
        values: Term,
        first: Term,
        end: Term,
        bias: Term | None = None,
        sinks: Term | None = None,
    ) -> Term:
        (batch, heads, queries, size), (_, shared, length, _) = query.shape, keys.shape
        keys = keys.reshape((batch, shared, length, size)).widened()
        values = values.reshape((batch, shared, length, values.shape[3])).widened()
        seen = seen_keys(first, end, (batch, heads, queries, length))
        if seen:  # a weight of 0 would not hide a NaN
            keys, values = (seen.max([2]).unsqueeze(3).where(x, 0) for x in (keys, values))
        scores = soft_capped(query_key_products(query, keys, self.scale), self.softcap)
        scores = scores + bias.astype(scores.dtype).expand(scores.shape) if bias else scores
        sinks = sinks and sinks.astype(scores.dtype).expand((heads,)).along(1, 4)
        weights = attention_weights(seen.where(scores, -math.inf) if seen else scores, sinks)
        return grouped_product(weights, values).astype(query.dtype)


def query_key_products(query: Term, keys: Term, scale: float | None) -> Term:
    """The default scale is one over the root of the head size."""
    query = query.widened()
    factor = 1 / Sqrt()(query.coerce(sizes.maximum(query.shape[3], 1))) if scale is None else scale
    return grouped_product(query, keys.transposed()) * factor


def grouped_product(a: Term, b: Term) -> Term:
    """`a @ b`, where adjacent heads of `a` may share a head of `b`.

    The heads of a group become rows of one product, which then reads the keys or values once.
    """
    batch, heads, length, depth = a.shape
    a.writer.require(_divides_into_groups(heads, b.shape[1]))
    rows = a.reshape((batch, b.shape[1], _group_size(heads, b.shape[1]) * length, depth))
    product = rows @ b.expand((batch, *b.shape[1:])).astype(a.dtype)
    return product.reshape((batch, heads, length, b.shape[3]))


def soft_capped(scores: Term, cap: float) -> Term:
    return Tanh()(scores / cap) * cap if cap > 0 else scores


def _group_size(heads: Size, shared: Size) -> Size:
    return 1 if heads == shared else 0 if shared == 0 else sizes.floordiv(heads, shared)


def _divides_into_groups(heads: Size, shared: Size) -> Guard:
    margin = _group_size(heads, shared) * shared - heads
    return Guard(margin, "{} heads do not divide into {} groups", (heads, shared))


def seen_keys(first: Term, end: Term, shape: Shape) -> Term | None:
    """A mask for scores of this shape, or None if each query is known to see every key."""
    firsts, ends, length = first.value.known, end.value.known, shape[3]
    starts_at_0 = firsts is not None and all(sizes.at_most(it, 0) for it in firsts.ravel().tolist())
    if starts_at_0 and ends is not None and set(ends.ravel().tolist()) == {length}:
        return None
    first, end = (x.expand((shape[0], shape[2])).unsqueeze(1, 3) for x in (first, end))
    places = first.writer.iota(length)
    return (first <= places) & (places < end)


def attention_weights(scores: Term, sinks: Term | None = None) -> Term:
    """The softmax along the keys. A row of -inf gives zeros."""
    peak = scores.max([3], keepdims=True)
    peak = StopGradient()(Max()(peak, sinks) if sinks else peak)
    peak = peak.equals(-math.inf).where(0, peak)
    weights = Exp()(scores - peak)
    total = weights.sum([3], keepdims=True)
    total = total + Exp()(sinks - peak) if sinks else total
    return weights * (1 / total.equals(0).where(1, total))
