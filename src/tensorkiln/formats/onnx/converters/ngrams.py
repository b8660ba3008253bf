"""Counting the n-grams in rows of tokens.

The pool of n-grams is a trie. From every position, each level of it is one lookup, so the work
grows with the tokens and the output, and hardly with the pool.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.lookups import look_up
from tensorkiln.formats.onnx.converters.requirements import as_rows
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import Array, DType


class _Grams(NamedTuple):
    """The n-grams of one length: `[count, length]` tokens, and each one's number in the pool."""

    tokens: Array
    numbers: Array


@converts("TfIdfVectorizer")
def count_ngrams(
    ctx: NodeContext,
    x: Term,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Term:
    """Each candidate adds to its n-gram's column. One that the pool lacks adds 0 to the first."""
    is_weighted = choice({"TF": False, "IDF": True, "TFIDF": True}, mode, "the mode")
    if not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
        lengths = f"{min_gram_length} to {max_gram_length} tokens"
        raise FormatError(f"an n-gram cannot have {lengths} and skip {max_skip_count}")
    if min(ngram_indexes, default=-1) < 0:
        raise FormatError("ngram_indexes is empty, or has a negative index")
    if len(weights) not in (0, len(ngram_indexes)):
        raise FormatError(f"it has {len(weights)} weights for {len(ngram_indexes)} n-grams")
    pool = np.array(pool_strings, object) if pool_strings else np.array(pool_int64s, np.int64)
    vocabulary, numbered = np.unique(pool, return_inverse=True)
    grams = _split_pool(numbered, ngram_counts, len(ngram_indexes))
    wanted = [it for it in grams[min_gram_length - 1 : max_gram_length] if len(it.numbers)]

    rows = as_rows(x.astype(DType.int64) if x.dtype.is_integer else x)
    tokens = look_up(rows, vocabulary, np.arange(len(vocabulary) + 1))
    matches = [*_matches(tokens, wanted, len(vocabulary), max_skip_count)] if wanted else []
    hits = concatenate(matches or [tokens.slice(1, 0, 0)], 1)
    columns, zero = np.array(ngram_indexes), ctx.scalar(0, DType.float32)
    factors = np.array(weights if is_weighted and weights else [1] * len(columns), np.float32)
    amounts = np.ones_like(factors) if mode == "IDF" else factors
    counts = Put("add")(
        zero.expand((rows.shape[0], max(ngram_indexes) + 1)),
        ctx.writer.constant(np.append(amounts, 0), DType.float32).gather(hits),
        hits.positions(0),
        ctx.writer.constant(np.append(columns, 0), DType.int64).gather(hits),
    )
    if mode == "IDF":
        counts = (counts > 0).where(ctx.writer.constant(_by_column(factors, columns)), 0)
    return counts if x.rank == 2 else counts.squeeze(0)


def _by_column(weights: Array, columns: Array) -> Array:
    spread = np.zeros(columns.max() + 1, weights.dtype)
    spread[columns] = weights
    if not np.array_equal(spread[columns], weights, equal_nan=True):
        raise FormatError("in the mode IDF, n-grams that share a column must share a weight")
    return spread


def _split_pool(pool: Array, starts: Sequence[int], total: int) -> list[_Grams]:
    grams, first = [], 0
    for length, (start, stop) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        count, extra = divmod(stop - start, length)
        if not 0 <= start <= stop <= len(pool) or extra or first + count > total:
            raise FormatError(f"its {length}-grams do not fit the pool and ngram_indexes")
        grams.append(_Grams(pool[start:stop].reshape(count, length), first + np.arange(count)))
        first += count
    return grams


def _matches(tokens: Term, wanted: list[_Grams], unknown: int, max_skip: int) -> Iterator[Term]:
    """For each length, `[rows, candidates]`: each n-gram's number in the pool, or else -1.

    A node of the trie is a number within its level, and -1 is no node. A child's key is made of
    its parent's number and its token, which is `unknown` for one that the pool lacks.
    """
    rows, width = tokens.shape
    starts = tokens.writer.iota(width)
    strides = tokens.writer.iota(sizes.minimum(max_skip + 1, width)).unsqueeze(1) + 1
    followed = tokens.pad_axis(1, 0, 1, unknown)
    found, nodes = tokens.coerce(0), [np.zeros(len(it.numbers), np.int64) for it in wanted]
    for level in range(wanted[-1].tokens.shape[1]):
        places = Min()(starts + strides * level, width)
        token = followed.gather(places, 1) if level else tokens.unsqueeze(1)
        paths = zip(nodes, wanted, strict=True)
        keys = [parents * (unknown + 1) + grams.tokens[:, level] for parents, grams in paths]
        children = np.unique(np.concatenate(keys))
        numbers = np.append(np.arange(len(children)), -1)
        found = look_up(found * (unknown + 1) + token, children, numbers)
        nodes = [np.searchsorted(children, it) for it in keys]
        if wanted[0].tokens.shape[1] == level + 1:
            (ended, *wanted), (leaves, *nodes) = wanted, nodes
            if len(np.unique(leaves)) < len(leaves):
                raise FormatError(f"the pool has the same {level + 1}-gram twice")
            in_pool = np.full(len(children) + 1, -1)  # no node, being -1, reads the last
            in_pool[leaves] = ended.numbers
            hits = tokens.writer.constant(in_pool).gather(found)
            yield hits.reshape((rows, sizes.product(hits.shape[1:])))
