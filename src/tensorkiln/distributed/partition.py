"""Moving a tensor's entries onto a grid of ranks.

Each mode is cut into layers with about equally many entries, and a rank takes one cell. It then
needs only rows of its own layers, and entries at the same place have met.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.distributed.communicator import AllToAllPlan, Communicator
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, from_checked, index_dtype

_SAMPLED_ENTRIES = 2**15  # about so many, of all ranks together, place the cuts


def share_of(rank: int, ranks: int, nnz: int) -> range:
    each = nnz // ranks
    return range((rank - 1) * each, rank * each) if rank else range((ranks - 1) * each, nnz)


def owners_of(entries: range, ranks: int, nnz: int) -> Iterator[tuple[int, range]]:
    """Each rank whose share has some of these entries, and which those are."""
    each, start = nnz // ranks, entries.start
    while start < entries.stop:
        rank = start // each + 1 if start < (ranks - 1) * each else 0
        taken = range(start, min(entries.stop, share_of(rank, ranks, nnz).stop))
        yield rank, taken
        start = taken.stop


def within(part: range, whole: range) -> slice:
    """Where some entries lie in an array that holds a longer run of them."""
    return slice(part.start - whole.start, part.stop - whole.start)


def default_grid(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    """A cut makes ranks share the rows of every other mode, so the longest layers are cut."""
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
    """This rank's cell, out of the entries of all ranks. There must be some."""
    cuts = _cuts(tensor, grid, comm)
    with comm.fail_together():
        cells = np.zeros(tensor.nnz, np.min_scalar_type(comm.size))
        for indices, layers, places in zip(tensor.indices, grid, cuts, strict=True):
            if layers > 1:
                layer = np.searchsorted(places.astype(indices.dtype), indices, side="right")
                cells = cells * layers + layer.astype(cells.dtype)
        order = np.argsort(cells, kind="stable")
    route = AllToAllPlan(comm, cells)
    value_dtype = np.result_type(*comm.allgather(tensor.values.dtype))
    with comm.fail_together():
        indices = np.empty((tensor.ndim, route.received.sum()), index_dtype(tensor.shape))
        values = np.empty(route.received.sum(), value_dtype)
    for given, into in zip([*tensor.indices, tensor.values], [*indices, values], strict=True):
        with comm.fail_together():
            leaving = given[order].astype(into.dtype, copy=False)
        route.forward(leaving, into)
    return from_checked(indices, values, tensor.shape, comm.size)


def _cuts(tensor: SparseTensor, grid: Sequence[int], comm: Communicator) -> list[Array]:
    """For each mode, the first index of every layer but the first."""
    stride = max(1, sum(comm.allgather(tensor.nnz)) // _SAMPLED_ENTRIES)
    sample = np.sort(np.hstack(comm.allgather(tensor.indices[:, ::stride].astype(np.int64))))
    pairs = zip(sample, grid, strict=True)
    return [indices[np.arange(1, layers) * len(indices) // layers] for indices, layers in pairs]
