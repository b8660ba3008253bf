"""The pool runs each task once, whatever the threads, the callers and the direction."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native import random

import tensorkiln as tk
from tensorkiln.backends.cpu.llvm import I64
from tensorkiln.backends.cpu.llvm.atomics import Atomic
from tensorkiln.backends.cpu.threadpool.launcher import Job, compiled_kernel
from tensorkiln.backends.cpu.threadpool.work_stealing import MAX_SHARED_TASKS


def count_calls(task):
    Atomic(task.array("calls").offset(I64, task.number)).subtract(task.f.integer(-1))


@pytest.mark.parametrize("threads", [1, 2, 7, 33])
def test_callers_that_share_the_pool_get_each_task_run_once(threads):
    kernel = compiled_kernel(count_calls)

    def calls_of(tasks):
        calls = np.zeros(tasks + 1, np.int64)
        kernel(Job(tasks, 10**7, threads), calls=calls)
        return calls.tolist()

    counts = [0, 1, 2, 3, 31, 32, 33, 34, 100, 5000] * 5
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(calls_of, counts)) == [[1] * n + [0] for n in counts]


@pytest.mark.parametrize("threads", [1, 5])
def test_rounds_that_run_their_tasks_backwards_run_them_all(threads):
    def halve_five_times(x):
        return tk.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]

    halved, x = tk.jit(halve_five_times, threads=threads), random((1001, 997))
    with ThreadPoolExecutor(2) as callers:
        for result in callers.map(halved, [x] * 4):
            np.testing.assert_array_equal(result, x / 32)


def test_more_tasks_than_a_queue_can_count():
    calls = np.zeros(MAX_SHARED_TASKS + 6, np.int64)
    compiled_kernel(count_calls)(Job(len(calls), 10**9, 2), calls=calls)
    assert (calls == 1).all()
