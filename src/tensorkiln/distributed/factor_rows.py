"""The rows of one factor, among ranks.

Of the ranks whose entries use a row, one owns it and the others borrow it. A row that only one
rank uses never travels.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.distributed.communicator import AllToAllPlan, Communicator, by_rank
from tensorkiln.tensor.dtypes import Array


class SharedRows:
    """`indices` lists a rank's rows: the `owned` ones first, then those of each owner in turn."""

    def __init__(self, comm: Communicator, used: Array) -> None:
        owners = _owners(comm, used)
        is_own = owners == comm.rank
        own, lenders = used[is_own], owners[~is_own]
        borrowed = used[~is_own][np.argsort(lenders, kind="stable")]
        self.indices, self.owned = np.concatenate([own, borrowed]), len(own)
        self._comm, self._to_owners = comm, AllToAllPlan(comm, lenders)
        order, wanted = np.argsort(own), self._to_owners.forward(borrowed)
        self._lent = order[np.searchsorted(own[order], wanted)]

    def add_up(self, rows: Array) -> None:
        """Add what the borrowers have for the owned rows to them."""
        counts = self._to_owners.received
        parts = self._to_owners.forward(rows[self.owned :])
        pairs = zip(by_rank(self._lent, counts), by_rank(parts, counts), strict=True)
        for (_, places), (_, part) in pairs:
            rows[places] += part

    def hand_out(self, rows: Array) -> None:
        """Bring the borrowed rows up to date."""
        rows[self.owned :] = self._to_owners.back(rows[self._lent])

    def collect(self, rows: Array, into: Array | None) -> None:
        """Write every rank's owned rows into the whole factor, on the ranks that give one."""
        comm, own = self._comm, [self.indices[: self.owned], rows[: self.owned]]
        takers = np.flatnonzero(comm.allgather(into is not None)).tolist()
        for owner, count in enumerate(comm.allgather(self.owned)):
            if owner == comm.rank:
                indices, part = own = list(map(np.ascontiguousarray, own))
                comm.sendrecv([(rank, it) for rank in takers if rank != owner for it in own], [])
            elif into is not None:
                indices, part = (np.empty((count, *it.shape[1:]), it.dtype) for it in own)
                comm.sendrecv([], [(owner, indices), (owner, part)])
            if into is not None:
                into[indices] = part


def _owners(comm: Communicator, used: Array) -> Array:
    """Each row has a judge, which hears who uses it and picks one of them, in rotation."""
    if comm.size == 1:
        return np.zeros_like(used)
    judges = used % comm.size
    order, route = np.argsort(judges, kind="stable"), AllToAllPlan(comm, judges)
    claims = route.forward(used[order])
    claimants = route.senders[np.argsort(claims, kind="stable")]
    rows, row_of_claim, counts = np.unique(claims, return_inverse=True, return_counts=True)
    chosen = claimants[counts.cumsum() - counts + rows // comm.size % counts]
    owners = np.empty_like(used)
    owners[order] = route.back(chosen[row_of_claim])
    return owners
