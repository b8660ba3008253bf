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
    TextHeader,
    blocks_of,
    count_lines,
    decoded,
    read_text_header,
)
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, from_checked, index_dtype

ENTRIES_STREAMED_AT_ONCE = 2**17
PER_MODE = "per-mode"

Base: TypeAlias = int | str | None  # 0, 1, PER_MODE, or None to detect one for the whole file
Key: TypeAlias = tuple[int, int]  # a chunk's position; keys sort in the file's order
Chunks: TypeAlias = dict[Key, Entries]


def load_share(given: object, base: Base, mmap: bool, comm: Communicator) -> SparseTensor:
    """If all ranks see the root's file, each reads its own part. Otherwise the root scatters it."""
    identities = set(comm.allgather(identity(given)))
    is_shared = comm.size == 1 or (len(identities) == 1 and None not in identities)
    with comm.fail_together():
        source = SparseFile.of(given) if is_shared or comm.rank == 0 else None
        header = _binary_header(source, base) if source and comm.rank == 0 else None
    if (header := comm.bcast(header)) is None:
        return _text_share(source, is_shared, base, comm)
    if is_shared:
        assert source is not None
        with comm.fail_together(first=1), named_in_errors(source.name):
            read = map_entries if mmap else read_entries
            entries = read(source, header, share_of(comm.rank, comm.size, header.nnz))
    else:
        entries = _stream_from_root(source, header, comm)
    return from_checked(*entries, header.shape, comm.size)


def _binary_header(source: SparseFile, base: Base) -> Header | None:
    with named_in_errors(source.name):
        if not source.is_binary():
            return None
        if base == 1:
            raise OptionError("base=1 is for text; a binary file always counts from 0")
        return read_header(source)


def _stream_from_root(
    source: SparseFile | None, header: Header, comm: Communicator
) -> tuple[Array, Array]:
    """Besides its own share, the root holds only one piece at a time."""
    with comm.fail_together():
        indices, values = header.allocate(len(share_of(comm.rank, comm.size, header.nnz)))
    for receiver in [*range(1, comm.size), 0]:
        share = share_of(receiver, comm.size, header.nnz)
        for start in range(0, len(share), ENTRIES_STREAMED_AT_ONCE):
            piece = share[start : start + ENTRIES_STREAMED_AT_ONCE]
            with comm.fail_together():
                outgoing = [(receiver, it) for it in _read(source, header, piece)] if source else []
            incoming = [(0, it[within(piece, share)]) for it in [*indices, values]]
            comm.sendrecv(outgoing, incoming if comm.rank == receiver else [])
    return indices, values


def _read(source: SparseFile, header: Header, entries: range) -> list[Array]:
    with named_in_errors(source.name):
        indices, values = read_entries(source, header, entries)
    return [*indices, values]


class _TextInfo(NamedTuple):
    """What the root reads from the start of a text file, and broadcasts."""

    name: str
    header: TextHeader
    is_gzipped: bool


class _ChunkSummary(NamedTuple):
    """What all ranks learn of a chunk of entries that one `rank` has parsed."""

    key: Key
    rank: int
    entries: int
    lowest: list[int]
    highest: list[int]

    @staticmethod
    def of(key: Key, rank: int, chunk: Entries) -> _ChunkSummary:
        lowest, highest = chunk.indices.min(axis=1).tolist(), chunk.indices.max(axis=1).tolist()
        return _ChunkSummary(key, rank, len(chunk.values), lowest, highest)


def _text_share(
    source: SparseFile | None, is_shared: bool, base: Base, comm: Communicator
) -> SparseTensor:
    """A share's range depends on the number of entries, which is known only after parsing.

    So the ranks first parse chunks of lines, and then send the entries to their owners.
    """
    on_root = source if comm.rank == 0 else None
    with comm.fail_together():
        found = _text_info(on_root) if on_root else None
    info = comm.bcast(found)
    assert info is not None
    if info.header.shape and not isinstance(base, int):
        base = 1
    parser = EntryParser(info.header, base if isinstance(base, int) else 0)
    if source and is_shared and comm.size > 1 and not info.is_gzipped:
        chunks = _parse_own_bytes(source, parser, comm)
    else:
        chunks = _parse_scattered(on_root, info.name, parser, comm)
    return _redistribute(chunks, info, base, comm)


