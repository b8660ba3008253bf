"""Loading a text file on a team of ranks, which may be a team of one.

Where a share begins depends on the number of entries, which is known only at the end. So ranks
first parse runs of lines as they come, and then pass the entries on to where they belong.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, count
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.distributed.shares import share_of, takers_of, within
from tensorkiln.distributed.team import Parcel, Team
from tensorkiln.errors import FormatError
from tensorkiln.formats.sparse.preamble import Preamble, read_preamble
from tensorkiln.formats.sparse.sources import Source, named_in_errors
from tensorkiln.formats.sparse.text import (
    Block,
    Entries,
    EntryParser,
    blocks_of,
    count_lines,
    decoded,
)
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, adopted, index_dtype

PER_MODE = "per-mode"

Base: TypeAlias = int | str | None  # 0, 1, PER_MODE, or None to go by the whole file
Key: TypeAlias = tuple[int, int]  # they sort in the file's order
Runs: TypeAlias = dict[Key, Entries]


class _Start(NamedTuple):
    """What the root finds out, and tells the others."""

    name: str
    preamble: Preamble
    is_gzipped: bool


class _Extent(NamedTuple):
    """What all ranks know of a run of entries."""

    key: Key
    holder: int
    entries: int
    lowest: list[int]
    highest: list[int]

    @staticmethod
    def of(key: Key, holder: int, run: Entries) -> _Extent:
        lowest, highest = run.indices.min(axis=1).tolist(), run.indices.max(axis=1).tolist()
        return _Extent(key, holder, len(run.values), lowest, highest)


def text_share(source: Source | None, is_shared: bool, base: Base, team: Team) -> SparseTensor:
    on_root = source if team.rank == 0 else None
    with team.together():
        found = _start_of(on_root) if on_root else None
    start = team.from_root(found)
    assert start is not None
    if start.preamble.shape and not isinstance(base, int):
        base = 1
    parser = EntryParser(start.preamble, base if isinstance(base, int) else 0)
    if source and is_shared and team.size > 1 and not start.is_gzipped:
        runs = _own_runs(source, parser, team)
    else:
        runs = _dealt_runs(on_root, start.name, parser, team)
    return _as_share(runs, start, base, team)


def _start_of(source: Source) -> _Start:
    with named_in_errors(source.name), source.unpacked() as file:
        lines = decoded(file)
        return _Start(source.name, read_preamble(lines), source.is_gzipped())


def _own_runs(source: Source, parser: EntryParser, team: Team) -> Runs:
    """Each rank takes the lines that start in its part of the bytes, and counts them first."""
    with team.together(), named_in_errors(source.name):
        lines = sum(count_lines(block.content) for block in _own_blocks(source, team, 1))
    first_line = 1 + sum(team.gather(lines)[: team.rank])
    with team.together(), named_in_errors(source.name):
        blocks = enumerate(_own_blocks(source, team, first_line))
        return {(team.rank, number): parser.parse(block) for number, block in blocks}


def _own_blocks(source: Source, team: Team, first_line: int) -> Iterator[Block]:
    start, stop = (source.nbytes * rank // team.size for rank in (team.rank, team.rank + 1))
    with source.opened() as file:
        if start:
            file.seek(start - 1)
            file.readline()
        yield from blocks_of(file, first_line, stop)


def _dealt_runs(source: Source | None, name: str, parser: EntryParser, team: Team) -> Runs:
    """The root reads the file once, and in each turn deals a block to every rank."""
    runs: Runs = {}
    with closing(_all_blocks(source)) as blocks:
        for turn in count():
            with team.together():
                dealt = [next(blocks, None) for _ in range(team.size)]
            block = team.swap(dealt)[0]
            with team.together(), named_in_errors(name):
                if block:
                    runs[turn, team.rank] = parser.parse(block)
            if team.from_root(dealt[-1] is None):
                break
    return runs


def _all_blocks(source: Source | None) -> Generator[Block, None, None]:
    if source:
        with named_in_errors(source.name), source.unpacked() as file:
            yield from blocks_of(file)


def _as_share(runs: Runs, start: _Start, base: Base, team: Team) -> SparseTensor:
    held = [_Extent.of(key, team.rank, run) for key, run in runs.items() if len(run.values)]
    extents = sorted(chain.from_iterable(team.gather(held)))
    nnz = sum(extent.entries for extent in extents)
    if start.preamble.nnz not in (None, nnz):
        counts = f"its header declares {start.preamble.nnz:,} entries, and it has {nnz:,}"
        raise FormatError(counts).at(start.name)
    bases, shape = _bases_and_shape(extents, start, base)
    share = share_of(team.rank, team.size, nnz)
    with team.together():
        for key, run in runs.items():
            indices = np.subtract(run.indices, bases[:, np.newaxis], dtype=np.int64)
            runs[key] = run._replace(indices=indices.astype(index_dtype(shape)))
        own = Entries(np.empty((len(shape), len(share)), index_dtype(shape)), np.empty(len(share)))
    team.transfer(*_deliveries(runs, extents, own, team))
    return adopted(own.indices, own.values, shape, team.size)


def _bases_and_shape(
    extents: list[_Extent], start: _Start, base: Base
) -> tuple[Array, tuple[int, ...]]:
    """A file that has an index 0 counts from 0, and any other from 1. SPLATT asks of each mode."""
    if isinstance(base, int):
        bases = np.full(start.preamble.modes, base)
    else:
        bases = np.min([extent.lowest for extent in extents], axis=0).clip(max=1)
    if base is None:
        bases[:] = bases.min()
    if start.preamble.shape:
        return bases, start.preamble.shape
    highest = np.max([extent.highest for extent in extents], axis=0)
    return bases, tuple((highest - bases + 1).tolist())


def _deliveries(
    runs: Runs, extents: list[_Extent], into: Entries, team: Team
) -> tuple[list[Parcel], list[Parcel]]:
    """What this rank sends of its runs, and where in its share it receives."""
    outgoing: list[Parcel] = []
    incoming: list[Parcel] = []
    nnz, entries = sum(extent.entries for extent in extents), range(0)
    share = share_of(team.rank, team.size, nnz)
    for extent in extents:
        entries = range(entries.stop, entries.stop + extent.entries)
        for taker, taken in takers_of(entries, team.size, nnz):
            if extent.holder == team.rank:
                outgoing += [(taker, it[within(taken, entries)]) for it in runs[extent.key].arrays]
            if taker == team.rank:
                incoming += [(extent.holder, it[within(taken, share)]) for it in into.arrays]
    return outgoing, incoming
