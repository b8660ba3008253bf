"""Random functions of a batch. Threads stand in for ranks here, so that many can be tried."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.distributed.data_parallel import shard_batch
from tensorkiln.operators.collectives import GROUPS
from tensorkiln.operators.evaluator import Evaluator

MOVES = [
    lambda a, b, axis: a * b,
    lambda a, b, axis: ops.sin(a) - b.mean(),
    lambda a, b, axis: a.transpose(),
    lambda a, b, axis: ops.moveaxis(a, axis, 0),
    lambda a, b, axis: a.reshape(-1),
    lambda a, b, axis: a.reshape(-1, 2),
    lambda a, b, axis: a.reshape(2, -1),
    lambda a, b, axis: a.reshape(b.shape),
    lambda a, b, axis: ops.ones_like(a).cumsum(axis),
    lambda a, b, axis: a.mean(axis),
    lambda a, b, axis: a.max(axis, keepdims=True),
    lambda a, b, axis: ops.tanh(a).prod(axis),
    lambda a, b, axis: ops.softmax(a, axis),
    lambda a, b, axis: ops.flip(a, axis),
    lambda a, b, axis: ops.sort(a, axis),
    lambda a, b, axis: ops.repeat(a, 2, axis),
    lambda a, b, axis: ops.tile(a, 2),
    lambda a, b, axis: ops.concatenate([a, b], axis),
    lambda a, b, axis: ops.stack([a, b], axis),
    lambda a, b, axis: a.transpose() @ b,
    lambda a, b, axis: a[..., 1] / a.shape[axis],
    lambda a, b, axis: ops.take(a, (b > 0).astype(int), axis),
    lambda a, b, axis: ops.take_along_axis(a, (b > 0).astype(int), axis),
    lambda a, b, axis: ops.ones(2).at[(a > 0).astype(int)].add(b),
]


class ThreadRanks:
    def __init__(self, count):
        self.barrier, self.parts = threading.Barrier(count, timeout=30), {}

    def all_reduce(self, x, combine, label):
        self.parts[threading.get_ident()] = x
        self.barrier.wait()
        combined = getattr(np, combine)(list(self.parts.values()), axis=0)
        self.barrier.wait()
        return combined


def random_step(seed):
    def loss(w, x):
        rng, values = np.random.default_rng(seed), [x, x * w]
        for _ in range(4):
            a, b = values[-1], values[rng.integers(len(values))]
            values.append(MOVES[rng.integers(len(MOVES))](a, b, int(rng.integers(max(a.ndim, 1)))))
        return ops.sin(values[-1]).sum()

    return tk.jit(tk.value_and_grad(loss), free={"x": {0: "batch"}})


def test_a_random_function_is_refused_or_gives_the_whole_batchs_result():
    rng, agreed = np.random.default_rng(0), 0
    w, x = rng.normal(size=(2, 4)), rng.normal(size=(10, 2, 4))
    for seed in range(250):
        try:
            graph = random_step(seed).graph(w, x)
            expected, own = Evaluator().run(graph, [w, x], {}), shard_batch(graph.copy(), group=1)
        except tk.Error:
            continue
        with patch.dict(GROUPS, {1: ThreadRanks(2)}), ThreadPoolExecutor(2) as ranks:
            runs = [ranks.submit(Evaluator().run, own, [w, part], {}) for part in (x[:3], x[3:])]
            for run in runs:
                for result, wanted in zip(run.result(), expected, strict=True):
                    np.testing.assert_allclose(result, wanted, 1e-9, 1e-9, err_msg=f"seed {seed}")
        agreed += 1
    assert agreed > 40
