"""An exception at any point of a run leaves the program, the workers and every lock usable."""

import contextlib
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.backends.cpu import host
from tensorkiln.backends.cpu.threadpool import workers
from tensorkiln.frontend.scopes import ACTIVE
from tensorkiln.runtime import frame_pool

PACKAGE = str(Path(tk.__file__).parent)


def interrupted(work, point, files=PACKAGE, by="opcode"):
    """Raises at that instruction or line of these files. False if the work ends before it."""
    passed = itertools.count()

    def step(frame, event, _):
        if event == by and next(passed) == point:
            raise KeyboardInterrupt
        return step

    def enter(frame, *_):
        if frame.f_code.co_filename.startswith(files):
            frame.f_trace_opcodes = True
            return step
        return None

    previous = sys.gettrace()
    sys.settrace(enter)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def at_every_point(prepare, work, verify, stride=1, **where):
    for point in itertools.count(0, stride):
        subject = prepare()
        was_interrupted = interrupted(lambda: work(subject), point, **where)  # noqa: B023
        verify(subject)
        if not was_interrupted:
            assert point > 10 * stride
            return


# It has an arena, scratch memory, a block that grows and keeps its contents, a step in NumPy and a
# lookup that can fail.
EVERYTHING = """(float[n, 40] x, int64 rounds, int64[1] i) => (stack, y, z) {
    p = MatMul(x, w)  c = CumSum(p, zero)  y = Gather(c, i)
    stack = Loop(rounds, "") <body = b (int64 k, bool go) => (bool on, float[n, 40] item) {
        on = Identity(go)  f = Cast<to = 1>(k)  item = Add(c, f) }>
    square = Slice(c, origin, corner)  IN_NUMPY }"""


def feeds(rows, rounds):
    return {"x": floats(rows, 40), "rounds": np.array(rounds), "i": np.array([rows - 1])}


def everything(backend="cpu", **options):
    stored = {"w": floats(40, 40), "zero": 0, "origin": [0, 0], "corner": [2, 2]}
    by_text = "text = Cast<to = 8>(square)  z = Cast<to = 1>(text)"
    text = EVERYTHING.replace("IN_NUMPY", by_text if backend == "cpu" else "z = Det(square)")
    return tk.compile(model(text, **stored), backend, **options)


def sweep_a_growing_run(program, **where):
    small, large = feeds(3, 1), feeds(60, 2)
    expected = [program.run(small), program.run(large)]
    frames = program._compiled.default.runner._frames

    def prepare():
        frames.idle.clear()
        program.run(small)

    def verify(_):
        np.testing.assert_equal([program.run(small), program.run(large)], expected)

    at_every_point(prepare, lambda _: program.run(large), verify, **where)


@pytest.fixture
def every_run_trims(monkeypatch):
    monkeypatch.setattr(frame_pool, "SMALL_BYTES", 0)
    monkeypatch.setattr(frame_pool, "IDLE_SECONDS", 0)
    monkeypatch.setattr(frame_pool.FramePool, "sweep", lambda _: None)


def test_a_run_that_grows_its_memory():
    sweep_a_growing_run(everything(threads=2), files=(f"{PACKAGE}/runtime", host.__file__))


@pytest.mark.usefixtures("every_run_trims")
def test_a_run_from_its_checks_to_its_trim():
    sweep_a_growing_run(everything(threads=2), by="line", stride=3)


@pytest.mark.usefixtures("every_run_trims")
def test_a_run_on_a_device(gpu):
    sweep_a_growing_run(everything(gpu), files=f"{PACKAGE}/backends", by="line", stride=61)


def test_a_jit_call_with_other_sizes():
    function = tk.jit(lambda x: np.cumsum(x).max(), free={"x": 0})
    small, large = np.ones(10), np.ones(1000)
    function(large)

    def verify(_):
        assert (function(small), function(large)) == (10, 1000)

    at_every_point(lambda: function(small), lambda _: function(large), verify)


def test_donated_state_is_whole_or_else_is_named_and_refused():
    @tk.jit(donate_argnums=(0, 1))
    def step(a, b):
        a = a.at[0].add(1)
        return a, b.at[0].set(np.sort(a)[-1])  # Python runs between the writes

    def work(state):
        try:
            step(*state)
        except KeyboardInterrupt as interrupt:
            notes[:] = getattr(interrupt, "__notes__", ())
            raise

    def verify(state):
        if notes:
            with pytest.raises(tk.InputError, match="'a', 'b' half written"):
                step(*state)
            refusals.append(notes.pop())
        else:
            assert state[0][0] == state[1][0]
            step(*state)

    notes, refusals = [], []
    step(np.zeros(2), np.zeros(2))
    at_every_point(lambda: (np.zeros(2), np.zeros(2)), work, verify)
    assert refusals


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_tracing_leaves_no_scope_active():
    """If one were, every later call would run as plain Python."""

    def verify(function):
        assert ACTIVE.get() is None
        assert function(1.0) == -1

    files = (f"{PACKAGE}/frontend/scopes", contextlib.__file__)
    at_every_point(
        lambda: tk.jit(lambda x: -x), lambda it: it(1.0), verify, 3, files=files, by="line"
    )
    gc.collect()  # an abandoned `with` complains that its context is gone


