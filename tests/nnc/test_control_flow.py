"""NNC's loops and branches, and the predicates that its files lack."""

import numpy as np
import pytest
from nnc_files import Sketch, assert_as_ccv, golden, golden_arrays, info, ints

import tensorkiln as tk

WHILE = {"flags": 0x10, "graph_ref": ints(1), "graph_ref_size": 1}
DOUBLE = {"cmd_info": info(at64=2.0)}


def asking(*slots):
    return {"p_while_inputs": ints(*slots), "p_while_input_size": len(slots), **WHILE}


def breaking_at(id):
    return {"breakpoints": ints(id), "breakpoint_size": 1}


@pytest.mark.parametrize("rounds", range(4))
def test_carry_overs_happen_all_at_once(tmp_path, backend, rounds):
    """Each round a, b = b, a + b. The sum is before the breakpoint, so it runs once more."""
    sketch = Sketch(tmp_path)
    outer = [sketch.tensor(name, (1,)) for name in ("a", "b", "sum", "copy")]
    body = sketch.sub_graph(**breaking_at(0))
    a = sketch.tensor("a", (1,), graph=body, p_ref=1, assign_ref=2)
    b = sketch.tensor("b", (1,), graph=body, p_ref=2, assign_ref=3)
    sketch.command("EWSUM", [a, b], [sketch.tensor("sum", graph=body, p_ref=3)], body)
    sketch.command("DATA_TRANSFER", [a], [sketch.tensor("copy", graph=body, p_ref=4)], body)
    sketch.command("GRAPH", outer[:2], outer[2:], **asking(-2))
    graph = tk.load(sketch.written(), predicates={(0, 0): lambda count: count[0] < rounds})
    got = tk.compile(graph, backend).run({"a": [2], "b": [3]})
    assert (got["sum"], got["copy"]) == ([5, 8, 13, 21][rounds], [0, 2, 3, 5][rounds])


def test_a_loop_may_have_inputs_weights_and_a_branch_of_its_own(tmp_path, backend):
    """The branch adds a weight in round 1, doubles in round 2, and is bypassed otherwise."""
    sketch = Sketch(tmp_path)
    y = sketch.tensor("y", (2,))
    body = sketch.sub_graph(**breaking_at(0))
    adding, doubling = sketch.sub_graph(body), sketch.sub_graph(body)
    state = sketch.tensor("x", (2,), graph=body, assign_ref=2)
    result = sketch.tensor(None, (2,), graph=body, p_ref=y + 1, bypass_ref=state + 1)
    for branch in adding, doubling:
        sketch.tensor(None, (2,), graph=branch, p_ref=state + 1)
        sketch.tensor(None, graph=branch, p_ref=result + 1)
    sketch.bind(sketch.tensor("w", (2,), graph=adding), np.float32([10, 20]), adding)
    sketch.command("EWSUM", [0, 2], [1], adding)
    sketch.command("SCALAR_MUL", [0], [1], doubling, **DOUBLE)
    sketch.command("NOOP", [], [], body)
    choosing = {"flags": 0x20, "graph_ref": ints(1, 2), "graph_ref_size": 2}
    arguments = {"case_of_argument_offset": 1, "case_of_argument_size": 1}
    sketch.command("GRAPH", [state, -2], [result], body, **choosing, **arguments)["name"] = "pick"
    sketch.command("GRAPH", [], [y], **asking(-2))["name"] = "steps"

    def outputs(rounds):
        predicates = {"steps": lambda count: count < rounds, "pick": lambda count: count - 1}
        return tk.compile(tk.load(sketch.written(), None, predicates), backend).run({"x": [1, 2]})

    assert outputs(3)["y"].tolist() == [22, 44]
    with pytest.raises(tk.RunError, match=r"CASE_OF 'pick'.*beyond the 2 that there are"):
        outputs(4)


