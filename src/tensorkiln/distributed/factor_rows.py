"""The distribution of one factor matrix's rows, and their exchange in each step of ALS.

Of the ranks whose nonzeros use a row, one owns it and the others hold a ghost copy. A row that
only one rank uses is never sent.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.distributed.communicator import AllToAllPlan, Communicator, split_by_rank
from tensorkiln.tensor.dtypes import Array


class SharedRows:
    """`indices` lists this rank's rows: first the `owned` ones, then the ghosts, by owner."""

    def __init__(self, comm: Communicator, used: Array) -> None:
        owners = _owners(comm, used)
        is_own = owners == comm.rank
        own, remote_owners = used[is_own], owners[~is_own]
        ghosts = used[~is_own][np.argsort(remote_owners, kind="stable")]
        self.indices, self.owned = np.concatenate([own, ghosts]), len(own)
        self._comm, self._to_owners = comm, AllToAllPlan(comm, remote_owners)
        order, wanted = np.argsort(own), self._to_owners.forward(ghosts)
        self._requested = order[np.searchsorted(own[order], wanted)]

    def reduce_to_owners(self, rows: Array) -> None:
        """Add the ghost rows' partial sums to the owners' rows."""
        counts = self._to_owners.recv_counts
        parts = self._to_owners.forward(rows[self.owned :])
        pairs = zip(
            split_by_rank(self._requested, counts), split_by_rank(parts, counts), strict=True
        )
        for (_, local_rows), (_, part) in pairs:
            rows[local_rows] += part

    def update_ghosts(self, rows: Array) -> None:
        rows[self.owned :] = self._to_owners.reverse(rows[self._requested])

    def gather(self, rows: Array, into: Array | None) -> None:
        """Assemble the whole factor from the owned rows, on each rank that passes `into`."""
        comm, own = self._comm, [self.indices[: self.owned], rows[: self.owned]]
        receivers = np.flatnonzero(comm.allgather(into is not None)).tolist()
        for owner, count in enumerate(comm.allgather(self.owned)):
            if owner == comm.rank:
                indices, part = own = list(map(np.ascontiguousarray, own))
                comm.sendrecv([(rank, it) for rank in receivers if rank != owner for it in own], [])
            elif into is not None:
                indices, part = (np.empty((count, *it.shape[1:]), it.dtype) for it in own)
                comm.sendrecv([], [(owner, indices), (owner, part)])
            if into is not None:
                into[indices] = part


def _owners(comm: Communicator, used: Array) -> Array:
    """Rank `row % size` learns who uses a row, and picks its owner among them, round-robin."""
    if comm.size == 1:
        return np.zeros_like(used)
    directories = used % comm.size
    order, plan = np.argsort(directories, kind="stable"), AllToAllPlan(comm, directories)
    claims = plan.forward(used[order])
    claimants = plan.senders[np.argsort(claims, kind="stable")]
    rows, row_of_claim, counts = np.unique(claims, return_inverse=True, return_counts=True)
    chosen = claimants[counts.cumsum() - counts + rows // comm.size % counts]
    owners = np.empty_like(used)
    owners[order] = plan.reverse(chosen[row_of_claim])
    return owners
