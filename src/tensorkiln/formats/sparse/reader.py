"""Loading a tensor, or each rank's share of one. The file is the one that rank 0 names."""

from __future__ import annotations

from tensorkiln.distributed.shares import share_of, within
from tensorkiln.distributed.team import Team
from tensorkiln.errors import OptionError
from tensorkiln.formats.sparse.binary import Header, map_entries, read_entries, read_header
from tensorkiln.formats.sparse.sources import Source, identity, named_in_errors
from tensorkiln.formats.sparse.text_shares import Base, text_share
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, adopted

ENTRIES_STREAMED_AT_ONCE = 2**17


def load_share(given: object, base: Base, mmap: bool, team: Team) -> SparseTensor:
    """Ranks that all see the root's file read their own parts. Else only the root has a source."""
    identities = set(team.gather(identity(given)))
    is_shared = team.size == 1 or (len(identities) == 1 and None not in identities)
    with team.together():
        source = Source.of(given) if is_shared or team.rank == 0 else None
        header = _binary_header(source, base) if source and team.rank == 0 else None
    if (header := team.from_root(header)) is None:
        return text_share(source, is_shared, base, team)
    if is_shared:
        assert source is not None
        with team.together(first=1), named_in_errors(source.name):
            read = map_entries if mmap else read_entries
            entries = read(source, header, share_of(team.rank, team.size, header.nnz))
    else:
        entries = _streamed(source, header, team)
    return adopted(*entries, header.shape, team.size)


def _binary_header(source: Source, base: Base) -> Header | None:
    with named_in_errors(source.name):
        if not source.is_binary():
            return None
        if base == 1:
            raise OptionError("base=1 is for text; a binary file always counts from 0")
        return read_header(source)


def _streamed(source: Source | None, header: Header, team: Team) -> tuple[Array, Array]:
    """The root holds one piece at a time, besides its own share."""
    with team.together():
        indices, values = header.allocate(len(share_of(team.rank, team.size, header.nnz)))
    for taker in [*range(1, team.size), 0]:
        share = share_of(taker, team.size, header.nnz)
        for start in range(0, len(share), ENTRIES_STREAMED_AT_ONCE):
            piece = share[start : start + ENTRIES_STREAMED_AT_ONCE]
            with team.together():
                outgoing = [(taker, it) for it in _read(source, header, piece)] if source else []
            incoming = [(0, it[within(piece, share)]) for it in [*indices, values]]
            team.transfer(outgoing, incoming if team.rank == taker else [])
    return indices, values


def _read(source: Source, header: Header, entries: range) -> list[Array]:
    with named_in_errors(source.name):
        indices, values = read_entries(source, header, entries)
    return [*indices, values]
