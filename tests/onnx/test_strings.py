"""String tensors: as inputs, outputs and constants, and in the operators that move them."""

import pickle

import numpy as np
import pytest
from onnx_models import model, result
from onnx_runtime import assert_agrees, node_model

import tensorkiln as tk
from tensorkiln.graph import Graph
from tensorkiln.operators import Writer
from tensorkiln.operators.strings import IndexOf
from tensorkiln.tensor.dtypes import DType

WORDS = np.array([["a", "", "né"], ["日本", "a", "a b"]], object)
MOVES = {
    "Identity": ({}, {}),
    "Transpose": ({}, {}),
    "Flatten": ({}, {"axis": 0}),
    "Reshape": ({"shape": [3, -1]}, {}),
    "Unsqueeze": ({"axes": [0]}, {}),
    "Expand": ({"shape": [2, 1, 1]}, {}),
    "Tile": ({"repeats": [2, 2]}, {}),
    "Slice": ({"starts": [1], "ends": [9]}, {}),
    "Concat": ({"other": WORDS[:1]}, {"axis": 0}),
    "Gather": ({"indices": [2, 0]}, {"axis": 1}),
    "GatherElements": ({"indices": [[1, 0, 1]]}, {}),
    "GatherND": ({"indices": [[1, 0]]}, {}),
    "ScatterND": ({"indices": [[0, 1]], "updates": np.array(["new"], object)}, {}),
    "Compress": ({"condition": [True, False, True]}, {"axis": 1}),
    "Equal": ({"other": WORDS[0]}, {}),
}
PICK = "(string[N] x, bool[N] c) => (string[N] y) { y = Where(c, x, other) }"


def picking():
    return model(PICK, other=np.array("other", object))


@pytest.mark.parametrize("op_type", MOVES)
def test_moves_are_native(backend, op_type):
    others, attributes = MOVES[op_type]
    source, feeds = node_model(op_type, {"x": WORDS, **others}, stored=others, **attributes)
    program = assert_agrees(source, feeds, backend)
    assert backend == "reference" or not program.explain().fallbacks


def test_in_loops_and_branches(backend):
    text = """(string[N] x, int64 n) => (string[?] last, string[?] all) {
        last, all = Loop(n, yes, x) <body = b (int64 i, bool c, string[?] s) => (d, t, item) {
            item = Gather(s, i)
            is_a = Equal(item, a)
            t = If(is_a) <then_branch = t () => (u) { u = Concat <axis = 0> (s, more) },
                          else_branch = e () => (v) { v = Identity(s) }>
            d = Identity(c)
        }>
    }"""
    stored = {"yes": True, "a": np.array("a", object), "more": np.array(["z"], object)}
    program = tk.compile(model(text, 19, **stored), backend)
    outputs = program.run({"x": ["a", "b", "a"], "n": 4})
    assert [it.tolist() for it in outputs.values()] == [list("abazz"), list("abaz")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array(["né", ""]), ["né", ""]),
        (np.array(["né".encode(), b"b"]), ["né", "b"]),
        (np.array(["a\0", "b"], np.dtypes.StringDType()), ["a\0", "b"]),
        (np.array([np.nan, None], object), ["nan", "None"]),
        (np.array(list("abcd"), object)[::2], ["a", "c"]),
        (["a", "b"], ["a", "b"]),
    ],
)
def test_forms_of_input(backend, given, expected):
    program = tk.compile(picking(), backend)
    for x in np.array(["first", "run"], object), given:
        y = result(program, x=x, c=np.ones(2, bool))
    assert (y.dtype, y.tolist()) == (object, expected)


@pytest.mark.parametrize("given", [np.ones(2), [["a"], "b"], np.array([b"\xff", b""])])
def test_other_inputs_are_refused(given):
    with pytest.raises(tk.InputError, match="input 'x' must be string"):
        result(tk.compile(picking(), "reference"), x=given, c=[True, True])


def test_arithmetic_is_refused():
    with pytest.raises(tk.DTypeError, match="string"):
        tk.compile(model("(string[2] x) => (y) { y = Add(x, x) }"))


def test_index_of_strings_that_only_the_run_has(backend):
    writer = Writer(Graph())
    x = writer.input("x", DType.string, (4,))
    writer.graph.add_output("y", IndexOf(("b", "a", "b"))(x).value)
    program = tk.compile(writer.graph, backend)
    assert result(program, x=["a", "new", "b", "newer"]).tolist() == [1, 3, 0, 3]
    assert result(program, x=["newer", "b", "", "a"]).tolist() == [3, 0, 3, 1]


def test_programs_with_strings_are_stored(tmp_path):
    program = tk.compile(picking())
    program.save(tmp_path / "a.kiln")
    tk.save(tk.load(picking()), tmp_path / "a.sqlite3")
    copies = [tk.load_program(tmp_path / "a.kiln"), pickle.loads(pickle.dumps(program))]
    for copy in (*copies, tk.compile(picking()), tk.compile(tmp_path / "a.sqlite3")):
        assert result(copy, x=["a", "b"], c=[False, True]).tolist() == ["other", "b"]
