"""Without threads, memory or file descriptors, there is a result or a `LimitError`."""

import _thread
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.runtime.threads import start_thread

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits and /proc")
PRODUCT = model("(float[n, 256] x) => (y) { y = MatMul(x, w) }", w=floats(256, 256))


@pytest.fixture
def refusals(monkeypatch):
    """No thread can be started. Lists the attempts."""
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    return attempts


def test_a_run_goes_on_with_the_threads_that_there_are(refusals):
    inputs = {"x": floats(4000, 256)}
    expected = tk.compile(PRODUCT, threads=1).run(inputs)
    program = tk.compile(PRODUCT, threads=200)
    for _ in range(2):
        refusals.clear()
        np.testing.assert_equal(program.run(inputs), expected)
        assert refusals, "each run tries again"


def test_sparse_kernels_go_on_too(refusals):
    rows = np.arange(200_000)
    tensor = tk.sparse.SparseTensor([rows, rows % 7], np.ones(len(rows)))
    assert (tk.sparse.mttkrp(tensor, [None, np.ones((7, 8))], 0, threads=200) == 1).all()
    assert refusals


def test_a_run_that_needs_a_thread_of_its_own_is_refused(refusals):
    with pytest.raises(tk.LimitError, match="no thread"):
        tk.compile(PRODUCT).run_async({"x": floats(1, 256)})


def test_a_thread_that_dies_before_its_first_line_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(_thread, "start_new_thread", lambda *_: 1)
    assert not start_thread(lambda: None)


def in_a_process(body, folder):
    """`attempt(work)` prints "ok" or "limit". Gives what was printed."""
    preamble = """
        import os, resource, numpy as np, tensorkiln as tk
        def attempt(work):
            try:
                work()
                print("ok")
            except tk.LimitError:
                print("limit")
        def limit(kind, most):
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
        x = np.zeros((400, 256), np.float32)  # made now, since a limit may leave no room for it
        def run(program):
            assert program.run({"x": x})["y"].shape == (400, 256)
    """
    (folder / "a.onnx").write_bytes(PRODUCT.SerializeToString())
    script = textwrap.dedent(preamble) + textwrap.dedent(body)
    child = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    return child.stdout.split()


@linux_only
def test_with_less_and_less_memory(tmp_path):
    body = """
        compile = lambda: tk.compile("a.onnx", threads=8, cache=False)
        program = compile()
        for spare in 0, 2, 6, 12, 24, 2000:
            used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
            limit(resource.RLIMIT_AS, used + spare * 2**20)
            attempt(compile)
            attempt(lambda: run(program))
            limit(resource.RLIMIT_AS, -1)
    """
    outcomes = in_a_process(body, tmp_path)
    assert outcomes[0] == "limit"
    assert outcomes[-2:] == ["ok", "ok"]


@linux_only
def test_without_file_descriptors(tmp_path):
    body = """
        for most in 3, 100:
            limit(resource.RLIMIT_NOFILE, most)
            attempt(lambda: run(tk.compile("a.onnx")))
        program = tk.compile("a.onnx")
        limit(resource.RLIMIT_NOFILE, 3)
        attempt(lambda: run(program))
        attempt(lambda: tk.compile("a.onnx"))
        attempt(lambda: program.save("a.kiln"))
    """
    assert in_a_process(body, tmp_path) == ["limit", "ok", "ok", "limit", "limit"]
