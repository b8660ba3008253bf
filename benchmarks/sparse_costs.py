"""The formulas of docs/sparse.md for memory and traffic. Run alone, it prints their prediction."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln.distributed.partition import default_grid

RANK = 16
_ROW_BYTES = 8 * RANK


class Costs(NamedTuple):
    """Bytes on one rank."""

    held_while_iterating: float
    peak: float
    sent_once: float
    sent_in_each_iteration: float


def costs(entries: float, used: np.ndarray, occurring: np.ndarray, ranks: int) -> Costs:
    """For each mode, `used` counts this rank's rows and `occurring` the non-empty slices."""
    modes, ghosts = len(used), used - occurring / ranks
    entry_bytes = entries * (4 * modes + 8)
    sorted_bytes = entries * modes * (4 * modes + 4)
    row_bytes = _ROW_BYTES * (used.sum() + used.max())
    held = sorted_bytes + row_bytes + 16 * used.sum() + 8 * ghosts.sum()
    preparing = sorted_bytes + 2 * entry_bytes + 48 * used.sum()
    exchanging = held + _ROW_BYTES * max(used.max(), 2 * ghosts.max())
    return Costs(
        held_while_iterating=held,
        peak=max(preparing, exchanging),
        sent_once=(entry_bytes + 16 * used.sum()) * (1 - 1 / ranks) + 8 * ghosts.sum(),
        sent_in_each_iteration=2 * _ROW_BYTES * ghosts.sum(),
    )


def uniform_costs(shape: tuple[int, ...], nnz: int, ranks: int) -> Costs:
    """For uniformly random entries, which use more rows than skewed ones do."""
    sizes = np.array(shape)
    layers = sizes / default_grid(shape, ranks)
    return costs(nnz / ranks, _rows_hit(layers, nnz / ranks), _rows_hit(sizes, nnz), ranks)


def _rows_hit(rows: np.ndarray, entries: float) -> np.ndarray:
    return rows * (1 - np.exp(-entries / rows))


def print_table(columns: dict[str, Costs]) -> None:
    print(f"| MB on a rank | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, *cells in zip(Costs._fields, *columns.values(), strict=True):
        heading = name.replace("_", " ").capitalize()
        print(f"| {heading} | {' | '.join(f'{cell / 1e6:,.1f}' for cell in cells)} |")


if __name__ == "__main__":
    shapes = [(300_000, 100_000, 1_000_000), (5_000_000, 2_000_000, 2_000_000)]
    print_table({str(shape): uniform_costs(shape, 10**9, 64) for shape in shapes})
