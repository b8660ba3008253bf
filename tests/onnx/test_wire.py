"""Stored tensors are read as protobuf and onnx would read them, though both are bypassed."""

import numpy as np
import onnx
import pytest
import xxhash
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.formats.documents import Document
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.onnx.skeleton import tensors_in
from tensorkiln.formats.onnx.tensors import TYPE_CODES, TensorReader
from tensorkiln.formats.onnx.wire import WireReader
from tensorkiln.tensor.dtypes import NUMERIC

LARGE = 2**14 + 3  # elements


def large(name, seed):
    return numpy_helper.from_array(floats(LARGE, seed=seed), name)


def with_tensors_everywhere():
    def constant(name, seed):
        return helper.make_node("Constant", [], [name], value=large(name, seed))

    branch = helper.make_graph([constant("a", 0)], "branch", [], [], [large("b", 1)])
    nodes = [constant("c", 2), helper.make_node("If", ["x"], ["y"], then_branch=branch, alpha=1.0)]
    stored = [large("d", 3), numpy_helper.from_array(floats(4), "small"), large("e", 4)]
    function = helper.make_function("local", "F", [], ["f"], [constant("f", 5)], [])
    made = helper.make_model(helper.make_graph(nodes, "g", [], [], stored), functions=[function])
    made.doc_string = "long" * LARGE
    return made


def put_together(content):
    """None if it cannot be parsed."""
    text, raw_data, digest = WireReader(InputFile(content)).read()
    assert digest == xxhash.xxh3_128_digest(content)
    if parsed := parse(text):
        for tensor in tensors_in(parsed):
            if tensor.raw_data in raw_data:
                tensor.raw_data = bytes(raw_data[tensor.raw_data])
    return parsed


def parse(content):
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        return None


def test_large_tensors_are_cut_out_wherever_they_lie():
    source = with_tensors_everywhere()
    _, raw_data, _ = WireReader(InputFile(source.SerializeToString())).read()
    assert [len(it) for it in raw_data.values()] == [4 * LARGE] * 6
    assert put_together(source.SerializeToString()) == source


def test_a_damaged_file_is_read_as_protobuf_reads_it():
    content, random = with_tensors_everywhere().SerializeToString(), np.random.default_rng(0)
    starts = [content.index(large("", seed).raw_data) for seed in range(6)]
    outcomes = set()
    for start in starts:
        assert put_together(content[: start + 2**16]) is None
        for place in range(start - 40, start):
            damaged = content[:place] + random.bytes(1) + content[place + 1 :]
            expected = parse(damaged)
            outcomes.add(expected is None)
            assert put_together(damaged) == expected
    assert outcomes == {True, False}
    assert put_together(content * 2) == parse(content * 2)  # messages that repeat are merged


def test_a_large_tensor_of_the_wrong_size_is_reported_with_its_true_size():
    source = model("(float[1] x) => (y) { y = Add (x, w) }", w=floats(LARGE))
    assert np.array_equal(result(tk.compile(source, "reference"), x=np.float32([0])), floats(LARGE))
    source.graph.initializer[0].dims[0] += 1
    with pytest.raises(tk.FormatError, match=f"but {4 * LARGE} are stored"):
        tk.load(source)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_elements_in_typed_fields_are_read_as_onnx_reads_them(dtype):
    numbers = [1.5, -0.0, np.inf] if dtype.is_float else [dtype.lowest, dtype.highest, 1]
    array, reader = np.array([numbers], dtype.numpy), TensorReader(Document(b""))
    tensor = helper.make_tensor("w", TYPE_CODES[dtype], array.shape, array, raw=False)
    read = reader.read(tensor)
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())
    tensor.dims[0] = 2
    with pytest.raises(tk.FormatError, match="do not fill"):
        reader.read(tensor)
