"""Measure MTTKRP and CP-ALS beside NumPy and pyttb, and print a table in Markdown."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import print_headings, print_row

import tensorkiln as tk

SHAPES = {3: (30_000, 10_000, 100_000), 4: (20_000, 10_000, 50_000, 500)}


def skewed_tensor(shape: tuple[int, ...], nnz: int, seed: int = 1) -> tk.sparse.SparseTensor:
    """Distinct entries in random order. In each mode, the k-th commonest index has weight 1 / k."""
    rng = np.random.default_rng(seed)
    labels = [np.argsort(rng.random(size), kind="stable") for size in shape]
    cells = np.empty(0, np.int64)
    while len(cells) < nnz:
        batch = max(2 * (nnz - len(cells)), nnz // 4, 1024)
        drawn = [label[_zipf(len(label), rng.random(batch))] for label in labels]
        cells = np.concatenate([cells, np.ravel_multi_index(drawn, shape)])
        _, first_seen = np.unique(cells, return_index=True)
        cells = cells[np.sort(first_seen)[:nnz]]
    values = (500_000 + np.floor(rng.random(nnz) * 1e6)) / 1e6
    return tk.sparse.SparseTensor(np.unravel_index(cells, shape), values)


def _zipf(size: int, uniform: np.ndarray) -> np.ndarray:
    totals = np.cumsum(1 / np.arange(1, size + 1))
    return np.searchsorted(totals / totals[-1], uniform, side="right")


class Case(NamedTuple):
    modes: int = 3
    nnz: int = 5_000_000
    rank: int = 16
    dtype: str = "float64"


CASES = {
    "default": Case(),
    "float32": Case(dtype="float32"),
    "rank-32": Case(rank=32),
    "4-modes": Case(modes=4),
    "10x": Case(nnz=50_000_000),
}
_HEADINGS = (
    *("Case", "NumPy, s", "pyttb, s", "MTTKRP, ms", "Over NumPy", "Over pyttb"),
    *("ALS iteration, ms", "Over NumPy", "Preparing, s", "Error"),
)
_ROUNDS = 9


def numpy_mttkrp(tensor: tk.sparse.SparseTensor, factors: list[np.ndarray]) -> Callable:
    """NumPy at its best: indices and contiguous columns are made before the clock starts."""
    indices, values = tensor.indices.astype(np.intp), tensor.values.astype(factors[0].dtype)
    columns = [factor.T.copy() for factor in factors]

    def column(mode: int, number: int) -> np.ndarray:
        product = values
        for other in set(range(tensor.ndim)) - {mode}:
            product = product * columns[other][number][indices[other]]
        return np.bincount(indices[mode], product, tensor.shape[mode])

    return lambda mode: np.stack([column(mode, it) for it in range(len(columns[0]))], axis=1)


def pyttb_mttkrp(tensor: tk.sparse.SparseTensor, factors: list[np.ndarray]) -> Callable:
    import pyttb

    theirs = pyttb.sptensor(tensor.indices.T.astype(np.intp), tensor.values[:, None], tensor.shape)
    return lambda mode: theirs.mttkrp(factors, mode)


def all_modes(mttkrp: Callable, modes: int) -> tuple[float, list[np.ndarray]]:
    started = time.perf_counter()
    results = [mttkrp(mode) for mode in range(modes)]
    return time.perf_counter() - started, results


def measure(case: Case, path: Path, threads: int, with_pyttb: bool) -> list[str]:
    """The preparation time is how much longer the first calls take, compiling included."""
    tensor, rng = tk.sparse.load(path), np.random.default_rng(0)
    factors = [rng.random((size, case.rank), case.dtype) for size in tensor.shape]

    def ours(mode: int) -> np.ndarray:
        return tk.sparse.mttkrp(tensor, factors, mode, threads)

    first, results = all_modes(ours, case.modes)
    mttkrp = statistics.median(all_modes(ours, case.modes)[0] for _ in range(_ROUNDS))
    steps: list[tk.sparse.Iteration] = []
    tk.sparse.cpd(
        tensor, case.rank, None, _ROUNDS, 0, threads, dtype=case.dtype, progress=steps.append
    )
    iteration = statistics.median(step.seconds for step in steps)
    numpy, expected = all_modes(numpy_mttkrp(tensor, factors), case.modes)
    pyttb = all_modes(pyttb_mttkrp(tensor, factors), case.modes)[0] if with_pyttb else None
    error = max(abs(a - b).max() / abs(b).max() for a, b in zip(results, expected, strict=True))
    return [
        f"{numpy:.1f}",
        f"{pyttb:.1f}" if pyttb else "-",
        f"{mttkrp * 1e3:.0f}",
        f"{numpy / mttkrp:.0f}x",
        f"{pyttb / mttkrp:.0f}x" if pyttb else "-",
        f"{iteration * 1e3:.0f}",
        f"{numpy / iteration:.0f}x",
        f"{first - mttkrp:.2f}",
        f"{error:.0e}",
    ]


def tensor_file(case: Case, folder: Path) -> Path:
    path = folder / f"skewed-{case.modes}-{case.nnz}.bin"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        tk.sparse.save(skewed_tensor(SHAPES[case.modes], case.nnz), path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the tensors are made and kept: 1.2 GB")
    parser.add_argument("cases", nargs="*", help=f"by default all: {' '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-pyttb", action="store_true", help="it takes most of the time")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}")
    print_headings(_HEADINGS)
    for name in arguments.cases or CASES:
        path = tensor_file(CASES[name], arguments.folder)
        cells = measure(CASES[name], path, arguments.threads, not arguments.no_pyttb)
        print_row([name, *cells])


if __name__ == "__main__":
    main()
