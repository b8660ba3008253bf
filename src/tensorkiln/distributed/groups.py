"""The groups of ranks that the `AllReduce` nodes of a graph refer to by number.

Ranks compare what they are about to do before each reduction and at the end of each step. A rank
that has failed sends its error to the next such rendezvous, so that no other rank deadlocks.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.distributed.communicator import (
    MpiCommunicator,
    checked_communicator,
    portable_error,
    world,
)
from tensorkiln.errors import Error, InputError, RunError
from tensorkiln.operators.collectives import GROUPS, Combination
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_WORLD = 0  # other groups get random numbers, so that a stored program cannot match one


class Group:
    def __init__(self, comm: Intracomm, number: int) -> None:
        self.comm, self.number, self.communicator = comm, number, MpiCommunicator(comm)
        self._shared_error: Error | None = None

    def all_reduce(self, x: Array, combine: Combination, label: str) -> Array:
        self._rendezvous(f"the {combine} of {x.dtype}{list(x.shape)} {label}".strip())
        if x.dtype == bool:
            return self.communicator.allreduce(x.astype(np.int64), combine) > 0
        if x.dtype.kind != "f" or combine in ("sum", "prod"):
            return self.communicator.allreduce(x, combine)
        has_nan = self.communicator.allreduce(
            np.isnan(x).astype(np.uint8), "max"
        )  # MPI may drop a NaN
        return np.where(has_nan, np.nan, self.communicator.allreduce(x, combine))

    def require_same(self, facts: Mapping[str, str]) -> None:
        """Fail on all ranks unless their facts agree. The error names the first difference."""
        self._rendezvous("the start of a step")
        first, *others = self.communicator.allgather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in [*first, *theirs]:
                if first.get(name) != theirs.get(name):
                    complaint = f"{name} must be the same on all ranks, but rank {rank} differs"
                    self._fail(InputError(f"{complaint}; only the batch is divided"))

    @contextmanager
    def step(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. It may call `all_reduce`."""
        self._shared_error = None
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._shared_error is not None:
                raise self._shared_error from None
            if isinstance(error, Error):
                self._rendezvous(error.at(f"rank {self.communicator.rank}"))
            self.communicator.allgather(portable_error(error, self.communicator.rank))
            raise
        self._rendezvous("the end of the step")

    def _rendezvous(self, operation: str | Error) -> None:
        operations = self.communicator.allgather(operation)
        for error in operations:
            if isinstance(error, Error):
                self._fail(error)
        for rank, other in enumerate(operations):
            if other != operations[0]:
                self._fail(RunError(f"rank 0 is at {operations[0]}, but rank {rank} at {other}"))

    def _fail(self, error: Error) -> None:
        self._shared_error = error
        raise error from None


def group_of(comm: Intracomm | None) -> Group:
    """The group of a communicator, created on first use. The default is COMM_WORLD."""
    comm = world() if comm is None else checked_communicator(comm)
    for group in GROUPS.values():
        if isinstance(group, Group) and group.comm == comm:
            return group
    group = Group(comm, _WORLD if comm == world() else secrets.randbits(62) + 1)
    GROUPS[group.number] = group
    return group
