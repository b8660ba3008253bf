"""SPLATT's first split of a file's entries: equal runs for ranks 1, 2, ..., and the rest for 0."""

from __future__ import annotations

from collections.abc import Iterator


def share_of(rank: int, ranks: int, nnz: int) -> range:
    each = nnz // ranks
    return range((rank - 1) * each, rank * each) if rank else range((ranks - 1) * each, nnz)


def takers_of(entries: range, ranks: int, nnz: int) -> Iterator[tuple[int, range]]:
    """Each rank whose share has some of these entries, and which those are."""
    each, start = nnz // ranks, entries.start
    while start < entries.stop:
        rank = start // each + 1 if start < (ranks - 1) * each else 0
        taken = range(start, min(entries.stop, share_of(rank, ranks, nnz).stop))
        yield rank, taken
        start = taken.stop


def within(part: range, whole: range) -> slice:
    """Where some entries lie in an array that holds a longer run of them."""
    return slice(part.start - whole.start, part.stop - whole.start)
