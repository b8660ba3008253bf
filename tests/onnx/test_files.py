"""Damaged, foreign and oversized files, and weights that are stored outside the model."""

import contextlib
import os

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import floats, model, result

import tensorkiln as tk

WEIGHTS = floats(3, 5)
PRODUCT = model(
    "(float[n, 3] x) => (y) { p = MatMul (x, w) y = Softmax <axis = 1> (p) }", w=WEIGHTS
)
BYTES = PRODUCT.SerializeToString()


def save_with_weights_in(folder, location, offset=0):
    source = model("(float[3, 5] x) => (y) { y = Add (x, w) }", w=WEIGHTS)
    onnx.external_data_helper.set_external_data(source.graph.initializer[0], location, offset)
    source.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(source.SerializeToString())
    return folder / "model.onnx"


def test_a_file_cut_short_anywhere_is_refused():
    for length in range(BYTES.index(PRODUCT.opset_import[0].SerializeToString())):
        with pytest.raises(tk.FormatError, match="not an ONNX model, or is cut short"):
            tk.load(BYTES[:length])


@settings(max_examples=300)
@given(st.integers(0, len(BYTES) - 1), st.integers(0, 255))
def test_a_damaged_byte_raises_nothing_but_our_errors(position, byte):
    with contextlib.suppress(tk.Error):
        program = tk.compile(BYTES[:position] + bytes([byte]) + BYTES[position + 1 :], "reference")
        assert all(isinstance(name, str) for name in program.run({"x": floats(2, 3)}))


def test_what_is_not_a_model_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("some words\n")
    for source, message in [
        (tmp_path / "absent.onnx", "cannot read .*absent.onnx: No such file"),
        (tmp_path / "notes.txt", "notes.txt is not an ONNX model"),
        (tmp_path, "cannot read"),
        (3, "a model is a path, bytes or an onnx.ModelProto"),
    ]:
        with pytest.raises(tk.FormatError, match=message):
            tk.load(source)


@pytest.mark.parametrize("offset", [0, 3])
def test_external_weights_are_found_from_any_folder(backend, tmp_path, monkeypatch, offset):
    path = save_with_weights_in(tmp_path / "mes modèles", "poids é.bin", offset)
    (path.parent / "poids é.bin").write_bytes(bytes(offset) + WEIGHTS.tobytes())
    monkeypatch.chdir(tmp_path)
    graph = tk.load(path.relative_to(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    assert np.array_equal(result(tk.compile(graph, backend), x=WEIGHTS), 2 * WEIGHTS)


@pytest.mark.parametrize("mmap", [False, True])
def test_external_weights_may_lie_beyond_2_gib_and_are_mapped_on_request(tmp_path, mmap):
    path = save_with_weights_in(tmp_path, "weights.bin", offset=2**32)
    with (tmp_path / "weights.bin").open("wb", buffering=0) as file:
        os.pwrite(file.fileno(), WEIGHTS.tobytes(), 2**32)
        program = tk.compile(path, "reference", mmap=mmap)
        os.pwrite(file.fileno(), (-WEIGHTS).tobytes(), 2**32)
    assert np.array_equal(result(program, x=0 * WEIGHTS), -WEIGHTS if mmap else WEIGHTS)


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_weights_outside_the_models_folder_are_not_read(tmp_path, route):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(WEIGHTS.tobytes())
    location = {"parent": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[route]
    path = save_with_weights_in(tmp_path / "model", location)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(tk.FormatError, match=r"tensor 'w'.* is outside the model's folder"):
        tk.load(path)


def test_missing_and_short_weights_are_named(tmp_path):
    path = save_with_weights_in(tmp_path, "weights.bin")
    with pytest.raises(tk.FormatError, match=r"'weights.bin', is missing"):
        tk.load(path)
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes()[:-1])
    with pytest.raises(tk.FormatError, match=r"'weights.bin', is cut short"):
        tk.load(path)
    with pytest.raises(tk.FormatError, match="load the model by its path"):
        tk.load(path.read_bytes())


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2**20, 2**20], "beyond the limit of 1024 GiB a tensor"),
        ([2**15, 2**15], "takes 4294967296 bytes, but 60 are stored"),
        ([1] * 33, "rank 33 is beyond the limit of 32"),
        ([-3, -5], "negative size"),
    ],
)
def test_a_tensor_that_lies_about_its_size_is_refused(dims, message):
    source = onnx.ModelProto.FromString(BYTES)
    source.graph.initializer[0].dims[:] = dims
    with pytest.raises(tk.Error, match=message):
        tk.load(source)


def test_a_huge_result_is_refused_whether_its_shape_is_stored_or_given(backend):
    huge = [2**31 - 1] * 3
    with pytest.raises(tk.LimitError, match="ConstantOfShape 'y'"):
        tk.load(model("() => (y) { y = ConstantOfShape (shape) }", shape=huge))
    program = tk.compile(model("(int64[3] shape) => (y) { y = ConstantOfShape (shape) }"), backend)
    with pytest.raises(tk.LimitError):
        result(program, shape=huge)
    assert result(program, shape=[1, 1, 2]).tolist() == [[[0, 0]]]


def test_a_function_that_calls_itself_meets_the_nesting_limit():
    text = """(float x) => (y) { y = local.Again (x) }
        <domain: "local", opset_import: ["local" : 1]> Again (a) => (b) { b = local.Again (a) }"""
    with pytest.raises(tk.LimitError, match="nest beyond the limit of 32 levels"):
        tk.load(model(text))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        (
            "a = local.Mine (x) b = local.Mine (a) c = Invented (b) y = Gelu (c)",
            18,
            r"operators: Gelu at opset 18, Invented, local.Mine \(2 nodes\)",
        ),
        ("y = Neg (x)", 999, "opset 999 is newer than"),
        ("y = Add (x, x)", 6, "Add at opset 6"),
        ("y = Neg (nowhere)", 18, "the value 'nowhere' is not defined in the model"),
        ("a = Neg (y) y = Neg (a)", 18, "cycle, which Neg"),
        ("y = Neg (x) y = Abs (x)", 18, "'y' is assigned twice"),
        ("y = Add (x)", 18, "Add 'y': its input 'B' is missing"),
        ("y = Softmax <axes = 0> (x)", 18, "no attribute 'axes' at opset 18"),
        ("y = Cast <to = 14> (x)", 18, "element type complex64 is not supported"),
    ],
)
def test_an_invalid_or_unsupported_model_says_why(body, opset, message):
    with pytest.raises(tk.Error, match=message):
        tk.load(model(f"(float[2] x) => (y) {{ {body} }}", opset))
