import numpy as np
import onnx
import pytest
from onnx_models import model

import tensorkiln as tk

X = np.float32([[1, -2]])


@pytest.fixture(scope="module")
def session():
    text = """(float[batch, 2] x, float w) => (float[?, 2] y, int64[2] shape) {
        y = Mul (x, w)
        shape = Shape (x)
    }"""
    source, options = model(text, w=np.float32(2)), tk.SessionOptions()
    source.producer_name, source.model_version = "maker", 3
    onnx.helper.set_model_props(source, {"labels": "cat,dog"})
    options.intra_op_num_threads = 1
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    return tk.InferenceSession(source.SerializeToString(), options, providers=providers)


def test_outputs_come_in_the_order_asked_for(session):
    assert [y.tolist() for y in session.run(None, {"x": X})] == [[[2, -4]], [1, 2]]
    assert [y.tolist() for y in session.run(["shape", "y"], {"x": X})] == [[1, 2], [[2, -4]]]
    with pytest.raises(tk.InputError, match="no output 'z'; the model gives 'y', 'shape'"):
        session.run(["z"], {"x": X})


def test_the_model_is_described_in_the_words_of_onnx_runtime(session):
    arguments = (
        session.get_inputs() + session.get_overridable_initializers() + session.get_outputs()
    )
    assert [(it.name, it.type, it.shape) for it in arguments] == [
        ("x", "tensor(float)", ["batch", 2]),
        ("w", "tensor(float)", []),
        ("y", "tensor(float)", [None, 2]),
        ("shape", "tensor(int64)", [2]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("maker", "test", 3)
    assert meta.custom_metadata_map == {"labels": "cat,dog"}
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_options_that_cannot_be_met_are_refused():
    source = model("(float x) => (y) { y = Neg (x) }")
    with pytest.raises(tk.OptionError, match="includes 'CPUExecutionProvider'"):
        tk.InferenceSession(source, providers=["CUDAExecutionProvider"])
    with pytest.raises(tk.OptionError, match="threads must be"):
        tk.InferenceSession(source, tk.SessionOptions(intra_op_num_threads=-2))


def test_a_typical_set_up_runs_unchanged():
    tk.set_default_logger_severity(3)
    options = tk.SessionOptions()
    options.graph_optimization_level = tk.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode = tk.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model("(float[n, 2] x) => (y) { y = Neg (x) }").SerializeToString()
    session = tk.InferenceSession(source, options, providers=tk.get_available_providers())
    assert session.run(["y"], {"x": X}, tk.RunOptions())[0].tolist() == [[-1, 2]]
    with pytest.raises(tk.InputError, match=r"must be a list, such as \['y'\]"):
        session.run("y", {"x": X})
