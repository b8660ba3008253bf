"""Programs on a device: steering, errors, cancelling, tensors in and out, and files."""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from textwrap import dedent

import numpy as np
import pytest
from gpus import pretend
from native import assert_close, check, kinds, random, run
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.reductions import ArgSort
from tensorkiln.runtime.cancellation import Cancellation

N = Symbol("n")
NEGATE = model("(float[n, 3, h, w] x) => (y) { y = Neg (x) }")
COUNTING = """(float[2] start, int64 most) => (total) {
    total = Loop (most, yes, start) <
        body = step (int64 i, bool going, float[2] old) => (going, new) { new = Add (old, start) }
    >
}"""


def compiled_layer(gpu):
    def layer(x):
        return Softmax()(x @ x.writer.constant(random((20, 30))))

    return check(layer, random((5, 20)), shapes=[(N, 20)], backend=gpu)


def test_a_loop_grows_its_state_around_a_branch(gpu):
    text = """(int64[n] start, int64 most) => (grown, sums) {
        grown, sums = Loop (most, yes, start) <
            body = step (int64 i, bool going, int64[?] old) => (going, new, sum) {
                item = Unsqueeze (i, first)
                early = Less (i, three)
                new = If (early) <
                    then_branch = a () => (longer) { longer = Concat <axis = 0> (old, item) },
                    else_branch = b () => (larger) { larger = Add (old, item) }
                >
                sum = ReduceSum <keepdims = 0> (new)
            }
        >
    }"""
    source = model(text, yes=True, first=[0], three=3)
    program, reference = tk.compile(source, gpu), tk.compile(source, "reference")
    for most in 0, 2, 40:
        inputs = {"start": [7], "most": most}
        np.testing.assert_equal(program.run(inputs), reference.run(inputs))


def test_a_step_in_numpy_is_shown_with_its_copies(gpu):
    def ranks(x):
        return ArgSort(0)(-x) + 1

    program = check(ranks, random((9,)), shapes=[(N,)], backend=gpu)
    assert run(program, random((0,)))[0].shape == (0,)
    assert kinds(program) == ["map", "copy to host", "ArgSort in NumPy", "copy to device", "map"]
    assert program.explain().backend == gpu.partition(":")[0]


def test_an_index_out_of_range_is_an_error_that_names_its_node(gpu):
    def both(x, read, written):
        return x.gather(read, 1), Put()(x, x.coerce(1), written)

    x, right = random((5, 5)), np.arange(370) % 5
    program = check(both, x, right, right, backend=gpu)
    before = run(program, x, right, right)
    for wrong in 10**12, -6, 5, -(2**63):
        spoilt = np.where(np.arange(370) == 350, wrong, right)
        for name, indices in ("Gather", (spoilt, right)), ("Put", (right, spoilt)):
            with pytest.raises(tk.RunError, match=f"{name}: index {wrong} is out of range .* 5"):
                run(program, x, *indices)
    assert_close(run(program, x, right, right), before)


def test_a_bad_index_is_blamed_before_what_follows_from_it(gpu):
    text = """(float[6] x, int64[2] table, int64[1] at) => (float[?] y) {
        shape = Gather (table, at)
        y = Expand (x, shape)
    }"""
    program, inputs = tk.compile(model(text), gpu), {"x": floats(6), "table": [6, 4]}
    with pytest.raises(tk.RunError, match="index 2 is out of range"):
        result(program, **inputs, at=[2])
    with pytest.raises(tk.ShapeError, match="do not broadcast"):
        result(program, **inputs, at=[1])
    assert result(program, **inputs, at=[0]).shape == (6,)


def test_running_out_of_memory_says_what_to_do(gpu):
    program = tk.compile(model("(int64[2] s) => (float[a, b] y) { y = ConstantOfShape(s) }"), gpu)
    with pytest.raises(
        tk.LimitError, match=f"{gpu}, which has .* is out of memory .* cpu back end"
    ):
        program.run({"s": np.int64([2**19, 2**18])})
    assert program.run({"s": np.int64([1, 2])})["y"].tolist() == [[0, 0]]
    with pytest.raises(tk.LimitError, match="out of memory"):
        tk.Tensor.zeros((2**20, 2**20), device=gpu)


def test_an_endless_loop_can_be_cancelled(gpu):
    program = tk.compile(model(COUNTING, yes=True), gpu)
    endless = program.run_async({"start": [1, 2], "most": 2**62})
    with pytest.raises(TimeoutError):
        endless.wait(0.05)
    assert endless.cancel()
    with pytest.raises(tk.Cancelled):
        endless.wait(60)
    assert result(program, start=[1, 2], most=3).tolist() == [4, 8]


