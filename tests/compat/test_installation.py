"""`install`. Each test has a process of its own, since this one has the real ONNX Runtime."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from textwrap import dedent

import onnx
import pytest
from onnx_models import floats, model
from stand_in import stand_in

INSTALL = "import sys, tensorkiln.compat.onnxruntime as ort\n"
NOTHING_NATIVE = """
assert not any("onnxruntime_pybind11_state.c" in str(it) for it in sys.modules.values())
"""


@pytest.fixture
def python(tmp_path):
    onnx.save(model("(float[1, 8] x) => (y) { y = MatMul (x, w) }", w=floats(8, 8)), tmp_path / "m")

    def run(*parts):
        (tmp_path / "script.py").write_text("\n".join(map(dedent, parts)))
        command = [sys.executable, "script.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture
def without_the_real_one(tmp_path):
    """Code that swaps the folder of installed packages for one that lacks ONNX Runtime."""
    installed, folder = sysconfig.get_path("purelib"), tmp_path / "packages"
    folder.mkdir()
    for path in Path(installed).iterdir():
        if not path.name.startswith("onnxruntime"):
            (folder / path.name).symlink_to(path)
    return f"""
    import importlib.util, sys
    sys.path[sys.path.index({installed!r})] = {str(folder)!r}
    assert importlib.util.find_spec("onnxruntime") is None
    """


SEEN_EVERYWHERE = """
ort.install()
ort.install()
import importlib.metadata, importlib.util
import onnxruntime
import onnxruntime.capi.onnxruntime_inference_collection as collection
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert onnxruntime is ort and collection.InferenceSession is ort.InferenceSession
assert Fail is _pybind_state.Fail is ort.capi.onnxruntime_pybind11_state.Fail
assert TypeHelper is ort.transformers.io_binding_helper.TypeHelper
assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.backend")
assert importlib.util.find_spec("onnxruntime.training") is None
assert importlib.metadata.version("onnxruntime") == ort.__version__
assert "tensorkiln" in importlib.metadata.metadata("onnxruntime")["Summary"]
"""


def test_it_takes_the_place_of_the_real_one_and_imports_little(python):
    light = "assert not {'onnx', 'llvmlite', 'tensorkiln.operators'} & sys.modules.keys()"
    python(INSTALL, SEEN_EVERYWHERE, NOTHING_NATIVE, light)


def test_it_needs_no_real_one(python, without_the_real_one):
    lacking = "assert importlib.util.find_spec('onnxruntime.quantization') is None"
    python(without_the_real_one, INSTALL, SEEN_EVERYWHERE, lacking)


def test_tools_of_the_real_one_work_on_the_stand_in(python):
    code = """
    ort.install()
    from onnxruntime import quantization
    from onnxruntime.transformers import onnx_model
    from onnxruntime.transformers.onnx_model import OnnxModel
    import onnxruntime.quantization.calibrate as calibrate

    assert onnx_model.OnnxModel is OnnxModel and calibrate is quantization.calibrate
    assert calibrate.onnxruntime is ort
    quantization.quantize_dynamic("m", "quantised")
    assert b"MatMulInteger" in open("quantised", "rb").read()
    """
    python(INSTALL, code, NOTHING_NATIVE)


def test_what_imported_the_real_one_first_keeps_it(python):
    code = """
    import warnings
    import onnxruntime as real

    with warnings.catch_warnings(record=True) as caught:
        ort.install()
    assert "imported before install()" in str(caught[0].message)
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

    assert onnxruntime is ort and SessionOptions is ort.SessionOptions
    options, feed = real.SessionOptions(), {"x": [[1] * 8]}
    options.intra_op_num_threads = 1
    ours, theirs = (it.InferenceSession("m", options) for it in (ort, real))
    assert ours.get_session_options().intra_op_num_threads == 1
    assert abs(ours.run(None, feed, real.RunOptions())[0] - theirs.run(None, feed)[0]).max() < 1e-5
    """
    python(INSTALL, code)


def test_spawned_children_have_it_too(python):
    code = """
    import multiprocessing

    def seen():
        import onnxruntime
        return onnxruntime.__name__

    if __name__ == "__main__":
        import tensorkiln.compat.onnxruntime as ort

        ort.install()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(seen) == ort.__name__
    """
    python(code)


def test_a_warm_session_imports_neither_onnx_nor_the_compiler(python, tmp_path):
    expected = stand_in.InferenceSession(tmp_path / "m").run(None, {"x": [[1] * 8]})[0].tolist()
    code = f"""
    session = ort.InferenceSession("m")
    assert session.get_outputs()[0].shape == [1, 8]
    assert session.run(None, {{"x": [[1] * 8]}})[0].tolist() == {expected}
    assert not {{"onnx", "tensorkiln.operators", "tensorkiln.passes"}} & sys.modules.keys()
    """
    python(INSTALL, code)
