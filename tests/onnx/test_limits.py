"""A model past a limit is refused by counting, before its nodes are converted."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper
from onnx_models import model, result

import tensorkiln as tk
from tensorkiln.formats.onnx import graphs, limits


@pytest.fixture
def converted(monkeypatch):
    """The nodes so far. A test fails at the hundredth."""
    nodes, convert = [], graphs._convert_node

    def counting(scope, node):
        nodes.append(node)
        assert len(nodes) < 100
        return convert(scope, node)

    monkeypatch.setattr(graphs, "_convert_node", counting)
    return nodes


def functions(levels, body, leaf="b = Sin(a)", opset=18):
    """Each function has this `body`, in which F is the one before it."""
    head = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>'
    bodies = [leaf, *(body.replace("F", f"local.f{n}") for n in range(levels))]
    defined = " ".join(f"{head} f{n} (a) => (b) {{ {it} }}" for n, it in enumerate(bodies))
    return model(f"(float[1] x) => (y) {{ y = local.f{levels}(x) }} {defined}", opset)


TWICE = "t = F(a) b = F(t)"
IN_BRANCHES = """c = IsNaN(a) b = If(c) <then_branch = t () => (p) { p = F(a) },
    else_branch = e () => (q) { r = F(a) q = F(r) }>"""


@pytest.mark.parametrize(
    "made",
    [
        functions(19, TWICE),
        functions(31, TWICE),
        functions(13, IN_BRANCHES),
        functions(18, TWICE, "b = Softsign(a)"),
        functions(17, TWICE, "b = LogCumSumExp(a, a)", onnx.defs.onnx_opset_version()),
    ],
)
def test_functions_that_expand_to_too_many_nodes(made, converted):
    with pytest.raises(tk.LimitError, match="limit of 1048576 nodes"):
        tk.load(made)
    assert not converted


def test_a_graph_that_a_function_is_given_counts_each_time_it_is_used(converted):
    made = functions(16, TWICE)
    call = made.graph.node[0]
    graph = helper.make_graph([call], "g", [], [helper.make_empty_tensor_value_info("y")])
    branches = [helper.make_node("If", ["a"], [f"b{n}"]) for n in range(4)]
    for node in branches:
        for name in "then_branch", "else_branch":
            node.attribute.add(name=name, ref_attr_name="body", type=AttributeProto.GRAPH)
    made.functions.append(helper.make_function("local", "g", ["a"], ["b0"], branches, [], ["body"]))
    call.CopyFrom(helper.make_node("g", ["x"], ["y"], domain="local", body=graph))
    with pytest.raises(tk.LimitError, match="limit of 1048576 nodes"):
        tk.load(made)
    assert not converted


def test_the_count_is_exact(monkeypatch, converted):
    made = functions(2, IN_BRANCHES)
    tk.load(made)
    monkeypatch.setattr(limits, "MAX_NODES", len(converted))
    tk.load(made)
    converted.clear()
    monkeypatch.setattr(limits, "MAX_NODES", limits.MAX_NODES - 1)
    with pytest.raises(tk.LimitError):
        tk.load(made)
    assert not converted


def test_nesting(converted):
    for levels in 32, 3000:
        with pytest.raises(tk.LimitError, match="limit of 32 levels"):
            tk.load(functions(levels, "b = F(a)"))
    assert not converted
    assert len(tk.load(functions(31, "b = F(a)"))) == 1


def sequence(nodes, **stored):
    return model(
        f"(float[1] x) => (y) {{ e = SequenceEmpty() {nodes} y = SequenceLength(q) }}", **stored
    )


def loop(body, condition="Identity(c)", given="e", made="q"):
    return f"""{made} = Loop(n, "", {given}) <body = b (int64 i, bool c, s) => (bool d, r) {{
        d = {condition} {body} }}>"""


def copies(count):
    return ", ".join(["x"] * count)


APPEND = "r = SequenceInsert(s, x)"
MIXED = "m = SequenceConstruct(x, n)"  # of two ranks, so a loop that appends to it is unrolled
UNTAKEN = f"""z = If(yes) <then_branch = t () => (x) {{}}, else_branch = f () => (u0) {{
    {" ".join(f"u{n} = Sin(x)" for n in range(300))} }}>"""


def unrolled(body, condition="Identity(c)", **stored):
    return sequence(f"{MIXED} {loop(body, condition, 'm')}", **stored)


@pytest.mark.parametrize(
    "made",
    [
        sequence(f"q = SequenceConstruct({copies(4097)})"),
        sequence(f"p = SequenceConstruct({copies(4096)}) q = SequenceInsert(p, x)"),
        unrolled(APPEND, n=4097),
        unrolled(APPEND, "Identity(yes)", n=10**9, yes=True),
        unrolled(APPEND, "Constant<value = bool {1}>()", n=10**9),
        unrolled(f"{APPEND} {UNTAKEN}", n=4000, yes=True),
    ],
)
def test_sequences_and_the_loops_that_are_unrolled_for_them(made, converted):
    with pytest.raises(tk.LimitError, match=r"4096|1048576 nodes"):
        tk.load(made)


@pytest.mark.parametrize(
    "nodes", ["k = Unsqueeze(n, first) a = Expand(x, k) q = SplitToSequence(a)", loop(APPEND)]
)
def test_a_long_sequence_of_one_rank_is_not_unrolled(nodes, converted):
    assert result(tk.compile(sequence(nodes, n=10**5, first=[0])), x=[1]) == 10**5


def test_a_loop_that_breaks_is_not_held_to_its_trip_count():
    made = sequence(loop(APPEND, "Less(i, two)"), n=2**63 - 1, two=2)
    assert result(tk.compile(made), x=[1]) == 3


@pytest.mark.parametrize(("rounds", "length"), [(2**31, 1), (2**30, 1024)])
def test_a_stack_is_counted_before_its_loop_starts(rounds, length, backend):
    text = """(int64 n, bool go, float[k] x) => (y) { y = Loop(n, go)
        <body = b (int64 i, bool c) => (bool d, w) { d = Identity(c) w = Identity(x) }> }"""
    program, x = tk.compile(model(text), backend), np.ones(length, np.float32)
    with pytest.raises(tk.LimitError, match="is beyond"):
        result(program, n=rounds, go=True, x=x)
    assert result(program, n=rounds, go=False, x=x).shape == (0, length)


@pytest.mark.parametrize("length", [33, 10**9])
@pytest.mark.parametrize("node", ["Reshape(x, s)", "Expand(x, s)", "ConstantOfShape(s)"])
def test_a_shape_with_too_many_axes(node, length):
    with pytest.raises(tk.LimitError, match=str(length)):
        tk.load(model(f"(float[1] x, int64[{length}] s) => (y) {{ y = {node} }}"))
