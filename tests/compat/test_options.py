"""The options of a session that have an effect, and those that are refused."""

import gc
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import floats, model
from stand_in import (
    RUNTIMES,
    X,
    assert_fails,
    listed,
    on_both,
    onnxruntime,
    options_of,
    session_of,
    stand_in,
)

import tensorkiln as tk
from tensorkiln.compat.onnxruntime.environment import Defaults

W = floats(600)


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in "weights.bin" beside it."""
    source = model("(float[600] x) => (y) { y = Add (x, w) }", w=W)
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "m.onnx"


def weights_of(session):
    return session.run(None, {"x": np.zeros(600, np.float32)})[0].tolist()


@on_both
def test_config_entries_can_be_read_back(ort):
    options, run_options = options_of(ort, intra_op_num_threads=-1), ort.RunOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("key", "value")
    kept = session_of(ort, options=options).get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert (kept.intra_op_num_threads, run_options.get_run_config_entry("key")) == (-1, "value")
    assert_fails(ort, "RuntimeError", tk.OptionError, lambda: kept.get_session_config_entry("a"))
    assert_fails(ort, "TypeError", tk.OptionError, lambda: kept.add_session_config_entry("a", 1))
    assert not options.has_providers()
    options.add_provider("CPUExecutionProvider", {})
    assert options.has_providers()


@on_both
def test_free_dimensions_are_fixed_by_name_and_by_denotation(ort):
    source = model("(float[n, m, k] x) => (float[n, m, k] y) { y = Neg (x) }")
    source.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("absent", 7)
    options.add_free_dimension_override_by_denotation("Data_Channel", 3)
    session = session_of(ort, source, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3, "k"]
    assert session.run(None, {"x": floats(2, 3, 4)})[0].tolist() == (-floats(2, 3, 4)).tolist()
    wrong = {"x": floats(1, 3, 4)}
    assert_fails(ort, "InvalidArgument", tk.InputError, lambda: session.run(None, wrong))
    options.add_free_dimension_override_by_name("m", 4)
    assert_fails(ort, "InvalidArgument", tk.OptionError, lambda: session_of(ort, source, options))


@on_both
def test_an_initializer_is_replaced(ort):
    source = model("(float[2] x) => (y) { y = Add (x, w) }", w=X)
    assert listed(session_of(ort, source).run(None, {"x": X})) == [[2, -4]]
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([10, 20]))
    options.add_initializer("w", value)
    options.add_initializer("absent", value)
    assert listed(session_of(ort, source, options).run(None, {"x": X})) == [[11, 18]]


@on_both
def test_external_weights_can_be_given_to_a_model_in_memory(ort, external):
    by_value, by_file, by_folder = (ort.SessionOptions() for _ in range(3))
    value, content = ort.OrtValue.ortvalue_from_numpy(W + 1), (W + 2).tobytes()
    by_value.add_external_initializers(["w"], [value])
    by_file.add_external_initializers_from_files_in_memory(["weights.bin"], [content], [2400])
    entry = "session.model_external_initializers_file_folder_path"
    by_folder.add_session_config_entry(entry, str(external.parent))
    for options, expected in (by_value, W + 1), (by_file, W + 2), (by_folder, W):
        assert weights_of(ort.InferenceSession(external.read_bytes(), options)) == expected.tolist()
    by_value.add_external_initializers(["absent"], [value])
    assert_fails(ort, "Fail", tk.OptionError, lambda: ort.InferenceSession(external, by_value))


def test_an_initializer_of_another_type_is_refused(external):
    options = tk.SessionOptions()
    options.add_initializer("w", stand_in.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(tk.OptionError, match=r"'w' must be float\[600\], not float\[2\]"):
        tk.InferenceSession(external, options)


@pytest.mark.parametrize("files", [["saved.onnx"], ["saved.bin", "saved.onnx"]])
def test_the_saved_model_loads_in_both_runtimes(external, files):
    (folder := external.parent / "out").mkdir()
    options = options_of(stand_in, optimized_model_filepath=str(folder / "saved.onnx"))
    if "saved.bin" in files:
        entry = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(entry, "saved.bin")
    assert weights_of(tk.InferenceSession(external, options)) == W.tolist()
    (external.parent / "weights.bin").unlink()
    assert sorted(it.name for it in folder.iterdir()) == files
    for ort in RUNTIMES:
        assert weights_of(ort.InferenceSession(folder / "saved.onnx")) == W.tolist()


def test_the_ort_format_is_refused(tmp_path):
    path = str(tmp_path / "model.ort")
    session_of(onnxruntime, options=options_of(onnxruntime, optimized_model_filepath=path))
    for source in path, Path(path).read_bytes():
        with pytest.raises(tk.UnsupportedError, match=r"the \.ort format"):
            tk.InferenceSession(source)
    with pytest.raises(tk.UnsupportedError, match=r"the \.ort format"):
        session_of(stand_in, options=options_of(stand_in, optimized_model_filepath=path))


def test_effects_that_cannot_be_had_are_refused(tmp_path):
    options = tk.SessionOptions()
    with pytest.raises(stand_in.capi._pybind_state.Fail, match="libraries of custom operators"):
        options.register_custom_ops_library("libortextensions.so")
    options.add_session_config_entry("ep.context_enable", "1")
    with pytest.raises(tk.UnsupportedError, match="EPContext"):
        session_of(stand_in, options=options)
    with pytest.raises(tk.OptionError, match="threads must be"):
        session_of(stand_in, options=tk.SessionOptions(intra_op_num_threads="2"))
    nowhere = options_of(stand_in, optimized_model_filepath=tmp_path / "absent" / "m.onnx")
    with pytest.raises(tk.OptionError, match="cannot write"):
        session_of(stand_in, options=nowhere)


@on_both
def test_a_load_can_be_cancelled(ort):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    assert_fails(ort, "ModelLoadCanceled", tk.Cancelled, lambda: session_of(ort, options=options))


@on_both
def test_profiling_writes_a_trace(ort, tmp_path):
    assert session_of(ort).end_profiling() == ""
    options = options_of(ort, enable_profiling=True, profile_file_prefix=str(tmp_path / "a"))
    session = session_of(ort, options=options)
    for _ in range(2):
        session.run(None, {"x": X})
    assert session.get_profiling_start_time_ns() > 0
    events = json.loads(Path(session.end_profiling()).read_text())
    names = [event["name"] for event in events if event["cat"] == "Session"]
    assert (names.count("session_initialization"), names.count("model_run")) == (1, 2)
    assert set(events[-1]) == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"}
    assert session.end_profiling() == ""

    options.profile_file_prefix = str(tmp_path / "b")
    session_of(ort, options=options)
    gc.collect()
    assert sorted(it.name[0] for it in tmp_path.glob("*.json")) == ["a", "b"]


def test_set_seed_makes_sessions_repeat(monkeypatch):
    monkeypatch.setattr(Defaults, "seed", None)

    def drawn(seed):
        stand_in.set_seed(seed)
        session = session_of(stand_in, "(float[2] x) => (y) { y = RandomUniformLike (x) }")
        return listed(session.run(None, {"x": X}))

    assert drawn(1) == drawn(1) != drawn(2)