def test_the_run_that_compiles_a_variant():
    text = "(float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    fresh, x = pickle.dumps(tk.compile(model(text))), np.ones((2, 3), np.float32)

    def run(program):
        assert program.run({"x": x, "axes": [1]})["y"].tolist() == [3, 3]

    files = (f"{PACKAGE}/api", f"{PACKAGE}/driver")
    at_every_point(lambda: pickle.loads(fresh), run, run, 11, files=files, by="line")


def test_a_sparse_product():
    tensor = tk.sparse.SparseTensor([[0, 1, 1], [2, 0, 1]], [1.0, 2.0, 3.0])
    factors = [None, np.ones((3, 2))]

    def run(_):
        assert tk.sparse.mttkrp(tensor, factors, 0).tolist() == [[1, 1], [5, 5]]

    run(None)
    at_every_point(lambda: None, run, run, by="line")


def test_starting_waiting_for_and_cancelling_a_run():
    program, runs = tk.compile(model("(float[2] x) => (y) { y = Neg(x) }")), []
    inputs = {"x": np.float32([1, 2])}

    def work(_):
        runs.append(program.run_async(inputs))
        runs[-1].wait()
        runs[-1].cancel()

    def verify(_):
        while runs:
            assert runs.pop().wait(60)["y"].tolist() == [-1, -2]
        assert program.run_async(inputs).wait(60)["y"].tolist() == [-1, -2]

    files = (f"{PACKAGE}/driver/async_run", f"{PACKAGE}/runtime", host.__file__)
    at_every_point(lambda: None, work, verify, files=files)


class CountedWorkers(workers.ThreadPool):
    """Workers that serve by noting who they are. Once `is_over`, they end."""

    def __init__(self):
        super().__init__(self.note)
        self.served, self.servers, self.is_over = SimpleQueue(), set(), False

    def note(self, _, number):
        if self.is_over:
            raise SystemExit
        self.servers.add(threading.get_ident())
        self._words[workers.awake_word(number)] = 0
        self.served.put(None)

    def wake_and_wait(self):
        self.wake(2)
        self.served.get(timeout=60)
        return self


@pytest.mark.parametrize("prepare", [CountedWorkers, lambda: CountedWorkers().wake_and_wait()])
def test_starting_and_waking_a_worker(prepare):
    """None is left marked as awake while it sleeps, and none gets a twin."""

    def verify(pool):
        assert len(pool.wake_and_wait().servers) == 1
        pool.is_over = True
        pool._wakeups[1].put(None)

    at_every_point(prepare, lambda pool: pool.wake(2), verify)


def compile_anew():
    program = tk.compile(model("(float[2] x) => (y) { y = Neg(x) }"), cache=False)
    return program.run({"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]


@contextlib.contextmanager
def inside_llvms_lock(callback):
    callbacks = (callback, lambda: None)
    llvm.ffi.register_lock_callback(*callbacks)
    try:
        yield
    finally:
        llvm.ffi.unregister_lock_callback(*callbacks)


def test_llvm_is_left_unlocked():
    """The signal comes just after llvmlite has taken its lock, where no `with` would release it."""
    compile_anew()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt = partial(signal.raise_signal, signal.SIGINT)
    with inside_llvms_lock(interrupt), pytest.raises(KeyboardInterrupt):
        compile_anew()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    gc.collect()
    results = SimpleQueue()
    threading.Thread(target=lambda: results.put(compile_anew()), daemon=True).start()
    assert results.get(timeout=60)


def test_a_module_that_no_with_took_is_freed_once(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llvm.ModuleRef, "__enter__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compile_anew()
    gc.collect()
    assert compile_anew()


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_compile_after_a_fork_while_another_thread_is_in_llvm():
    entered = threading.Event()

    def linger():
        if not entered.is_set():
            entered.set()
            time.sleep(0.2)

    with inside_llvms_lock(linger), ThreadPoolExecutor(1) as other:
        compiling = other.submit(compile_anew)
        assert entered.wait(60)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(0 if compile_anew() else 2)
            finally:
                os._exit(1)
        assert compiling.result()
    assert os.waitpid(child, 0)[1] == 0