def _text_info(source: SparseFile) -> _TextInfo:
    with named_in_errors(source.name), source.unpacked() as file:
        lines = decoded(file)
        return _TextInfo(source.name, read_text_header(lines), source.is_gzipped())


def _parse_own_bytes(source: SparseFile, parser: EntryParser, comm: Communicator) -> Chunks:
    """Each rank takes the lines that start in its range of bytes. It counts them first."""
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


def _parse_scattered(
    source: SparseFile | None, name: str, parser: EntryParser, comm: Communicator
) -> Chunks:
    """The root reads the file once, and in each round scatters one block to every rank."""
    chunks: Chunks = {}
    with closing(_all_blocks(source)) as blocks:
        for turn in count():
            with comm.fail_together():
                scattered = [next(blocks, None) for _ in range(comm.size)]
            block = comm.alltoall(scattered)[0]
            with comm.fail_together(), named_in_errors(name):
                if block:
                    chunks[turn, comm.rank] = parser.parse(block)
            if comm.bcast(scattered[-1] is None):
                break
    return chunks


def _all_blocks(source: SparseFile | None) -> Generator[Block, None, None]:
    if source:
        with named_in_errors(source.name), source.unpacked() as file:
            yield from blocks_of(file)


def _redistribute(chunks: Chunks, info: _TextInfo, base: Base, comm: Communicator) -> SparseTensor:
    local = [_ChunkSummary.of(key, comm.rank, it) for key, it in chunks.items() if len(it.values)]
    summaries = sorted(chain.from_iterable(comm.allgather(local)))
    nnz = sum(summary.entries for summary in summaries)
    if info.header.nnz not in (None, nnz):
        counts = f"its header declares {info.header.nnz:,} entries, and it has {nnz:,}"
        raise FormatError(counts).at(info.name)
    bases, shape = _bases_and_shape(summaries, info, base)
    share = share_of(comm.rank, comm.size, nnz)
    with comm.fail_together():
        for key, chunk in chunks.items():
            indices = np.subtract(chunk.indices, bases[:, np.newaxis], dtype=np.int64)
            chunks[key] = chunk._replace(indices=indices.astype(index_dtype(shape)))
        own = Entries(np.empty((len(shape), len(share)), index_dtype(shape)), np.empty(len(share)))
    comm.sendrecv(*_messages(chunks, summaries, own, comm))
    return from_checked(own.indices, own.values, shape, comm.size)


def _bases_and_shape(
    summaries: list[_ChunkSummary], info: _TextInfo, base: Base
) -> tuple[Array, tuple[int, ...]]:
    """A file with an index 0 counts from 0, and any other from 1. SPLATT decides for each mode."""
    if isinstance(base, int):
        bases = np.full(info.header.modes, base)
    else:
        bases = np.min([summary.lowest for summary in summaries], axis=0).clip(max=1)
    if base is None:
        bases[:] = bases.min()
    if info.header.shape:
        return bases, info.header.shape
    highest = np.max([summary.highest for summary in summaries], axis=0)
    return bases, tuple((highest - bases + 1).tolist())


def _messages(
    chunks: Chunks, summaries: list[_ChunkSummary], into: Entries, comm: Communicator
) -> tuple[list[Message], list[Message]]:
    """The slices of its chunks that this rank sends, and those of its share that it receives."""
    outgoing: list[Message] = []
    incoming: list[Message] = []
    nnz, entries = sum(summary.entries for summary in summaries), range(0)
    share = share_of(comm.rank, comm.size, nnz)
    for summary in summaries:
        entries = range(entries.stop, entries.stop + summary.entries)
        for receiver, overlap in owners_of(entries, comm.size, nnz):
            if summary.rank == comm.rank:
                arrays = chunks[summary.key].arrays
                outgoing += [(receiver, it[within(overlap, entries)]) for it in arrays]
            if receiver == comm.rank:
                incoming += [(summary.rank, it[within(overlap, share)]) for it in into.arrays]
    return outgoing, incoming
