"""Memory that runs no longer need goes back, and steady runs keep theirs. The clock is a mock."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from onnx_models import model

import tensorkiln as tk
from tensorkiln.backends.cpu import host
from tensorkiln.runtime import frame_pool

LARGE = 2**20  # elements
IN_THE_ARENA = "(float[n] x) => (y) { c = CumSum(x, zero) y = ReduceMax(c) }"
IN_A_BLOCK = """(float[n] x) => (y) { s = ReduceSum(x) i = Cast<to = 7>(s) e = Expand(one, i)
    c = CumSum(e, zero) y = ReduceMax(c) }"""


class Subject:
    def __init__(self, text=IN_THE_ARENA, backend="cpu"):
        self.program = tk.compile(model(text, zero=0, one=np.float32(1)), backend)
        self.pool = self.program._compiled.default.runner._frames

    def run(self, count=LARGE):
        assert self.program.run({"x": np.ones(count, np.float32)})["y"] == count

    def run_at_once(self, count, monkeypatch):
        """All the runs have taken their frames before any puts one back."""
        barrier, put_back = threading.Barrier(count), self.pool.put_back
        with monkeypatch.context() as patch:
            patch.setattr(self.pool, "put_back", lambda it: (barrier.wait(60), put_back(it)))
            inputs = {"x": np.ones(LARGE, np.float32)}
            for run in [self.program.run_async(inputs) for _ in range(count)]:
                assert run.wait()["y"] == LARGE

    @property
    def arenas(self):
        """The memory held, in those of a large run."""
        return sum(frame.nbytes for frame in self.pool.idle) // (4 * LARGE)

    def comes_to_hold_nothing(self):
        pauses = (time.sleep(0.01) for _ in range(6000))
        return any(self.arenas == 0 for _ in pauses)


@pytest.fixture
def clock(monkeypatch):
    """It stands still, and no thread sweeps."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(frame_pool, "time", clock)
    monkeypatch.setattr(frame_pool, "start_thread", lambda _: False)
    monkeypatch.setattr(frame_pool, "_sweeper", frame_pool._Sweeper())
    return clock


@pytest.fixture
def allocations(monkeypatch):
    made, allocate = [], host.allocate_block
    monkeypatch.setattr(host, "allocate_block", lambda n: made.append(n) or allocate(n))
    return made


def test_one_burst_leaves_one_arena(clock, monkeypatch):
    subject = Subject()
    subject.run()
    subject.run_at_once(8, monkeypatch)
    assert subject.arenas <= 2


def test_steady_bursts_keep_their_arenas_until_they_end(clock, allocations, monkeypatch):
    subject = Subject()
    for burst in range(8):
        clock.now += 0.4
        if burst == 2:
            allocations.clear()
        subject.run_at_once(4, monkeypatch)
    assert (subject.arenas, allocations) == (4, [])
    for _ in range(5):
        clock.now += 0.4
        subject.run()
    assert (subject.arenas, allocations) == (1, [])


@pytest.mark.parametrize("text", [IN_THE_ARENA, IN_A_BLOCK])
def test_runs_of_mixed_sizes_allocate_nothing(text, clock, allocations):
    subject = Subject(text)
    subject.run()
    allocations.clear()
    for count in [10, LARGE] * 8:
        clock.now += 0.3
        subject.run(count)
    assert allocations == []


def shrinks_after_a_large_run(subject, clock):
    subject.run()
    assert subject.arenas >= 1
    for _ in range(8):
        clock.now += 0.4
        subject.run(10)
    assert subject.arenas == 0
    subject.run()


@pytest.mark.parametrize("text", [IN_THE_ARENA, IN_A_BLOCK])
def test_one_large_run_among_small_ones(text, clock):
    shrinks_after_a_large_run(Subject(text), clock)


def test_one_large_run_among_small_ones_on_a_device(gpu, clock):
    shrinks_after_a_large_run(Subject(IN_A_BLOCK, gpu), clock)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_idle_program_holds_nothing_also_after_a_fork(monkeypatch):
    monkeypatch.setattr(frame_pool, "IDLE_SECONDS", 0.05)
    subject = Subject()
    subject.run()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)
            subject.run()
            os._exit(0 if subject.comes_to_hold_nothing() else 2)
        finally:
            os._exit(1)
    assert subject.comes_to_hold_nothing()
    assert subject.program.explain().arena_bytes >= 4 * LARGE
    assert os.waitpid(child, 0)[1] == 0
    subject.run()
