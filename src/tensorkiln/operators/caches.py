"""KV caches, `[batch, heads, rows, size]`, whose sequences each fill their own number of rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkiln.graph import Size, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator, require_dtype
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import Array, DType


@operator
class ReserveRows(Op):
    """A cache with room for at least `rows`, in which each sequence keeps its first `filled`.

    The other rows become zeros, unless the cache is updated in place. It must then have the room
    already, and they are left as they are. So nothing may read them.
    """

    rows: Size
    computes = False
    samples = (
        Sample((2, 3, 4, 5), np.array([4, 1], np.int64), rows=7),
        Sample((2, 1, 4, 19), np.array([0, 3], np.int64), rows=2),
    )

    def infer(self, cache: TensorType, filled: TensorType) -> TensorType:
        cache.require_rank(4, "the cache")
        filled.require_rank(1, "the numbers of rows")
        require_dtype(filled, frozenset({DType.int64}), "the numbers of rows")
        return cache.with_size(2, sizes.maximum(cache.shape[2], self.rows))

    def guards(self, cache: TensorType, filled: TensorType) -> Iterator[Guard]:
        yield guards.equal(cache.shape[0], filled.shape[0], "{} sequences cannot have {} lengths")

    def fits(self, cache: TensorType) -> Guard:
        """That the cache need not grow."""
        return guards.at_most(self.rows, cache.shape[2], "{} tokens do not fit a cache for {}")

    def reference(self, cache: Array, filled: Array) -> Array:
        (batch, heads, held, size), (rows,) = cache.shape, sizes.fixed([self.rows])
        result = np.zeros((batch, heads, max(held, rows), size), cache.dtype)
        for sequence, count in enumerate(filled.clip(0, held)):
            result[sequence, :, :count] = cache[sequence, :, :count]
        return result

    def decompose(self, cache: Term, filled: Term) -> Term:
        padded = cache.pad_axis(2, 0, sizes.maximum(cache.shape[2], self.rows) - cache.shape[2])
        return (padded.positions(2) < filled.reshape(cache.shape[:1]).along(0, 4)).where(padded, 0)


def with_rows(cache: Term, new: Term, start: Term | Size) -> Term:
    """The cache with `new` rows from `start` on, which may be a vector over the sequences."""
    first = start.along(0, 3) if isinstance(start, Term) else start
    rows = cache.writer.iota(new.shape[2]) + first
    return Put(distinct=True)(cache, new, *sequences_and_heads(cache), rows)


def sequences_and_heads(cache: Term) -> list[Term]:
    """The first two indices of its rows, which broadcast to `[batch, heads, rows]`."""
    return [cache.writer.iota(cache.shape[axis]).along(axis, 3) for axis in (0, 1)]
