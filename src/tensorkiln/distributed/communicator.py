"""The MPI operations that tensorkiln uses, with errors that reach every rank.

Every method is collective, except that ranks with no message may skip `sendrecv`. A rank that
raised on its own would leave the others waiting, so code that may fail on only some ranks runs
under `fail_together`.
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
Message: TypeAlias = tuple[int, Array]  # the peer's rank, and a contiguous array

MESSAGE_BYTES = 2**26  # longer ones are split: before MPI 4, a count is a C int


class Communicator:
    """A communicator of one rank, which needs no MPI."""

    rank, size = 0, 1

    def allgather(self, item: Item) -> list[Item]:
        """Every rank's item. Items are pickled, and should be small."""
        return [item]

    def alltoall(self, items: Sequence[Item]) -> list[Item]:
        """Send one small item to each rank, and return the one from each rank."""
        return list(items)

    def bcast(self, item: Item) -> Item:
        return item

    def allreduce(self, array: Array, combine: str = "sum") -> Array:
        """`combine` is "sum", "prod", "max" or "min"."""
        return array

    def sendrecv(self, outgoing: Sequence[Message], incoming: Sequence[Message]) -> None:
        """Send some arrays and receive into others. Both ends must know their order and lengths."""
        sent, expected = (
            [it for rank, it in side if rank == self.rank] for side in (outgoing, incoming)
        )
        for array, into in zip(sent, expected, strict=True):
            into[...] = array

    @contextmanager
    def fail_together(self, first: int = 0) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. It must not communicate.

        Of several errors, that of the lowest rank wins, counting cyclically from `first`.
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
        all_settings = self.allgather(settings)
        for rank, theirs in enumerate(all_settings):
            for name, first in all_settings[0].items():
                if theirs[name] != first:
                    differing = f"{first} on rank 0, and {theirs[name]} on rank {rank}"
                    raise OptionError(f"the ranks must agree, but {name} is {differing}")

    def cores_per_rank(self) -> int:
        """Ranks with the same host and CPU affinity divide those cores."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        placement = (socket.gethostname(), allowed)
        return max(1, usable_cores() // self.allgather(placement).count(placement))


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
        for chunk in _chunks(result):
            self._comm.Allreduce(
                MPI.IN_PLACE, chunk.view(result.dtype), getattr(MPI, combine.upper())
            )
        return result

    def sendrecv(self, outgoing: Sequence[Message], incoming: Sequence[Message]) -> None:
        requests = [
            start(chunk, rank)
            for start, messages in ((self._comm.Irecv, incoming), (self._comm.Isend, outgoing))
            for rank, array in messages
            if rank != self.rank
            for chunk in _chunks(array)
        ]
        super().sendrecv(outgoing, incoming)
        for request in requests:
            request.Wait()


@contextmanager
def open_communicator(comm: Intracomm | None) -> Iterator[Communicator]:
    """Duplicates `comm`, so that our messages never match the caller's. None means no MPI."""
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
    except (ImportError, RuntimeError) as error:  # RuntimeError if it finds no MPI library
        advice = "pip install 'tensorkiln[mpi]', and mpich if this machine has no MPI"
        raise UnsupportedError(f"MPI cannot be used ({error}): {advice}") from None
    return MPI.COMM_WORLD


def launched_world() -> Intracomm | None:
    """COMM_WORLD, if a launcher such as mpiexec has started this process as one of several."""
    size = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    if size == "1" or not (size or "PMIX_RANK" in os.environ):
        return None
    if size and world().Get_size() == 1:
        raise UnsupportedError("this mpiexec does not belong to the MPI library that mpi4py uses")
    return world()


def portable_error(error: BaseException, rank: int) -> Error:
    """The error that the other ranks raise in its place."""
    if isinstance(error, MemoryError):
        return LimitError(f"there is not enough memory: {error}")
    return error if isinstance(error, Error) else RunError(f"rank {rank} failed: {error!r}")


def checksum(arrays: Iterable[Array]) -> str:
    """For checking that ranks hold the same data."""
    hasher = xxhash.xxh3_64()
    for array in arrays:
        hasher.update(raw_bytes(array))
    return hasher.hexdigest()


def _chunks(array: Array) -> Iterator[Array]:
    assert array.flags.c_contiguous
    content = array.reshape(-1).view(np.uint8)
    for start in range(0, len(content), MESSAGE_BYTES):
        yield content[start : start + MESSAGE_BYTES]


class AllToAllPlan:
    """A reusable `MPI_Alltoallv`, which can also run in reverse.

    Items must be sorted by destination, and they arrive sorted by sender.
    """

    def __init__(self, comm: Communicator, destinations: Array) -> None:
        self._comm = comm
        self.send_counts = np.bincount(destinations, minlength=comm.size)
        self.recv_counts = np.array(comm.alltoall(self.send_counts.tolist()))

    @property
    def senders(self) -> Array:
        """The rank that each received item comes from."""
        return np.repeat(np.arange(self._comm.size), self.recv_counts)

    def forward(self, items: Array, into: Array | None = None) -> Array:
        return self._exchange(items, self.send_counts, self.recv_counts, into)

    def reverse(self, replies: Array) -> Array:
        """Send a reply to each received item, and return the reply to each sent one."""
        return self._exchange(replies, self.recv_counts, self.send_counts, None)

    def _exchange(
        self, items: Array, send_counts: Array, recv_counts: Array, into: Array | None
    ) -> Array:
        if into is None:
            into = np.empty((recv_counts.sum(), *items.shape[1:]), items.dtype)
        self._comm.sendrecv(
            split_by_rank(np.ascontiguousarray(items), send_counts),
            split_by_rank(into, recv_counts),
        )
        return into


def split_by_rank(items: Array, counts: Array) -> list[Message]:
    """A slice of the items for each rank whose count is not 0."""
    ends = np.cumsum(counts)
    return [(int(it), items[ends[it] - counts[it] : ends[it]]) for it in np.flatnonzero(counts)]
