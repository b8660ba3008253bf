"""Generated code never kills the process, and programs behave as ordinary Python objects."""

import ctypes
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native import assert_close, check, graph_of, random, run
from onnx_models import model

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Rem
from tensorkiln.operators.indexing import Put, Take
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import Window
from tensorkiln.runtime.target import Target
from tensorkiln.runtime.threads import usable_cores, useful_threads

N = Symbol("n")
WEIGHTS = random((200, 300))
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and mprotect")


def layer(x):
    return Softmax()(x @ x.writer.constant(WEIGHTS))


def compiled_layer(**options):
    return tk.compile(graph_of(layer, random((1, 200)), shapes=[(N, 200)]), **options)


def test_integer_division_does_not_trap(cpu):
    a, b = np.int32([7, -(2**31), -7]), np.int32([0, -1, 2])
    program = check(lambda a, b: (a / b, Rem()(a, b)), a, b)
    assert [it.tolist() for it in run(program, a, b)] == [[0, -(2**31), -3], [0, 0, -1]]


@pytest.mark.parametrize("wrong", [10**9, -6, 5, -(2**63)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x.gather(i, 0),
        lambda x, i: x.gather(i, 1),
        lambda x, i: x.at(0, 0).expand((5, 5)).gather(i, 0),
        lambda x, i: Take()(x, i * 0, i),
        lambda x, i: Put()(x, x.coerce(1), i),
    ],
)
def test_an_index_out_of_range_is_an_error(use, wrong):
    x, indices = random((5, 5)), np.arange(37) % 5
    program = check(use, x, indices)
    before = run(program, x, indices)
    with pytest.raises(tk.Error, match=f"(Gather|Take|Put): index {wrong} is out of range .* 5"):
        run(program, x, np.where(np.arange(37) == 35, wrong, indices))
    assert_close(run(program, x, indices), before)


def fenced(array, at_end):
    """A copy with memory that may not be touched just after it, or just before."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + room):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def reading_in_many_ways(x):
    same, image = Window(3, 1, 1, 1, 1), x.unsqueeze(0).transpose(0, 2, 1)
    return [
        x.pad((1, 20), (1, 20)),
        concatenate([x, x.flip(0), x.flip(1)], 1) + 1,
        Softmax()(x),
        x.sum([0]),
        x @ x.transpose(1, 0),
        x.transpose(1, 0) @ x,
        Conv((same,))(image, x.writer.constant(random((5, 19, 3)))),
        Conv((same,), 19)(image, x.writer.constant(random((19, 1, 3)))),
    ]


@posix_only
def test_kernels_stay_inside_their_inputs(cpu):
    program = check(reading_in_many_ways, random((7, 19)), shapes=[(N, 19)])
    for x in (random((1, 19)), random((21, 19))):
        for at_end in (False, True):
            assert_close(run(program, fenced(x, at_end)), run(program, x))


def test_a_size_beyond_memory_is_refused():
    program = tk.compile(model("(int64[2] s) => (float[a, b] y) { y = ConstantOfShape(s) }"))
    with pytest.raises(tk.Error, match="memory"):
        program.run({"s": np.int64([2**31 - 1, 2**31 - 1])})
    assert program.run({"s": np.int64([1, 2])})["y"].tolist() == [[0, 0]]


def test_results_do_not_depend_on_the_number_of_threads():
    x = random((333, 200))
    alone, *shared = (run(compiled_layer(threads=count), x) for count in (1, 2, 5))
    np.testing.assert_equal(shared, [alone, alone])


def test_several_threads_run_one_program():
    program, inputs = compiled_layer(threads=2), [random((n, 200)) for n in range(1, 120)]
    expected = [run(program, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(lambda x: run(program, x), inputs)), expected)


def test_a_pickled_program_runs_in_another_process():
    program, x = compiled_layer(), random((3, 200))
    script = (
        "import pickle, sys; p, x = pickle.load(sys.stdin.buffer); print(p.run(x)['y0'].tolist())"
    )
    child = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps((program, {"x0": x})),
        capture_output=True,
    )
    assert child.stdout.decode().strip() == str(run(program, x)[0].tolist())


def test_a_program_for_a_greater_processor_is_not_run(monkeypatch):
    data = pickle.dumps(compiled_layer())
    monkeypatch.setattr(
        "tensorkiln.backends.cpu.target.host_target", lambda: Target("riscv64", "other")
    )
    with pytest.raises(tk.Error, match="compile it again"):
        run(pickle.loads(data), random((3, 200)))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_run_and_compile_after_a_fork_in_mid_run():
    program, x = compiled_layer(threads=2), random((400, 200))
    expected, stop = run(program, x), threading.Event()

    def keep_running():
        while not stop.is_set():
            run(program, x)

    busy = threading.Thread(target=keep_running)
    busy.start()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            np.testing.assert_equal([run(program, x), run(compiled_layer(), x)], [expected] * 2)
            os._exit(0 if threading.active_count() > 1 else 2)
        finally:
            os._exit(1)
    stop.set()
    busy.join()
    assert os.waitpid(child, 0)[1] == 0


def test_idle_workers_go_to_sleep():
    run(compiled_layer(threads=2), random((400, 200)))
    worker = next(it for it in threading.enumerate() if it.name == "tensorkiln-1")
    workers = sys._current_frames()[worker.ident].f_locals["self"]
    pauses = (threading.Event().wait(0.01) for _ in range(3000))
    assert any(not workers.is_awake(1) for _ in pauses)


@posix_only
def test_a_signal_ends_a_loop_without_end():
    text = """(bool go) => (float y) { zero = Constant<value_float = 0.0>()
        y = Loop("", go, zero) <body = b (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c)
            t = Cos(s) }> }"""
    program = tk.compile(model(text))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        program.run({"go": np.array(True)})
    signal.signal(signal.SIGALRM, previous)
    assert program.run({"go": np.array(False)})["y"] == 0


def test_dropping_a_program_frees_its_code_and_memory():
    program = compiled_layer()
    run(program, random((3, 200)))
    runner = program._compiled.default.runner
    executable = runner.code.executable  # a tuple, so it is watched through its arrays
    arrays = executable.code, *executable.weights.values()
    held = [*map(weakref.ref, (runner._library, *runner._frames.idle, *arrays))]
    del program, runner, executable, arrays
    assert [it() for it in held] == [None] * 4


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "350000 100000\n"}, 3),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "20000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_threads_respect_a_containers_quota(files, quota, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == quota


@pytest.mark.parametrize(
    ("quotas", "wanted", "given"), [([], 16, 4), ([], 3, 3), ([1.5], 16, 2), ([1.5], None, 1)]
)
def test_there_are_no_more_threads_than_cores(quotas, wanted, given, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr("tensorkiln.runtime.threads._quotas", lambda _: quotas)
    assert useful_threads(wanted) == given


@pytest.mark.parametrize("name", ["no-such-cpu", "i386", 'x" }'])
def test_an_unknown_processor_is_an_error(name, monkeypatch, cpu):
    if not cpu.is_x86:
        pytest.skip("names are only checked on x86-64")
    monkeypatch.setenv("TENSORKILN_CPU", name)
    with pytest.raises(tk.Error, match="TENSORKILN_CPU"):
        compiled_layer()
