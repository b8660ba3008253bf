"""Counting the n-grams in rows of integer tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import LimitError, ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import DType

_MAX_SKIP = 2**16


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
    weights: Sequence[float] = (),
) -> Term:
    weighted = choice({"TF": False, "IDF": True, "TFIDF": True}, mode, "the mode")
    if x.rank not in (1, 2):
        raise ShapeError(f"the input must have rank 1 or 2, not {x.rank}")
    if max_skip_count > _MAX_SKIP:
        raise LimitError(f"skipping {max_skip_count} tokens is beyond the limit of {_MAX_SKIP}")
    rows, counted = x.astype(DType.int64), []
    for length, (start, stop) in enumerate(itertools.pairwise([*ngram_counts, None]), 1):
        grams = np.array(pool_int64s[start:stop], np.int64).reshape(-1, length)
        strides = max_skip_count + 1 if length > 1 else 1
        wanted = min_gram_length <= length <= max_gram_length
        counted.append(_occurrences(rows, ctx.writer.constant(grams), strides if wanted else 0))
    counts = concatenate(counted, -1)
    counts = Min()(counts, 1) if mode == "IDF" else counts
    if weighted and weights:
        counts = counts * ctx.writer.constant(weights, DType.float32)
    blank = counts.coerce(0).expand((max(ngram_indexes) + 1, *x.shape[:-1]))
    places = ctx.writer.constant(ngram_indexes, DType.int64)
    return Put("add")(blank, counts.moveaxis(-1, 0), places).moveaxis(0, -1)


def _occurrences(rows: Term, grams: Term, strides: int) -> Term:
    """How often each n-gram occurs in each row, with its tokens 1 to `strides` apart."""
    writer, width = rows.writer, rows.shape[-1]
    starts, apart = writer.iota(width).along(0, 4), (writer.iota(strides) + 1).along(1, 4)
    places = starts + apart * writer.iota(grams.shape[1])  # [start, stride, gram, token]
    tokens = rows.gather(Min()(places, sizes.maximum(width - 1, 0)), -1)
    matches = (tokens.equals(grams) & (places < width)).min([-1])
    return matches.astype(DType.float32).sum([-3, -2])
