"""The ranks that work together, and all that passes between them.

All ranks call every method, in the same order; only `transfer` may be left out by those that have
no part in it. A rank that raised on its own would leave the others waiting, so whatever may fail on
only some of them is done `together`.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np
import xxhash

from tensorkiln.errors import Error, LimitError, OptionError, RunError, UnsupportedError
from tensorkiln.runtime.threads import usable_cores
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import raw_bytes

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

Item = TypeVar("Item")
Parcel: TypeAlias = tuple[int, Array]  # the rank at the other end, and a dense array

MESSAGE_BYTES = 2**26  # at most; before MPI 4, a count is a C int


class Team:
    """A process on its own. It needs no MPI."""

    rank, size = 0, 1

    def gather(self, item: Item) -> list[Item]:
        """Each rank's item, which should be small."""
        return [item]

    def swap(self, items: Sequence[Item]) -> list[Item]:
        """Takes a small item for each rank, and gives each rank's item for this one."""
        return list(items)

    def from_root(self, item: Item) -> Item:
        return item

    def reduce(self, array: Array, combine: str = "sum") -> Array:
        """Element by element over the ranks, by sum, prod, max or min."""
        return array

    def transfer(self, outgoing: Sequence[Parcel], incoming: Sequence[Parcel]) -> None:
        """Send some arrays and fill others. Both ends know their order and their lengths."""
        sent, awaited = (
            [it for rank, it in side if rank == self.rank] for side in (outgoing, incoming)
        )
        for array, into in zip(sent, awaited, strict=True):
            into[...] = array

    @contextmanager
    def together(self, first: int = 0) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. It must not wait for another rank.

        Of several errors, that of the lowest rank wins, counting round from `first`.
        """
        own = None
        try:
            yield
        except (Error, MemoryError) as error:
            own = shareable(error, self.rank)
        except (Exception, SystemExit) as error:
            self.gather(shareable(error, self.rank))
            raise
        errors = self.gather(own)
        if failures := list(filter(None, errors[first:] + errors[:first])):
            raise failures[0]

    def require_same(self, **settings: object) -> None:
        everyones = self.gather(settings)
        for rank, theirs in enumerate(everyones):
            for name, first in everyones[0].items():
                if theirs[name] != first:
                    differing = f"{first} on rank 0, and {theirs[name]} on rank {rank}"
                    raise OptionError(f"the ranks must agree, but {name} is {differing}")

    def cores_for_each(self) -> int:
        """Ranks that may run on the same cores divide them."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        seat = (socket.gethostname(), allowed)
        return max(1, usable_cores() // self.gather(seat).count(seat))


class MpiTeam(Team):
    def __init__(self, comm: Intracomm) -> None:
        self._comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()

    def gather(self, item: Item) -> list[Item]:
        return self._comm.allgather(item)

    def swap(self, items: Sequence[Item]) -> list[Item]:
        return self._comm.alltoall(items)

    def from_root(self, item: Item) -> Item:
        shared: Item = self._comm.bcast(item)
        return shared

    def reduce(self, array: Array, combine: str = "sum") -> Array:
        from mpi4py import MPI

        result = np.array(array, order="C")
        for piece in _pieces(result):
            self._comm.Allreduce(
                MPI.IN_PLACE, piece.view(result.dtype), getattr(MPI, combine.upper())
            )
        return result

    def transfer(self, outgoing: Sequence[Parcel], incoming: Sequence[Parcel]) -> None:
        requests = [
            start(piece, rank)
            for start, parcels in ((self._comm.Irecv, incoming), (self._comm.Isend, outgoing))
            for rank, array in parcels
            if rank != self.rank
            for piece in _pieces(array)
        ]
        super().transfer(outgoing, incoming)
        for request in requests:
            request.Wait()


@contextmanager
def team_of(comm: Intracomm | None) -> Iterator[Team]:
    """The team has a duplicate of the communicator, so its messages never meet the caller's."""
    if comm is None:
        yield Team()
        return
    duplicate = checked_communicator(comm).Dup()
    try:
        yield MpiTeam(duplicate)
    finally:
        duplicate.Free()


def checked_communicator(comm: object) -> Intracomm:
    if not isinstance(comm, type(world())) or not comm:
        raise OptionError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
    return comm


def world() -> Intracomm:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI library
        advice = "pip install 'tensorkiln[mpi]', and mpich if this machine has no MPI"
        raise UnsupportedError(f"MPI cannot be used ({error}): {advice}") from None
    return MPI.COMM_WORLD


def launched_world() -> Intracomm | None:
    """All the ranks, if a launcher such as mpiexec has started this process as one of several."""
    announced = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    if announced == "1" or not (announced or "PMIX_RANK" in os.environ):
        return None
    if announced and world().Get_size() == 1:
        raise UnsupportedError("this mpiexec does not belong to the MPI library that mpi4py uses")
    return world()


def shareable(error: BaseException, rank: int) -> Error:
    """What the other ranks raise for it."""
    if isinstance(error, MemoryError):
        return LimitError(f"there is not enough memory: {error}")
    return error if isinstance(error, Error) else RunError(f"rank {rank} failed: {error!r}")


def fingerprint(arrays: Iterable[Array]) -> str:
    """For finding out whether ranks hold the same."""
    hasher = xxhash.xxh3_64()
    for array in arrays:
        hasher.update(raw_bytes(array))
    return hasher.hexdigest()


def _pieces(array: Array) -> Iterator[Array]:
    assert array.flags.c_contiguous
    content = array.reshape(-1).view(np.uint8)
    for start in range(0, len(content), MESSAGE_BYTES):
        yield content[start : start + MESSAGE_BYTES]
