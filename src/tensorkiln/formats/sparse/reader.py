"""Loading a tensor, or each rank's share of one. The file is the one that rank 0 names."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, count
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.distributed.communicator import Communicator, Message
from tensorkiln.distributed.partition import owners_of, share_of, within
from tensorkiln.errors import FormatError, OptionError
from tensorkiln.formats.sparse.binary import Header, map_entries, read_entries, read_header
from tensorkiln.formats.sparse.files import SparseFile, identity, named_in_errors
from tensorkiln.formats.sparse.text import (
    Block,
    Entries,
    EntryParser,
    blocks_of,
    count_lines,
    decoded,
)
from tensorkiln.formats.sparse.text_header import Preamble, read_preamble
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, from_checked, index_dtype

ENTRIES_STREAMED_AT_ONCE = 2**17

PER_MODE = "per-mode"

Base: TypeAlias = int | str | None  # 0, 1, PER_MODE, or None to go by the whole file
Key: TypeAlias = tuple[int, int]  # they sort in the file's order
Runs: TypeAlias = dict[Key, Entries]


def load_share(given: object, base: Base, mmap: bool, comm: Communicator) -> SparseTensor:
    """Ranks that all see the root's file read their own parts. Else only the root has a source."""
    identities = set(comm.allgather(identity(given)))
    is_shared = comm.size == 1 or (len(identities) == 1 and None not in identities)
    with comm.fail_together():
        source = SparseFile.of(given) if is_shared or comm.rank == 0 else None
        header = _binary_header(source, base) if source and comm.rank == 0 else None
    if (header := comm.bcast(header)) is None:
        return text_share(source, is_shared, base, comm)
    if is_shared:
        assert source is not None
        with comm.fail_together(first=1), named_in_errors(source.name):
            read = map_entries if mmap else read_entries
            entries = read(source, header, share_of(comm.rank, comm.size, header.nnz))
    else:
        entries = _streamed(source, header, comm)
    return from_checked(*entries, header.shape, comm.size)


def _binary_header(source: SparseFile, base: Base) -> Header | None:
    with named_in_errors(source.name):
        if not source.is_binary():
            return None
        if base == 1:
            raise OptionError("base=1 is for text; a binary file always counts from 0")
        return read_header(source)


def _streamed(source: SparseFile | None, header: Header, comm: Communicator) -> tuple[Array, Array]:
    """The root holds one piece at a time, besides its own share."""
    with comm.fail_together():
        indices, values = header.allocate(len(share_of(comm.rank, comm.size, header.nnz)))
    for taker in [*range(1, comm.size), 0]:
        share = share_of(taker, comm.size, header.nnz)
        for start in range(0, len(share), ENTRIES_STREAMED_AT_ONCE):
            piece = share[start : start + ENTRIES_STREAMED_AT_ONCE]
            with comm.fail_together():
                outgoing = [(taker, it) for it in _read(source, header, piece)] if source else []
            incoming = [(0, it[within(piece, share)]) for it in [*indices, values]]
            comm.sendrecv(outgoing, incoming if comm.rank == taker else [])
    return indices, values


def _read(source: SparseFile, header: Header, entries: range) -> list[Array]:
    with named_in_errors(source.name):
        indices, values = read_entries(source, header, entries)
    return [*indices, values]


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


def text_share(
    source: SparseFile | None, is_shared: bool, base: Base, comm: Communicator
) -> SparseTensor:
    on_root = source if comm.rank == 0 else None
    with comm.fail_together():
        found = _start_of(on_root) if on_root else None
    start = comm.bcast(found)
    assert start is not None
    if start.preamble.shape and not isinstance(base, int):
        base = 1
    parser = EntryParser(start.preamble, base if isinstance(base, int) else 0)
    if source and is_shared and comm.size > 1 and not start.is_gzipped:
        runs = _own_runs(source, parser, comm)
    else:
        runs = _dealt_runs(on_root, start.name, parser, comm)
    return _as_share(runs, start, base, comm)


