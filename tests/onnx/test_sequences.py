"""Sequences, maps and optional values: inside a model, and as its inputs and outputs."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import floats, model, result
from onnx_runtime import ML, assert_agrees, assert_same, node_model, oracle

import tensorkiln as tk

UNEVEN = [floats(2, 3), floats(0, 3), floats(4, 3), floats(1, 3)]
WIDE = [x.T for x in UNEVEN]
EVEN = [floats(2, 3, seed=seed) for seed in range(3)]


def on_sequence(nodes, result="y", **stored):
    source = model(f"(seq(float[]) s, int64 i) => ({result}) {{ {nodes} }}", **stored)
    source.graph.input[0].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    return source


def agrees_on_all(source, backend, *feeds):
    """With one compile."""
    program, session = tk.compile(source, backend), oracle(source)
    for feed in feeds:
        feed = {name: x if isinstance(x, list) else np.array(x) for name, x in feed.items()}
        assert_same(list(program.run(feed).values()), session.run(None, feed))
    assert len(program._compiled.specialised) + bool(program._compiled.default) == 1
    assert backend == "reference" or not program.explain().fallbacks
    return program


@pytest.mark.parametrize(
    ("nodes", "items"),
    [
        ("y = Identity(s)", UNEVEN),
        ("y = SequenceLength(s)", UNEVEN),
        ("y = SequenceAt(s, i)", UNEVEN),
        ("y = SequenceErase(s, i)", UNEVEN),
        ("y = SequenceErase(s)", UNEVEN),
        ("x = SequenceAt(s, i) y = SequenceInsert(s, x)", UNEVEN),
        ("x = SequenceAt(s, i) n = Neg(x) y = SequenceInsert(s, n, i)", UNEVEN),
        ("y = ConcatFromSequence <axis = 0> (s)", UNEVEN),
        ("y = ConcatFromSequence <axis = -1> (s)", WIDE),
        ("t = SequenceErase(s, i) y = ConcatFromSequence <axis = 0> (t)", UNEVEN),
        ("y = ConcatFromSequence <axis = 1, new_axis = 1> (s)", EVEN),
        ("t = SequenceErase(s, i) y = ConcatFromSequence <axis = 2, new_axis = 1> (t)", EVEN),
        (
            "y = SequenceMap(s, i) <body = b (float[] x, int64 k) => (float[] z) { z = Neg(x) }>",
            WIDE,
        ),
    ],
)
def test_a_sequence_as_an_input(backend, nodes, items):
    feeds = [{"s": items, "i": 2}, {"s": items[::-1][:3], "i": -1}, {"s": items * 2, "i": 0}]
    source = on_sequence(nodes)
    for body in (it.g for it in source.graph.node[0].attribute if it.HasField("g")):
        for info in body.input[0], body.output[0]:
            info.type.tensor_type.ClearField("shape")
    agrees_on_all(source, backend, *feeds)


@pytest.mark.parametrize("items", [[], [floats(2), floats(1, 3), floats()], [floats(2), floats(3)]])
def test_empty_sequences_and_mixed_ranks(backend, items):
    source = on_sequence("t = SequenceInsert(s, x) y = SequenceAt(t, i)", "t, y", x=floats(5, 1))
    program = tk.compile(source, backend)
    for position in 0, -1:
        whole = [*items, floats(5, 1)]
        expected = [whole, np.asarray(whole[position])]
        assert_same(list(program.run({"s": items, "i": position}).values()), expected)


@pytest.mark.parametrize(
    ("nodes", "feeds", "message"),
    [
        ("y = SequenceAt(s, i)", {"s": UNEVEN, "i": 4}, "position 4 is out of range"),
        ("y = SequenceErase(s, i)", {"s": UNEVEN, "i": -5}, "position -5 is out of range"),
        ("y = ConcatFromSequence <axis = 1> (s)", {"s": UNEVEN}, "sizes differ"),
        ("y = ConcatFromSequence <axis = 0> (s)", {"s": []}, "nothing to concatenate"),
        ("y = Identity(s)", {"s": floats(2)}, "must be a list"),
        ("y = Identity(s)", {"s": [np.ones(2)]}, r"'s\[0\]' must be float32, not float64"),
        ("y = Neg(s)", {"s": EVEN}, "wrong kind: seq"),
    ],
)
def test_errors(backend, nodes, feeds, message):
    with pytest.raises(tk.Error, match=message):
        tk.compile(on_sequence(nodes), backend).run({"i": 0} | feeds)


@pytest.mark.parametrize(
    ("split", "given"),
    [
        ("<axis = 1> (x)", [1]),
        ("<axis = -1, keepdims = 0> (x)", [1]),
        ("<axis = 1, keepdims = 0> (x, one)", [1]),  # PyTorch's `unbind`
        ("<axis = 0> (x, two)", [1]),
        ("<axis = 1> (x, two)", [1]),
        ("<axis = 1> (x, lengths)", [1, 0, 4]),
    ],
)
def test_splitting_a_free_size(backend, split, given):
    text = f"(float[a, b, c] x, int64[k] lengths) => (y) {{ y = SplitToSequence {split} }}"
    feeds = {"x": floats(3, 5, 2), "lengths": np.array(given)}
    agrees_on_all(
        model(text, one=1, two=2), backend, feeds, {"x": floats(4, 2, 3), "lengths": np.array([2])}
    )


@pytest.mark.parametrize("shapes", [[(0, 0), (2, 3), (0, 5), (1, 3)], [(0, 1), (0, 3)]])
def test_an_empty_item_need_not_fit(backend, shapes):
    feeds = {"s": [floats(*it) for it in shapes], "i": 0}
    agrees_on_all(on_sequence("y = ConcatFromSequence <axis = 0> (s)"), backend, feeds)
    text = """(float[a, b] e, float[c, d] x) => (y) {
        s = SequenceConstruct(e, x) y = ConcatFromSequence <axis = 0> (s)
    }"""
    assert_agrees(model(text), {"e": floats(*shapes[0]), "x": floats(*shapes[1])}, backend)


def test_a_device_is_given_the_parts_of_a_sequence():
    program = tk.compile(model("(float[2] x) => (y) { y = SplitToSequence(x) }"), "reference")
    assert list(program.run({"x": floats(2)}, device="cpu")) == ["y[0]", "y[1]"]


def test_a_traced_function_cannot_pass_a_sequence():
    graph = tk.load(on_sequence("y = SequenceAt(s, i)"))
    with pytest.raises(tk.UnsupportedError, match="input 's' is not a tensor"):
        tk.jit(lambda x: graph(x, 0))(floats(2))


def appending(step, result="y = Identity(q)"):
    text = f"""(float[N] x) => (y) {{
        n = Size(x) e = SequenceEmpty()
        q = Loop(n, yes, e) <body = b (int64 i, bool c, seq(float) s) => (bool d, t) {{
            r = Gather(x, i) {step} d = Identity(c)
        }}>
        {result}
    }}"""
    source = model(text, yes=True, zero=np.float32(0), first=[0], last=-1)
    body = source.graph.node[2].attribute[0].g
    body.input[2].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    return source


FILTER = """keep = Less(r, zero) t = If(keep) <
    then_branch = a () => (u) { u = SequenceInsert(s, r) },
    else_branch = b () => (v) { v = Identity(s) }>"""
PREFIXES = "k = Unsqueeze(i, first) p = Slice(x, first, k) t = SequenceInsert(s, p)"
STEPS = {
    "append": "t = SequenceInsert(s, r)",
    "twice": "u = SequenceInsert(s, r) l = SequenceAt(u, last) m = Neg(l) t = SequenceInsert(u, m)",
    "prepend": "z = Sub(i, i) t = SequenceInsert(s, r, z)",
    "replace": "t = SequenceConstruct(r, r)",
    "filter": FILTER,
    "prefixes": PREFIXES,
}


@pytest.mark.parametrize("step", STEPS)
def test_a_list_that_grows_in_a_loop(backend, step):
    agrees_on_all(appending(STEPS[step]), backend, *({"x": floats(n)} for n in (7, 0, 1, 300)))


@pytest.mark.parametrize("step", ["append", "twice", "filter"])
def test_appending_copies_only_what_is_new(step):
    """Copying the whole list in each iteration would move 2 TB."""
    x = -np.arange(1, 500_001, dtype=np.float32)
    source = appending(STEPS[step], "y = ConcatFromSequence <axis = 0, new_axis = 1> (q)")
    y = result(tk.compile(source), x=x)
    np.testing.assert_array_equal(y[:: 1 + (step == "twice")], x)


def test_a_list_of_other_shapes_indexed_by_a_loop(backend):
    text = """(float[2] a, float[n] b, int64 count) => (y) {
        s = SequenceConstruct(a, b, a)
        y = Loop(count, yes) <body = b (int64 i, bool c) => (bool d, float total) {
            item = SequenceAt(s, i) total = ReduceSum <keepdims = 0> (item) d = Identity(c)
        }>
    }"""
    agrees_on_all(model(text, yes=True), backend, {"a": floats(2), "b": floats(5), "count": 3})


@pytest.mark.parametrize("content", [floats(2), None, "left out"])
def test_an_optional_input_and_output(backend, content):
    text = """(optional(float[2]) x) => (bool has, optional(float[2]) y) {
        has = OptionalHasElement(x) y = Identity(x)
    }"""
    program = tk.compile(model(text), backend)
    feeds = {} if isinstance(content, str) else {"x": content}
    assert_same(list(program.run(feeds).values()), oracle(model(text)).run(None, feeds))
    assert program.interface.inputs[0].onnx_type == "optional(tensor(float))"


@pytest.mark.parametrize(("type", "content"), [("float[2]", floats(2)), ("seq(float[2, 3])", EVEN)])
def test_an_old_opset_takes_optional_values_alone(type, content):
    nodes = "has = OptionalHasElement(x) y = OptionalGetElement(x)"
    source = model(f"(optional({type}) x) => (has, y) {{ {nodes} }}", opset=17)
    assert_agrees(source, {"x": content}, "reference")


def zip_map(x, **labels):
    source, feeds = node_model("ZipMap", {"x": x}, domain=ML, **labels)
    key = TensorProto.STRING if "classlabels_strings" in labels else TensorProto.INT64
    value = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    source.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(value))
    return source, feeds


@pytest.mark.parametrize("shape", [(2, 3), (3,), (0, 3), (20, 3)])
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, -1, 3]}, {"classlabels_strings": ["é", "b", "a"]}]
)
def test_zip_map(backend, shape, labels):
    source, feeds = zip_map(floats(*shape), **labels)
    program = assert_agrees(source, feeds, backend)
    assert program.interface.outputs[0].onnx_type == oracle(source).get_outputs()[0].type


def test_maps_are_stored_checked_and_profiled(tmp_path):
    source, feeds = zip_map(floats(2, 2), classlabels_strings=["no", "yes"])
    program = tk.compile(source)
    program.save(tmp_path / "a.kiln")
    tk.save(tk.load(source), tmp_path / "a.sqlite3")
    for copy in tk.load_program(tmp_path / "a.kiln"), tk.compile(tmp_path / "a.sqlite3"):
        assert copy.run(feeds) == program.run(feeds)
    assert program.check(feeds)
    assert program.profile(feeds, seconds=0).kernels


def on_a_map(op_type, key, value, **attributes):
    source, _ = node_model(op_type, {"x": 0}, domain=ML, **attributes)
    tensor = helper.make_tensor_type_proto(value, [])
    source.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, tensor))
    return source


INT, FLOAT, STRING = TensorProto.INT64, TensorProto.FLOAT, TensorProto.STRING
NUMBERED = {5: 1.5, 0: -2.75, 2: 3.0}


@pytest.mark.parametrize(
    ("source", "given"),
    [
        (on_a_map("DictVectorizer", INT, FLOAT, int64_vocabulary=[2, 9, 5, 2]), NUMBERED),
        (on_a_map("DictVectorizer", STRING, FLOAT, string_vocabulary=["b", "a"]), {"b": 0.5}),
        (on_a_map("DictVectorizer", STRING, FLOAT, string_vocabulary=["b", "a"]), {"a": True}),
        (on_a_map("CastMap", INT, FLOAT), NUMBERED),
        (
            on_a_map("CastMap", INT, FLOAT, cast_to="TO_INT64", map_form="SPARSE", max_map=4),
            NUMBERED,
        ),
        (on_a_map("CastMap", INT, FLOAT, cast_to="TO_STRING"), NUMBERED),
        (
            on_a_map("CastMap", INT, FLOAT, cast_to="TO_STRING", map_form="SPARSE", max_map=3),
            {1: 0.5},
        ),
    ],
)
def test_a_map_as_an_input(backend, source, given):
    program = assert_agrees(source, {"x": given}, backend)
    assert program.interface.inputs[0].onnx_type == oracle(source).get_inputs()[0].type


def test_maps_that_onnx_runtime_cannot_take_from_python(backend):
    words = on_a_map("DictVectorizer", INT, STRING, int64_vocabulary=[2, 9])
    assert result(tk.compile(words, backend), x={9: "a", 1: "b"}).tolist() == [["", "a"]]
    numerals = on_a_map("CastMap", INT, STRING)
    assert result(tk.compile(numerals, backend), x={3: "2.5", 1: "-1"}).tolist() == [[-1, 2.5]]
