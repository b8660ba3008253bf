"""The formulas of docs/sparse.md, for tensors whose rows on each rank can be told beforehand."""

import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ranks import on_ranks

import tensorkiln as tk

FORMULAS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sparse_costs.py"))
RANK, RANKS = FORMULAS["RANK"], 4
UNIFORM = {
    "mostly entries": ((2000, 1000, 1200), 600_000),
    "mostly rows": ((100_000, 40_000, 5000), 200_000),
}


def measure(comm, tensor):
    """Held, peak, sent once and sent in each iteration, without the factors of the result."""
    sent, marks = [], []

    class Counting(type(comm)):
        def Isend(self, buffer, dest):
            sent.append(buffer.nbytes)
            return super().Isend(buffer, dest)

    def mark(iteration):
        marks.append((sum(sent), *tracemalloc.get_traced_memory()))

    tracemalloc.start()
    tk.sparse.cpd(tensor, RANK, max_iters=2, tol=0, comm=Counting(comm), progress=mark)
    tracemalloc.stop()
    (sent_first, _, _), (sent_second, held, peak) = marks
    result, each = 8 * RANK * sum(tensor.shape), sent_second - sent_first
    return held - result, peak - result, sent_first - each, each


def measure_all(comm):
    rng = np.random.default_rng(comm.Get_rank())
    diagonal = np.tile(np.arange(100) + 100 * comm.Get_rank(), (3, 1))
    tensors = {"diagonal": tk.sparse.SparseTensor(diagonal, rng.random(100), (400,) * 3)}
    for name, (shape, nnz) in UNIFORM.items():
        indices = rng.integers(0, shape, (nnz // RANKS, 3)).T
        tensors[name] = tk.sparse.SparseTensor(indices, rng.random(nnz // RANKS), shape)
    return {name: measure(comm, tensor) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def measured():
    everyones = on_ranks(RANKS, measure_all)
    return {name: np.mean([it[name] for it in everyones], axis=0) for name in everyones[0]}


@pytest.mark.parametrize("name", UNIFORM)
def test_memory_and_traffic_follow_the_formulas(name, measured):
    predicted = FORMULAS["uniform_costs"](*UNIFORM[name], RANKS)
    np.testing.assert_allclose(measured[name], predicted, rtol=0.02)


def test_a_row_that_one_rank_uses_is_never_sent(measured):
    *_, sent_in_each_iteration = measured["diagonal"]
    assert sent_in_each_iteration == 0
