"""Integers of 4 and 2 bits: they stay packed, and are never taken for bytes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import model, result
from quantized_cases import Data

import tensorkiln as tk

TYPES = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
ONE, ZERO = np.float32(1), np.zeros((), ml_dtypes.int4)
X = np.array([-100, -8, -3, 7, 8, 100], np.float32)
SCALED = "(float s) => (y) { y = DequantizeLinear (w, s) }"


def constants_of(graph):
    for node in graph:
        yield from (x.array for x in node.inputs if x.is_constant)


def stored_as(form, codes, folder):
    source = model(SCALED, 25, w=codes)
    tensor = source.graph.initializer[0]
    if form == "int32_data":
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
    elif form == "Constant":
        source.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=tensor))
        source.graph.ClearField("initializer")
    onnx.save(source, folder / "a.onnx", save_as_external_data=form == "external", size_threshold=0)
    return folder / "a.onnx"


@pytest.mark.parametrize("form", ["raw_data", "int32_data", "Constant", "external"])
@pytest.mark.parametrize("dtype", TYPES)
def test_stored_codes_stay_packed(form, dtype, tmp_path_factory):
    for shape in (), (3, 5), (0, 3), (70, 64), (67, 65):
        codes = Data().codes(dtype, *shape)
        path = stored_as(form, codes, tmp_path_factory.mktemp("model"))
        assert np.array_equal(result(tk.compile(path, "reference"), s=ONE), codes.astype(float))
        largest = max(it.nbytes for it in constants_of(tk.load(path)))
        assert largest == max(-(-codes.size * ml_dtypes.iinfo(dtype).bits // 8), 1)


def test_packed_codes_survive_the_cache_and_both_files(backend, tmp_path):
    codes = Data().codes(ml_dtypes.int4, 67, 65)
    path = stored_as("raw_data", codes, tmp_path)
    tk.save(tk.load(path), tmp_path / "a.sqlite3")
    programs = [tk.compile(it, backend) for it in (path, path, tmp_path / "a.sqlite3")]
    if backend == "cpu":
        programs[0].save(tmp_path / "a.kiln")
        programs.append(tk.load_program(tmp_path / "a.kiln"))
    for program in programs:
        assert np.array_equal(result(program, s=ONE), codes.astype(float))


def test_too_few_bytes_are_refused():
    source = model(SCALED, 25, w=np.zeros((3, 5), ml_dtypes.uint4))
    source.graph.initializer[0].raw_data = bytes(7)
    with pytest.raises(tk.FormatError, match=r"'w': uint4\[3, 5\] takes 8 bytes, but 7 are stored"):
        tk.load(source)


def branching(body):
    other = "else_branch = e () => (y) { y = Neg (x) }"
    return f"y = If (go) <then_branch = t () => (y) {{ {body} }}, {other}>"


def round_trip(zero):
    return f"q = QuantizeLinear (x, one, {zero})  y = DequantizeLinear (q, one, {zero})"


FUNCTIONS = f"""
<domain: "local", opset_import: ["" : 25]> RoundTrip (x, one, z) => (y) {{ {round_trip("z")} }}
<domain: "local", opset_import: ["" : 25]> Same (a) => (b) {{ b = Identity (a) }}
"""


def with_nodes(nodes):
    text = f"(float[6] x, bool go) => (y) {{ {nodes} }} {FUNCTIONS}"
    return model(text, 25, one=ONE, zero=ZERO, single=[1], twice=2, byte=np.int8(0))


@pytest.mark.parametrize(
    "nodes",
    [
        round_trip("zero"),
        "q = QuantizeLinear <output_dtype = 22> (x, one)  y = Cast <to = 1> (q)",
        f"a = Identity (zero)  b = Reshape (a, single)  c = Transpose (b)  {round_trip('c')}",
        f"z = local.Same (zero)  {round_trip('z')}",
        "y = local.RoundTrip (x, one, zero)",
        branching(round_trip("zero")),
        f"z = Reshape (zero, single)  {branching(round_trip('z'))}",
        f"a = ReduceSum (x)  b = Sub (a, a)  z = QuantizeLinear (b, one, zero)"
        f"{branching(round_trip('z'))}",
        f"y = Loop (twice, , x) <body = b (i, c, x) => (c, y) {{ {round_trip('zero')} }}>",
    ],
)
def test_four_bits_saturate_wherever_the_zero_point_comes_from(backend, nodes):
    y = result(tk.compile(with_nodes(nodes), backend), x=X, go=True)
    assert y.tolist() == [-8, -8, -3, 7, 7, 7]


def test_a_cast_to_bytes_gives_bytes(backend):
    nodes = "z = Cast <to = 3> (zero)  y = QuantizeLinear (x, one, z)"
    y = result(tk.compile(with_nodes(nodes), backend), x=X, go=True)
    assert (y.dtype, y.tolist()) == (np.int8, X.tolist())


def test_weights_enter_a_branch_packed():
    text = f"(float[4, 64] x, bool go) => (y) {{ {branching('y = DequantizeLinear (w, one)')} }}"
    graph = tk.load(model(text, 25, w=np.zeros((4, 64), ml_dtypes.int4), one=ONE))
    taken = graph.outputs[0].producer.op.graphs[1]
    assert [node.op.name for node in taken] == ["Unpack", "Dequantize"]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = QuantizeLinear (x, one, zero)",
        "y = Identity (zero)",
        "y = local.Same (zero)",
        "y = Cast <to = 22> (x)",
        "y = CastLike (x, zero)",
        "y = Add (zero, zero)",
        "s = SequenceConstruct (zero)  y = SequenceAt (s, twice)",
        "y = ConstantOfShape <value = int4[1] {1}> (single)",
        "y = Loop (twice, , zero) <body = b (i, c, z) => (c, z) {}>",
        "y = Loop (twice, , byte) <body = b (i, c, z) => (c, y) { y = Identity (zero) }>",
        "y = If (go) <then_branch = t () => (zero) {}, else_branch = e () => (zero) {}>",
    ],
)
def test_other_uses_are_refused_by_name(nodes):
    with pytest.raises(tk.UnsupportedError, match="element type int4 is not supported"):
        tk.load(with_nodes(nodes))


def test_an_input_is_refused_by_name():
    with pytest.raises(tk.UnsupportedError, match="input 'w': element type uint4 is not"):
        tk.load(model("(uint4[2] w, float s) => (y) { y = DequantizeLinear (w, s) }", 25))


def test_a_zero_point_of_bytes_does_not_suit_four_bits():
    with pytest.raises(tk.DTypeError, match="the zero point of int4 codes cannot be int8"):
        tk.load(with_nodes("y = DequantizeLinear (zero, one, byte)"))
