"""An all-to-all exchange that is worked out once, and can then be used in either direction."""

from __future__ import annotations

import numpy as np

from tensorkiln.distributed.team import Parcel, Team
from tensorkiln.tensor.dtypes import Array


class Route:
    """Items leave in the order of their destinations, and arrive in that of their senders."""

    def __init__(self, team: Team, destinations: Array) -> None:
        self._team = team
        self.sent = np.bincount(destinations, minlength=team.size)
        self.received = np.array(team.swap(self.sent.tolist()))

    @property
    def senders(self) -> Array:
        """The rank that each arriving item comes from."""
        return np.repeat(np.arange(self._team.size), self.received)

    def forward(self, items: Array, into: Array | None = None) -> Array:
        return self._carry(items, self.sent, self.received, into)

    def back(self, replies: Array) -> Array:
        """Takes a reply to each item that arrives, and gives the reply to each that leaves."""
        return self._carry(replies, self.received, self.sent, None)

    def _carry(self, items: Array, leaving: Array, arriving: Array, into: Array | None) -> Array:
        if into is None:
            into = np.empty((arriving.sum(), *items.shape[1:]), items.dtype)
        self._team.transfer(by_rank(np.ascontiguousarray(items), leaving), by_rank(into, arriving))
        return into


def by_rank(items: Array, counts: Array) -> list[Parcel]:
    """Cut into a run for each rank that has any."""
    ends = np.cumsum(counts)
    return [(int(it), items[ends[it] - counts[it] : ends[it]]) for it in np.flatnonzero(counts)]
