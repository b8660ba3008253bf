"""Once loaded, a graph or a program needs none of its files, and keeps no weight twice."""

import gc
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.driver import retention

W, SCALE, X = floats(40, 24), floats(40, 24, seed=1), floats(3, 40)
# The axis needs a variant, the weight is packed, and the scale is folded away.
SUMMED = """(float[n, 40] x, int64 axis) => (y) {
    folded = Neg (scale)  a = MatMul (x, w)  b = MatMul (x, folded)  p = Add (a, b)
    y = CumSum (p, axis)
}"""
KINDS = ["inline", "external", "store", "program"]


def write(kind, folder, sign=1, has_default=True):
    """Files of one size and time, whatever the sign."""
    proto = model(SUMMED, w=sign * W, scale=sign * SCALE, **{"axis": 0} if has_default else {})
    path = folder / {"store": "m.sqlite3", "program": "m.kiln"}.get(kind, "m.onnx")
    folder.mkdir()
    if kind == "store":
        tk.save(tk.load(proto), path)
    elif kind == "program":
        tk.compile(proto, cache=False).save(path)
    else:
        onnx.save(proto, path, save_as_external_data=kind == "external", location="weights")
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    return path


def assert_right(program, sign=1, **axis):
    expected = sign * (X @ (W - SCALE)).cumsum(axis.get("axis", 0))
    np.testing.assert_allclose(result(program, x=X, **axis), expected, atol=1e-4)


@pytest.fixture(autouse=True)
def small_weights_are_spilled_too(monkeypatch):
    monkeypatch.setattr(retention, "WORTH_MAPPING", 1)


@pytest.mark.parametrize("start", ["uncached", "cold", "warm", "graph", "warm graph"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_goes_on_with_the_old_content(kind, start, tmp_path, cache_folder):
    path, other = write(kind, tmp_path / "a"), write(kind, tmp_path / "b", sign=-1)
    for _ in range(1 + ("warm" in start)):
        source = tk.load(path) if "graph" in start else path
        program = tk.compile(source, cache=start != "uncached")
    shutil.copytree(other.parent, path.parent, dirs_exist_ok=True)
    assert_right(tk.compile(path), sign=-1)
    shutil.rmtree(cache_folder)
    program.save(tmp_path / "saved.kiln")
    copies = [pickle.loads(pickle.dumps(program)), tk.compile(tmp_path / "saved.kiln", "reference")]
    for it in program, *copies:
        assert_right(it)
        if kind != "store":
            assert_right(it, axis=1)
    assert program.check({"x": X}).ok


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_that_its_inputs_decide_outlasts_its_files(kind, tmp_path, backend):
    path = write(kind, tmp_path / "a", has_default=False)
    graph, program = tk.load(path), tk.compile(path, backend)
    for file in path.parent.iterdir():
        os.truncate(file, 0)
    tk.save(graph, tmp_path / "saved.sqlite3")
    for it in program, tk.compile(graph, backend), tk.compile(tmp_path / "saved.sqlite3", backend):
        assert_right(it, axis=1)


def test_weights_that_are_replaced_during_the_load_are_refused(tmp_path, monkeypatch):
    path = write("external", tmp_path / "a")
    other = write("external", tmp_path / "b", sign=-1)
    allocate_block = tk.formats.external_weights.allocate_block
    calls = []

    def replace_after_one_tensor(nbytes):
        calls.append(nbytes)
        if len(calls) == 2:
            other.with_name("weights").replace(path.with_name("weights"))
        return allocate_block(nbytes)

    monkeypatch.setattr(tk.formats.external_weights, "allocate_block", replace_after_one_tensor)
    with pytest.raises(tk.FormatError, match="weights changed while it was being read"):
        tk.load(path)


@pytest.mark.parametrize("route", ["uncached", "graph", "pickled"])
def test_no_weight_is_held_twice(route, tmp_path):
    wide = floats(512, 1024)
    text = "(float[n, 512] x) => (a, b) { a = MatMul (x, w)  m = Neg (v)  b = MatMul (x, m) }"
    onnx.save(model(text, w=wide, v=wide + 1), path := tmp_path / "m.onnx")
    pickled = pickle.dumps(tk.compile(path, cache=False))
    starts = {
        "uncached": lambda: tk.compile(path, cache=False),
        "graph": lambda: tk.compile(tk.load(path), cache=False),
        "pickled": lambda: pickle.loads(pickled),
    }
    tracemalloc.start()
    try:
        program = starts[route]()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.3 * program.explain().weight_bytes


def test_tensors_that_overlap_in_their_file_share_memory(tmp_path):
    elements, count = floats(2**18), 30
    elements.tofile(tmp_path / "weights")
    windows = {f"w{n}": elements[n : n - count] for n in range(count)}
    proto = model(f"() => (y) {{ y = Concat<axis = 0> ({', '.join(windows)}) }}", **windows)
    for n, tensor in enumerate(proto.graph.initializer):
        onnx.external_data_helper.set_external_data(tensor, "weights", offset=4 * n)
        tensor.ClearField("raw_data")
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    np.testing.assert_array_equal(
        result(tk.compile(path, "reference")), np.hstack([*windows.values()])
    )
    tracemalloc.start()
    try:
        tk.load(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * elements.nbytes
    finally:
        tracemalloc.stop()


def test_a_program_is_not_saved_over_the_models_files(tmp_path):
    path = write("external", tmp_path / "a")
    (tmp_path / "link.kiln").symlink_to(path.with_name("weights"))
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    program, graph = tk.compile(path, "reference"), tk.load(path)
    for name in path, path.with_name("weights"), tmp_path / "link.kiln":
        for save in program.save, lambda name: tk.save(graph, name):
            with pytest.raises(tk.OptionError):
                save(name)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_mmap_is_true_or_false():
    for load in tk.compile, tk.load_program, tk.sparse.load:
        with pytest.raises(tk.OptionError, match="mmap must be True or False"):
            load(b"", mmap="r")
