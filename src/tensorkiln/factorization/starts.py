"""Random first factors. A row depends on the seed and its place, not on the rank that draws it."""

from __future__ import annotations

import numpy as np

from tensorkiln.tensor.dtypes import Array

_BOUND = 3.0  # as SPLATT has it
_BLOCK = 512  # rows that are drawn at once; a long mode's unused blocks are skipped


def random_rows(seed: int, mode: int, rows: Array, rank: int) -> Array:
    """These rows of an endless matrix of uniform numbers."""
    order = np.argsort(rows, kind="stable")
    drawn = np.empty((len(rows), rank))
    blocks, firsts = np.unique(rows[order] // _BLOCK, return_index=True)
    stream, position = np.random.PCG64([seed, mode]), 0
    generator = np.random.Generator(stream)
    for block, places in zip(blocks.tolist(), np.split(order, firsts[1:]), strict=False):
        stream.advance((block - position) * _BLOCK * rank)
        drawn[places] = generator.uniform(-_BOUND, _BOUND, (_BLOCK, rank))[rows[places] % _BLOCK]
        position = block + 1
    return drawn
