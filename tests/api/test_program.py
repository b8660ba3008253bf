import gc
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk

NEGATE = model("(float[n, 2] x) => (y) { y = Neg (x) }")
RUNNING_SUM = model("(float[a, b] x, int64 axis) => (y) { y = CumSum (x, axis) }")


def test_every_public_name_exists():
    assert all(hasattr(tk, name) for name in tk.__all__)
    assert tk.__version__ == version("tensorkiln")


def test_public_names_load_neither_onnx_nor_llvm():
    script = "import sys; from tensorkiln import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tensorkiln.api.program" in loaded
    assert {"onnx", "llvmlite", "ml_dtypes"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, "backend cannot be 'gpu'; it may be cpu, reference"),
        ({"threads": 0}, "threads must be a whole number from 1"),
        ({"threads": 1.5}, "threads must be a whole number"),
        ({"precision": "fp8"}, "precision cannot be 'fp8'"),
        ({"cache": "yes"}, "cache must be True or False"),
        ({"seed": -1}, "seed must be a whole number from 0"),
        ({"engine": []}, "engine must be"),
        ({"progress": True}, "progress must be a function"),
        ({"shapes": [(1, 2)]}, "shapes must be a dict"),
        ({"shapes": {"z": (1, 2)}}, "shapes names 'z', but the inputs are 'x'"),
        ({"shapes": {"x": (1, 3)}}, r"cannot be \[1, 3\], as the model declares float32\[n, 2\]"),
        ({"shapes": {"x": (-1, 2)}}, "a size in the shape of 'x' must be a whole number"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(tk.OptionError, match=message):
        tk.compile(NEGATE, **options)


def test_progress_is_reported(backend):
    activities = []
    tk.compile(NEGATE, backend, progress=lambda activity, done, total: activities.append(activity))
    assert activities[:2] == ["load", "validate"]


def test_the_reference_explains_every_node_as_written():
    source = model("(float[2] x) => (z) { y = Mul (x, one) z = Relu (y) }", one=np.float32(1))
    fallbacks = tk.compile(source, "reference").explain().fallbacks
    assert [str(step) for step in fallbacks] == [
        "Mul -> float32[2]: Mul 'y'",
        "Relu -> float32[2]: Relu 'z'",
    ]


def test_a_seed_repeats_a_sequence_of_different_draws(backend):
    source = model("() => (y) { y = RandomUniform <shape = [1000], low = 2.0, high = 4.0> () }")
    programs = [tk.compile(source, backend, seed=seed) for seed in (1, 1, 2)]
    same, again, other = ([result(program).tolist() for _ in range(2)] for program in programs)
    assert same == again != other
    assert same[0] != same[1]
    assert 2 <= np.min(same) < 2.1 < 3.9 < np.max(same) <= 4


def test_a_pickled_program_can_still_specialise(backend):
    program, x = tk.compile(RUNNING_SUM, backend), np.float32([[1, 2], [3, 4]])
    result(program, x=x, axis=0)
    restored = pickle.loads(pickle.dumps(program))
    assert result(restored, x=x, axis=0).tolist() == [[1, 2], [4, 6]]
    assert result(restored, x=x, axis=1).tolist() == [[1, 3], [3, 7]]


def test_threads_may_specialise_at_once(backend):
    program = tk.compile(RUNNING_SUM, backend)

    def check(number):
        x, axis = floats(1 + number % 5, 3), number % 4 - 2
        np.testing.assert_allclose(result(program, x=x, axis=axis), x.cumsum(axis), atol=1e-6)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(100)))


def test_weights_are_held_once_and_freed_without_the_collector(backend, tmp_path):
    weights, path = floats(1024, 2048), tmp_path / "model.onnx"
    source = model("(float[n, 1024] x) => (y) { y = MatMul (x, w) }", w=weights)
    path.write_bytes(source.SerializeToString())
    tk.compile(path, backend)  # so that imports are not counted
    gc.disable()
    tracemalloc.start()
    try:
        program = tk.compile(path, backend)
        result(program, x=floats(1, 1024))
        held, _ = tracemalloc.get_traced_memory()
        del program
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 1.5 * weights.nbytes
    assert left < 0.5 * weights.nbytes


def test_saving_a_traced_program_does_not_load_onnx(tmp_path):
    script = (
        "import sys, tensorkiln as tk; tk.jit(lambda x: x + 1).program(1.0).save(sys.argv[1]);"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.kiln"], text=True)
    assert "onnx" not in loaded.split()
