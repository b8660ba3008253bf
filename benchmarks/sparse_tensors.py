"""Seeded, skewed sparse tensors. In each mode the k-th most popular index has weight 1 / k."""

from __future__ import annotations

import numpy as np

import tensorkiln as tk

SHAPES = {3: (30_000, 10_000, 100_000), 4: (20_000, 10_000, 50_000, 500)}


def skewed_tensor(shape: tuple[int, ...], nnz: int, seed: int = 1) -> tk.sparse.SparseTensor:
    """Its entries are at distinct places and in no order, with values from 0.5 to 1.5."""
    rng = np.random.default_rng(seed)
    labels = [np.argsort(rng.random(size), kind="stable") for size in shape]
    cells = np.empty(0, np.int64)
    while len(cells) < nnz:
        batch = max(2 * (nnz - len(cells)), nnz // 4, 1024)
        drawn = [label[_popularities(len(label), rng.random(batch))] for label in labels]
        cells = np.concatenate([cells, np.ravel_multi_index(drawn, shape)])
        _, first_seen = np.unique(cells, return_index=True)
        cells = cells[np.sort(first_seen)[:nnz]]
    values = (500_000 + np.floor(rng.random(nnz) * 1e6)) / 1e6
    return tk.sparse.SparseTensor(np.unravel_index(cells, shape), values)


def _popularities(size: int, uniform: np.ndarray) -> np.ndarray:
    totals = np.cumsum(1 / np.arange(1, size + 1))
    return np.searchsorted(totals / totals[-1], uniform, side="right")
