"""Moving a tensor's entries onto a grid of ranks.

Each mode is cut into layers with about equally many entries, and a rank takes one cell. It then
needs only rows of its own layers, and entries at the same place have met.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.distributed.routes import Route
from tensorkiln.distributed.team import Team
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, adopted, index_dtype

_SAMPLED_ENTRIES = 2**15  # about so many, of all ranks together, place the cuts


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


def own_cell(tensor: SparseTensor, grid: Sequence[int], team: Team) -> SparseTensor:
    """This rank's cell, out of the entries of all ranks. There must be some."""
    cuts = _cuts(tensor, grid, team)
    with team.together():
        cells = np.zeros(tensor.nnz, np.min_scalar_type(team.size))
        for indices, layers, places in zip(tensor.indices, grid, cuts, strict=True):
            if layers > 1:
                layer = np.searchsorted(places.astype(indices.dtype), indices, side="right")
                cells = cells * layers + layer.astype(cells.dtype)
        order = np.argsort(cells, kind="stable")
    route = Route(team, cells)
    value_dtype = np.result_type(*team.gather(tensor.values.dtype))
    with team.together():
        indices = np.empty((tensor.ndim, route.received.sum()), index_dtype(tensor.shape))
        values = np.empty(route.received.sum(), value_dtype)
    for given, into in zip([*tensor.indices, tensor.values], [*indices, values], strict=True):
        with team.together():
            leaving = given[order].astype(into.dtype, copy=False)
        route.forward(leaving, into)
    return adopted(indices, values, tensor.shape, team.size)


def _cuts(tensor: SparseTensor, grid: Sequence[int], team: Team) -> list[Array]:
    """For each mode, the first index of every layer but the first."""
    stride = max(1, sum(team.gather(tensor.nnz)) // _SAMPLED_ENTRIES)
    sample = np.sort(np.hstack(team.gather(tensor.indices[:, ::stride].astype(np.int64))))
    pairs = zip(sample, grid, strict=True)
    return [indices[np.arange(1, layers) * len(indices) // layers] for indices, layers in pairs]