def _start_of(source: SparseFile) -> _Start:
    with named_in_errors(source.name), source.unpacked() as file:
        lines = decoded(file)
        return _Start(source.name, read_preamble(lines), source.is_gzipped())


def _own_runs(source: SparseFile, parser: EntryParser, comm: Communicator) -> Runs:
    """Each rank takes the lines that start in its part of the bytes, and counts them first."""
    with comm.fail_together(), named_in_errors(source.name):
        lines = sum(count_lines(block.content) for block in _own_blocks(source, comm, 1))
    first_line = 1 + sum(comm.allgather(lines)[: comm.rank])
    with comm.fail_together(), named_in_errors(source.name):
        blocks = enumerate(_own_blocks(source, comm, first_line))
        return {(comm.rank, number): parser.parse(block) for number, block in blocks}


def _own_blocks(source: SparseFile, comm: Communicator, first_line: int) -> Iterator[Block]:
    start, stop = (source.nbytes * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    with source.opened() as file:
        if start:
            file.seek(start - 1)
            file.readline()
        yield from blocks_of(file, first_line, stop)


def _dealt_runs(
    source: SparseFile | None, name: str, parser: EntryParser, comm: Communicator
) -> Runs:
    """The root reads the file once, and in each turn deals a block to every rank."""
    runs: Runs = {}
    with closing(_all_blocks(source)) as blocks:
        for turn in count():
            with comm.fail_together():
                dealt = [next(blocks, None) for _ in range(comm.size)]
            block = comm.alltoall(dealt)[0]
            with comm.fail_together(), named_in_errors(name):
                if block:
                    runs[turn, comm.rank] = parser.parse(block)
            if comm.bcast(dealt[-1] is None):
                break
    return runs


def _all_blocks(source: SparseFile | None) -> Generator[Block, None, None]:
    if source:
        with named_in_errors(source.name), source.unpacked() as file:
            yield from blocks_of(file)


def _as_share(runs: Runs, start: _Start, base: Base, comm: Communicator) -> SparseTensor:
    held = [_Extent.of(key, comm.rank, run) for key, run in runs.items() if len(run.values)]
    extents = sorted(chain.from_iterable(comm.allgather(held)))
    nnz = sum(extent.entries for extent in extents)
    if start.preamble.nnz not in (None, nnz):
        counts = f"its header declares {start.preamble.nnz:,} entries, and it has {nnz:,}"
        raise FormatError(counts).at(start.name)
    bases, shape = _bases_and_shape(extents, start, base)
    share = share_of(comm.rank, comm.size, nnz)
    with comm.fail_together():
        for key, run in runs.items():
            indices = np.subtract(run.indices, bases[:, np.newaxis], dtype=np.int64)
            runs[key] = run._replace(indices=indices.astype(index_dtype(shape)))
        own = Entries(np.empty((len(shape), len(share)), index_dtype(shape)), np.empty(len(share)))
    comm.sendrecv(*_deliveries(runs, extents, own, comm))
    return from_checked(own.indices, own.values, shape, comm.size)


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
    runs: Runs, extents: list[_Extent], into: Entries, comm: Communicator
) -> tuple[list[Message], list[Message]]:
    """What this rank sends of its runs, and where in its share it receives."""
    outgoing: list[Message] = []
    incoming: list[Message] = []
    nnz, entries = sum(extent.entries for extent in extents), range(0)
    share = share_of(comm.rank, comm.size, nnz)
    for extent in extents:
        entries = range(entries.stop, entries.stop + extent.entries)
        for taker, taken in owners_of(entries, comm.size, nnz):
            if extent.holder == comm.rank:
                outgoing += [(taker, it[within(taken, entries)]) for it in runs[extent.key].arrays]
            if taker == comm.rank:
                incoming += [(extent.holder, it[within(taken, share)]) for it in into.arrays]
    return outgoing, incoming
