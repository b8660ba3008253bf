"""Which rank holds which nonzeros of a sparse tensor, and which rows of its factors, as in SPLATT.

Loading gives each rank a *share*: a range of the file's entries. Factoring then moves them into the
medium-grained decomposition: each mode is cut into layers with about equally many nonzeros, and
each rank takes one cell of that grid. Of the ranks whose nonzeros use a row of a factor, one owns
it and the others hold a *ghost* copy. A row that only one rank uses is never sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.distributed.communicator import AllToAllPlan, Communicator, split_by_rank
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, from_checked, index_dtype

_SAMPLED_ENTRIES = 2**15  # over all ranks, to choose the layers' boundaries


def share_of(rank: int, ranks: int, nnz: int) -> range:
    """Equal ranges for ranks 1, 2 and so on, and the remainder for rank 0."""
    each = nnz // ranks
    return range((rank - 1) * each, rank * each) if rank else range((ranks - 1) * each, nnz)


def owners_of(entries: range, ranks: int, nnz: int) -> Iterator[tuple[int, range]]:
    """Each rank whose share overlaps these entries, with the overlap."""
    each, start = nnz // ranks, entries.start
    while start < entries.stop:
        rank = start // each + 1 if start < (ranks - 1) * each else 0
        owned = range(start, min(entries.stop, share_of(rank, ranks, nnz).stop))
        yield rank, owned
        start = owned.stop


def within(part: range, whole: range) -> slice:
    """The slice for `part` in an array that holds the entries `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


def default_grid(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    """A cut makes ranks share the rows of all other modes, so the longest modes are cut."""
    grid = [1] * len(shape)
    for factor in sorted(_prime_factors(ranks), reverse=True):
        longest = max(range(len(shape)), key=lambda mode: shape[mode] / grid[mode])
        grid[longest] *= factor
    return tuple(grid)


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            number //= factor
            yield factor


def distribute_nonzeros(
    tensor: SparseTensor, grid: Sequence[int], comm: Communicator
) -> SparseTensor:
    """Exchange the nonzeros, and return this rank's cell. The tensor must not be empty."""
    boundaries = _layer_boundaries(tensor, grid, comm)
    with comm.fail_together():
        cells = np.zeros(tensor.nnz, np.min_scalar_type(comm.size))
        for indices, layers, starts in zip(tensor.indices, grid, boundaries, strict=True):
            if layers > 1:
                layer = np.searchsorted(starts.astype(indices.dtype), indices, side="right")
                cells = cells * layers + layer.astype(cells.dtype)
        order = np.argsort(cells, kind="stable")
    plan = AllToAllPlan(comm, cells)
    value_dtype = np.result_type(*comm.allgather(tensor.values.dtype))
    with comm.fail_together():
        indices = np.empty((tensor.ndim, plan.recv_counts.sum()), index_dtype(tensor.shape))
        values = np.empty(plan.recv_counts.sum(), value_dtype)
    for source, into in zip([*tensor.indices, tensor.values], [*indices, values], strict=True):
        with comm.fail_together():
            outgoing = source[order].astype(into.dtype, copy=False)
        plan.forward(outgoing, into)
    return from_checked(indices, values, tensor.shape, comm.size)


def _layer_boundaries(tensor: SparseTensor, grid: Sequence[int], comm: Communicator) -> list[Array]:
    """For each mode, the first index of every layer but the first."""
    stride = max(1, sum(comm.allgather(tensor.nnz)) // _SAMPLED_ENTRIES)
    sample = np.sort(np.hstack(comm.allgather(tensor.indices[:, ::stride].astype(np.int64))))
    pairs = zip(sample, grid, strict=True)
    return [indices[np.arange(1, layers) * len(indices) // layers] for indices, layers in pairs]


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
