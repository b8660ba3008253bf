"""What a process imports on its way to a first result, and the state that it is left in."""

import gc
import subprocess
import sys
import weakref

import onnx
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.driver import cache
from tensorkiln.driver.cache import Entry
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.onnx import wire

COMPILE = "import sys, tensorkiln as tk; program = tk.compile(sys.argv[1], cache=False)\n"


@pytest.fixture
def path(tmp_path):
    text = (
        "(float[n, 40] x) => (y) <float s = {2}> { a = MatMul (x, w) b = Mul (a, s) y = Elu (b) }"
    )
    onnx.save(model(text, w=floats(40, 24)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def printed(script, path):
    command = [sys.executable, "-W", "error", "-c", script, path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


USE_ONNX = """
import pickle, onnx, onnx.onnx_cpp2py_export.checker as checker
from tensorkiln.formats.onnx import protos
assert protos.ModelProto is onnx.ModelProto and protos.defs.OpSchema is onnx.defs.OpSchema
assert onnx.onnx_cpp2py_export.checker is checker and onnx.onnx_ml_pb2.__spec__.has_location
loaded = pickle.loads(pickle.dumps(onnx.load(sys.argv[1])))
loaded.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["n", 24]))
onnx.checker.check_model(loaded, full_check=True)
tk.load(loaded)
"""


def test_a_cold_start_imports_only_what_its_model_needs_and_onnx_works_afterwards(path):
    modules = printed(f"{COMPILE}print(*sys.modules){USE_ONNX}", path)
    assert {"onnx", "ml_dtypes", "rich"}.isdisjoint(modules)
    unused = "converters.contrib", "converters.ml", "converters.loops", "frontend", "diagnostics"
    unused += "cpu.attention", "cpu.trees", "cpu.standalone"
    assert not [it for it in modules if it.endswith(unused)]


@pytest.mark.parametrize("setting", ["", "gc.freeze()", "gc.disable()", "gc.set_threshold(0)"])
def test_the_garbage_collector_is_left_as_it_was(setting, path):
    script = f"""import gc; {setting}
def state(): return gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0
before = state()
import sys, tensorkiln as tk; tk.compile(sys.argv[1], "reference")
assert state() == before"""
    printed(script, path)


def test_a_child_that_is_forked_during_a_compile_collects_garbage_as_usual(path):
    script = """import gc, os, tensorkiln.garbage
before = gc.get_threshold()
with tensorkiln.garbage.fewer_collections():
    if not os.fork():
        os._exit(gc.get_threshold() != before)
assert os.wait()[1] == 0"""
    printed(script, path)


def test_a_load_that_is_interrupted_while_it_imports_can_be_repeated(path):
    script = """
import contextlib, sys, tensorkiln as tk
def interrupt(frame, event, _):
    if "_native" in frame.f_globals:
        raise KeyboardInterrupt
    return interrupt
sys.settrace(lambda frame, *_: frame.f_code.co_filename.endswith("protos.py") and interrupt or None)
with contextlib.suppress(KeyboardInterrupt):
    tk.load(sys.argv[1])
    sys.exit("it was not interrupted")
tk.load(sys.argv[1])
"""
    printed(script + USE_ONNX, path)


def test_another_thread_may_import_onnx_while_its_native_module_is_being_loaded(path):
    script = """
import sys, threading, time, importlib.machinery, tensorkiln as tk
other = threading.Thread(target=__import__, args=["onnx"])
run = importlib.machinery.ExtensionFileLoader.exec_module
def run_when_overtaken(loader, module):
    if module.__name__ == "onnx.onnx_cpp2py_export":
        other.start()  # raises if the module is initialised twice
        while "onnx" not in sys.modules:
            time.sleep(0.001)
    run(loader, module)
importlib.machinery.ExtensionFileLoader.exec_module = run_when_overtaken
tk.load(sys.argv[1])
other.join()
"""
    printed(script + USE_ONNX, path)


def test_the_files_weights_are_freed_before_the_entry_is_written(tmp_path, monkeypatch):
    text = "(float[n, 200] x) => (y) { a = MatMul (x, w) b = Relu (a) y = MatMul (b, v) }"
    onnx.save(model(text, w=floats(200, 300), v=floats(300, 200)), tmp_path / "m.onnx")
    blocks, alive, allocate = [], [], wire.allocate_block

    def noted(nbytes):
        blocks.append(weakref.ref(block := allocate(nbytes)))
        return block

    monkeypatch.setattr(wire, "allocate_block", noted)
    monkeypatch.setattr(Entry, "write", lambda *_: alive.extend(it() is not None for it in blocks))
    gc.disable()
    try:
        tk.compile(tmp_path / "m.onnx")
    finally:
        gc.enable()
    assert alive == [False, False]


def test_a_large_new_file_is_read_once_and_then_found_by_its_content(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SLOW_TO_DIGEST", 1)
    digests, digest = [], InputFile.digest
    monkeypatch.setattr(InputFile, "digest", lambda file: digests.append(file) or digest(file))
    path, x, counts = tmp_path / "m.onnx", floats(3, 40), []
    for factor in 2, 2, 3:
        weights = floats(40, 24) * factor
        onnx.save(model("(float[n, 40] x) => (y) { y = MatMul (x, w) }", w=weights), path)
        assert tk.compile(path).run({"x": x})["y"] == pytest.approx(x @ weights, abs=1e-4)
        counts.append((len(digests), len(cache.entries())))
    assert counts == [(0, 1), (1, 1), (2, 2)]
