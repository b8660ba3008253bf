"""The ranks that work together, and all that passes between them.

All ranks call every method, in the same order; only `sendrecv` may be left out by those that have
no part in it. A rank that raised on its own would leave the others waiting, so whatever may fail on
only some of them is done `fail_together`.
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
Message: TypeAlias = tuple[int, Array]  # the rank at the other end, and a dense array

MESSAGE_BYTES = 2**26  # at most; before MPI 4, a count is a C int


class Communicator:
    """A process on its own. It needs no MPI."""

    rank, size = 0, 1

    def allgather(self, item: Item) -> list[Item]:
        """Each rank's item, which should be small."""
        return [item]

    def alltoall(self, items: Sequence[Item]) -> list[Item]:
        """Takes a small item for each rank, and gives each rank's item for this one."""
        return list(items)

    def bcast(self, item: Item) -> Item:
        return item

    def allreduce(self, array: Array, combine: str = "sum") -> Array:
        """Element by element over the ranks, by sum, prod, max or min."""
        return array

    def sendrecv(self, outgoing: Sequence[Message], incoming: Sequence[Message]) -> None:
        """Send some arrays and fill others. Both ends know their order and their lengths."""
        sent, awaited = (
            [it for rank, it in side if rank == self.rank] for side in (outgoing, incoming)
        )
        for array, into in zip(sent, awaited, strict=True):
            into[...] = array

    @contextmanager
    def fail_together(self, first: int = 0) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. It must not wait for another rank.

        Of several errors, that of the lowest rank wins, counting round from `first`.
        """
        own = None
        try:
            yield
        except (Error, MemoryError) as error:
            own = portable_error(error, self.rank)
        except (Exception, SystemExit) as error:
            self.allgather(portable_error(error, self.rank))
            raise
        errors = self.allgather(own)
        if failures := list(filter(None, errors[first:] + errors[:first])):
            raise failures[0]

    def require_same(self, **settings: object) -> None:
        everyones = self.allgather(settings)
        for rank, theirs in enumerate(everyones):
            for name, first in everyones[0].items():
                if theirs[name] != first:
                    differing = f"{first} on rank 0, and {theirs[name]} on rank {rank}"
                    raise OptionError(f"the ranks must agree, but {name} is {differing}")

    def cores_per_rank(self) -> int:
        """Ranks that may run on the same cores divide them."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        seat = (socket.gethostname(), allowed)
        return max(1, usable_cores() // self.allgather(seat).count(seat))


class MpiCommunicator(Communicator):
    def __init__(self, comm: Intracomm) -> None:
        self._comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()

    def allgather(self, item: Item) -> list[Item]:
        return self._comm.allgather(item)

    def alltoall(self, items: Sequence[Item]) -> list[Item]:
        return self._comm.alltoall(items)

    def bcast(self, item: Item) -> Item:
        shared: Item = self._comm.bcast(item)
        return shared

    def allreduce(self, array: Array, combine: str = "sum") -> Array:
        from mpi4py import MPI

        result = np.array(array, order="C")
        for piece in _pieces(result):
            self._comm.Allreduce(
                MPI.IN_PLACE, piece.view(result.dtype), getattr(MPI, combine.upper())
            )
        return result

    def sendrecv(self, outgoing: Sequence[Message], incoming: Sequence[Message]) -> None:
        requests = [
            start(piece, rank)
            for start, parcels in ((self._comm.Irecv, incoming), (self._comm.Isend, outgoing))
            for rank, array in parcels
            if rank != self.rank
            for piece in _pieces(array)
        ]
        super().sendrecv(outgoing, incoming)
        for request in requests:
            request.Wait()


@contextmanager
def open_communicator(comm: Intracomm | None) -> Iterator[Communicator]:
    """The team has a duplicate of the communicator, so its messages never meet the caller's."""
    if comm is None:
        yield Communicator()
        return
    duplicate = checked_communicator(comm).Dup()
    try:
        yield MpiCommunicator(duplicate)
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


def portable_error(error: BaseException, rank: int) -> Error:
    """What the other ranks raise for it."""
    if isinstance(error, MemoryError):
        return LimitError(f"there is not enough memory: {error}")
    return error if isinstance(error, Error) else RunError(f"rank {rank} failed: {error!r}")


def checksum(arrays: Iterable[Array]) -> str:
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


class AllToAllPlan:
    """Items leave in the order of their destinations, and arrive in that of their senders."""

    def __init__(self, comm: Communicator, destinations: Array) -> None:
        self._comm = comm
        self.sent = np.bincount(destinations, minlength=comm.size)
        self.received = np.array(comm.alltoall(self.sent.tolist()))

    @property
    def senders(self) -> Array:
        """The rank that each arriving item comes from."""
        return np.repeat(np.arange(self._comm.size), self.received)

    def forward(self, items: Array, into: Array | None = None) -> Array:
        return self._carry(items, self.sent, self.received, into)

    def back(self, replies: Array) -> Array:
        """Takes a reply to each item that arrives, and gives the reply to each that leaves."""
        return self._carry(replies, self.received, self.sent, None)

    def _carry(self, items: Array, leaving: Array, arriving: Array, into: Array | None) -> Array:
        if into is None:
            into = np.empty((arriving.sum(), *items.shape[1:]), items.dtype)
        self._comm.sendrecv(by_rank(np.ascontiguousarray(items), leaving), by_rank(into, arriving))
        return into


def by_rank(items: Array, counts: Array) -> list[Message]:
    """Cut into a run for each rank that has any."""
    ends = np.cumsum(counts)
    return [(int(it), items[ends[it] - counts[it] : ends[it]]) for it in np.flatnonzero(counts)]