def test_a_process_can_end_with_a_run_in_flight(gpu):
    script = f"""
        import sys, time, tensorkiln as tk
        program = tk.compile(sys.stdin.buffer.read(), "{gpu}")
        program.run({{"start": [1, 2], "most": 2}})
        program.run_async({{"start": [1, 2], "most": 2**62}})
        time.sleep(0.05)
    """
    source = model(COUNTING, yes=True).SerializeToString()
    subprocess.run([sys.executable, "-c", dedent(script)], input=source, check=True, timeout=120)


def test_a_cancel_takes_effect_between_kernels(gpu, monkeypatch):
    runner, launched = compiled_layer(gpu)._compiled.default.runner, []
    cancellation = Cancellation()

    def work():
        launched.append(1)
        cancellation.request()

    monkeypatch.setattr(runner.device, "launcher", lambda *_: lambda places: work)
    with pytest.raises(tk.Cancelled):
        runner.run([random((7, 20))], cancellation)
    assert len(launched) == 1


def test_tensors_go_in_and_out_without_the_host(gpu, monkeypatch):
    program, x = tk.compile(NEGATE, gpu), floats(2, 3, 4, 5)
    given = tk.Tensor(x, "NC4HW4", gpu)
    with monkeypatch.context() as patch:
        for name in "upload", "download":
            patch.setattr(pretend(monkeypatch, gpu), name, None)
        first = program.run({"x": given}, device=gpu)["y"]
        second = program.run_async({"x": first}, device=gpu).wait()["y"]
    assert (first.device, second.device) == (gpu, gpu)
    np.testing.assert_array_equal(first, -x)
    np.testing.assert_array_equal(second, x)
    np.testing.assert_array_equal(result(program, x=first), x)
    np.testing.assert_array_equal(result(program, x=x + 1), -x - 1)
    np.testing.assert_array_equal(first, -x)


def test_an_output_whose_size_depends_on_data_belongs_to_the_caller(gpu):
    program = tk.compile(model("(int64 n) => (y) { y = Range (n, nine, one) }", nine=9, one=1), gpu)
    first, second = (program.run({"n": n}, device=gpu)["y"] for n in (5, 7))
    assert (np.asarray(first).tolist(), np.asarray(second).tolist()) == ([5, 6, 7, 8], [7, 8])


def test_other_back_ends_take_and_give_device_tensors_too(gpu, backend):
    x = floats(1, 3, 2, 2)
    y = tk.compile(NEGATE, backend).run({"x": tk.Tensor(x, device=gpu)}, device=gpu)["y"]
    assert y.device == gpu
    np.testing.assert_array_equal(y, -x)


def test_a_program_keeps_no_tensor_alive(gpu, monkeypatch):
    device, program = pretend(monkeypatch, gpu), tk.compile(NEGATE, gpu)
    program.run({"x": floats(1, 3, 2, 2)})
    allocate, launcher, made = device.allocate, device.launcher, []

    class Watched(list):
        """Stands for a place, and can be referred to weakly."""

        block, offset = property(lambda self: self[0]), 0

    def watched(thing):
        made.append(weakref.ref(thing))
        return thing

    def watched_launcher(*arguments):
        on_buffers = launcher(*arguments)
        return lambda places: watched(partial(on_buffers(places)))

    monkeypatch.setattr(device, "allocate", lambda nbytes: watched(Watched(allocate(nbytes))))
    monkeypatch.setattr(device, "launcher", watched_launcher)
    program.run({"x": tk.Tensor.zeros((1, 3, 2, 1), device=gpu)}, device=gpu)
    gc.collect()
    assert [alive() for alive in made] == [None] * 3


def test_several_threads_run_one_program(gpu):
    program, inputs = compiled_layer(gpu), [random((n, 20)) for n in range(5, 60)]
    expected = [run(program, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(lambda x: run(program, x), inputs)), expected)


def test_a_program_can_be_pickled_and_saved(gpu, tmp_path, monkeypatch):
    program, x = compiled_layer(gpu), random((7, 20))
    program.save(tmp_path / "layer.kiln")
    pickled = pickle.dumps(program)
    for twin in pickle.loads(pickled), tk.load_program(tmp_path / "layer.kiln"):
        np.testing.assert_equal(run(twin, x), run(program, x))
        assert twin.explain().target == program.explain().target
    pretend(monkeypatch, gpu, group_size=64)
    with pytest.raises(tk.UnsupportedError, match="compile it again"):
        pickle.loads(pickled)


def test_a_forked_child_is_refused_rather_than_left_to_hang(gpu, monkeypatch):
    tensor, parent = tk.Tensor.zeros((2,), device=gpu), os.getpid()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: parent + 1)
        with pytest.raises(tk.UnsupportedError, match=r'forked.*"spawn"'):
            tensor.clone()


def test_lower_precision_is_refused(gpu):
    with pytest.raises(tk.UnsupportedError, match="only for the cpu back end"):
        tk.compile(NEGATE, gpu, precision="bf16")