def test_missing_predicates_are_listed():
    with pytest.raises(tk.OptionError) as missing:
        tk.load(golden("while_nested"))
    assert "{'outer' or (0, 1): function}, which takes int64[1] and" in str(missing.value)
    assert "{'inner' or (1, 2): function}, which takes int64[1], int64[1]" in str(missing.value)
    with pytest.raises(tk.Error, match="CASE_OF 'switch': it needs predicates"):
        tk.compile(golden("case_of_branch"))
    with pytest.raises(tk.Error) as refusal:
        tk.compile(golden("while_count"))
    assert str(refusal.value).count("WHILE") == 1


def test_a_given_predicate_wins_over_a_stored_one(tmp_path):
    tk.save(tk.load(golden("while_count"), predicates={"repeat": lambda _: False}), tmp_path / "a")
    inputs = golden_arrays("while_zero_rounds", "in")
    assert_as_ccv(tk.compile(tk.load(tmp_path / "a", ["y"])).run(inputs), "while_zero_rounds")
    graph = tk.load(tmp_path / "a", predicates={"repeat": lambda count: count < 5})
    assert_as_ccv(tk.compile(graph).run(golden_arrays("while_count", "in")), "while_count")
    with pytest.raises(tk.UnsupportedError, match="no predicates: WHILE 'repeat'"):
        tk.save(graph, tmp_path / "b", strict_nnc=True)


@pytest.mark.parametrize(
    ("name", "predicates", "message"),
    [
        ("while_count", {"other": bool}, r"names 'other', but the model takes 'repeat', \(0, 1\)"),
        ("mlp", {"other": bool}, "takes none"),
        ("while_count", {"repeat": 5}, "dict of functions"),
        ("while_count", [bool], "dict of functions"),
        ("while_count", {"repeat": lambda: True}, r"'repeat': it must take int64\[1\]"),
        ("while_count", {"repeat": lambda n: bool(n < 1)}, "the predicate 'repeat'"),
        ("while_count", {"repeat": lambda n: (n < 1, n < 2)}, "must give one element"),
        ("while_count", {"repeat": lambda n: None}, "must give one element"),
        ("case_of_branch", {"switch": lambda x: x}, "the number of a branch, not a float32"),
    ],
)
def test_bad_predicates_are_refused(name, predicates, message):
    with pytest.raises(tk.Error, match=message):
        tk.load(golden(name), predicates=predicates)


@pytest.mark.parametrize(("x", "expected"), [(3, 24), (50, 50)])
def test_a_predicate_may_read_a_carry_over_before_it_is_written(tmp_path, x, expected):
    """The loop's state has one row in the root, which is both its input and its output."""
    sketch = Sketch(tmp_path)
    body = sketch.sub_graph(**breaking_at(0))
    state = sketch.tensor("x", (1,), graph=body, p_ref=1, assign_ref=2)
    doubled = sketch.tensor("doubled", graph=body)
    sketch.command("NOOP", [], [], body)
    sketch.command("SCALAR_MUL", [state], [doubled], body, **DOUBLE)
    sketch.command("GRAPH", [], [sketch.tensor("x", (1,))], **asking(doubled))
    graph = tk.load(sketch.written(), predicates={(0, 0): lambda doubled: doubled < 20})
    assert tk.compile(graph, "reference").run({"x": [x]})["x"] == expected


def test_a_shared_tensor_without_a_type_has_its_parents(tmp_path):
    sketch = Sketch(tmp_path)
    x, y = sketch.tensor("x", (2,)), sketch.tensor("y", (2,), "float64")
    branch = sketch.sub_graph()
    inner = [sketch.tensor(None, graph=branch, p_ref=id + 1) for id in (x, y)]
    sketch.command("DATATYPE_CONVERSION", inner[:1], inner[1:], branch)
    sketch.command("GRAPH", [x], [y], flags=0x20, graph_ref=ints(1), graph_ref_size=1)
    graph = tk.load(sketch.written(), predicates={(0, 0): lambda: 0})
    got = tk.compile(graph, "reference").run({"x": [1, 2]})["y"]
    np.testing.assert_array_equal(got, np.float64([1, 2]), strict=True)
