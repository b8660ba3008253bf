"""Operators, passes, analyses, metadata and back ends of a user's own."""

from dataclasses import dataclass

import numpy as np
import pytest
from traced import assert_gradients_right, assert_same, normal

import tensorkiln as tk
from tensorkiln.operators.base import USERS_OPERATORS


@pytest.fixture(autouse=True)
def forget_new_operators():
    known = set(USERS_OPERATORS)
    yield
    for name in USERS_OPERATORS.keys() - known:
        del USERS_OPERATORS[name]


def unary(reference, name="Mine", **methods):
    rules = {"infer": lambda self, x: x, "reference": lambda self, x: reference(x), **methods}
    return tk.operator(type(name, (tk.Op,), {**rules, "__module__": __name__}))()


def test_an_operator_runs_in_numpy_unless_it_decomposes():
    x = normal(5)
    for op, fallbacks in [
        (unary(lambda x: x**3, gradient=lambda self, up, y, x: up * x * x * 3), 1),
        (unary(lambda x: x**3, decompose=lambda self, x: tk.ops.square(x) * x), 0),
    ]:
        cube = tk.jit(lambda x, op=op: op(x + 1))
        assert_same(cube(x), (x + 1) ** 3)
        assert len(cube.program(x).explain().fallbacks) == fallbacks
        assert_gradients_right(lambda x, cube=cube: cube(x).sum(), x, backend="cpu")
    assert_same(tk.ops.apply("Mine", x), x**3)


def test_an_operator_may_have_attributes_and_several_results(backend):
    @tk.operator
    class Top(tk.Op):
        count: int

        def infer(self, x):
            return x.with_shape([self.count]), tk.TensorType(np.int64, [self.count])

        def reference(self, x):
            places = np.argsort(-x)[: self.count]
            return x[places], places

        def gradient(self, upstreams, results, x):
            return tk.ops.zeros_like(x).at[results[1]].set(upstreams[0])

    x = np.array([1.0, 5, 3])
    gradient = tk.grad(lambda x: tk.ops.apply(Top, x, count=2)[0] @ [7, 9])
    assert_same(tk.jit(gradient, backend=backend)(x), np.array([0.0, 7, 9]))


def test_a_faulty_operator_is_caught(backend):
    with pytest.raises(tk.RunError, match=r"Mine gave float64\[1\] in place of float64\[5\]"):
        tk.jit(unary(lambda x: x[:1]), backend=backend)(normal(5))
    with pytest.raises(ValueError, match="read-only"):
        tk.jit(unary(lambda x: np.negative(x, out=x)), backend=backend)(normal(5))
    with pytest.raises(tk.UnsupportedError, match="Mine has no gradient"):
        tk.grad(unary(np.cbrt))(1.0)
    with pytest.raises(tk.GraphError, match="Bare needs a method `infer`"):
        tk.operator(type("Bare", (tk.Op,), {}))


@dataclass(frozen=True)
class Seen:
    """Metadata."""


class Trigonometry(tk.Backend):
    def __init__(self):
        self.parts = []

    def add_passes(self, engine):
        engine.add_stage("mark")
        engine.add_pass("mark", lambda graph: [node.meta.set(Seen()) for node in graph])

    def takes(self, node):
        return node.op.name in ("Sin", "Cos") and Seen in node.meta

    def compile(self, graph):
        self.parts.append([node.op.name for node in graph])
        program = tk.compile(graph, "reference")
        names = [value.name for value in graph.inputs]
        return lambda *arrays: list(program.run(dict(zip(names, arrays, strict=True))).values())


def test_a_back_end_takes_part_of_a_graph_also_inside_loops():
    def function(x):
        sine = tk.ops.sin(x * 2)
        y = tk.ops.cos(sine) + sine
        return tk.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, tk.ops.cos(s[1])), (0, y))[1]

    engine, backend = tk.Engine(), Trigonometry()
    engine.add_backend("trig", backend)
    mixed = tk.jit(function, backend="trig", engine=engine, free={"x": 0})
    for x in normal(4), normal(9):
        assert_same(mixed(x), tk.jit(function)(x))
    assert backend.parts == [["Cos"], ["Sin", "Cos"]]
    steps = mixed.program(x).explain().steps
    assert sum("back end 'trig'" in step.kind for step in steps) == 2
    assert any(step.native for step in steps)
    with pytest.raises(tk.OptionError, match="backend cannot be 'trig'"):
        tk.jit(function, backend="trig")


def test_a_pass_writes_nodes_and_spoils_analyses():
    counts = []

    @tk.analysis
    def size(graph):
        counts.append(len(graph))
        return len(graph)

    def negate_roots(graph):
        assert size(graph) == size(graph)
        for node in graph:
            if node.op.name == "Sqrt":
                tk.rewrite(node, lambda x: -x * 2)
        size(graph)

    engine = tk.Engine()
    engine.add_stage("mine", after="validate")
    engine.add_pass("mine", negate_roots)
    assert tk.jit(tk.ops.sqrt, engine=engine)(np.float32(4)) == -8
    assert counts == [1, 2]


@tk.operator
class Weigh(tk.Op):
    weights: object
    slopes: object = None

    def infer(self, x):
        return x

    def reference(self, x):
        return tk.ops.multiply(x, self.weights)

    def gradient(self, upstream, result, x):
        return self.slopes(upstream)


def test_an_operator_takes_plain_arrays_and_any_attributes():
    x = np.arange(1, 3)
    assert Weigh(np.array([2, 3]))(x).tolist() == [2, 6]
    assert tk.jit(lambda y: Weigh(np.array([2, 3]))(x) + Weigh([1, 0])(y))(x).tolist() == [3, 6]
    signs = tk.jit(lambda y: (Weigh(0.0)(y), Weigh(-0.0)(y)))(1.0)
    assert np.signbit(signs).tolist() == [False, True]


@pytest.mark.parametrize(
    ("slopes", "complaint"),
    [(lambda g: (g, g), "1 inputs, but 2 gradients"), (lambda g: g[:1], r"gives float64\[1\]")],
)
def test_a_gradient_must_fit_the_inputs(slopes, complaint):
    with pytest.raises(tk.GraphError, match=complaint):
        tk.grad(lambda x: Weigh(2, slopes)(x).sum())(np.ones(3))


def test_an_operator_may_have_the_name_of_one_of_tensorkilns(tmp_path):
    mine = unary(lambda x: x + 1, name="Exp", decompose=lambda self, x: x + 1)
    function = tk.jit(lambda x: (mine(x), tk.ops.apply("Exp", x), np.exp(x)))
    assert function(0.5) == (1.5, 1.5, pytest.approx(np.exp(0.5)))
    tk.save(function.graph(0.5), tmp_path / "mine.sqlite3")
    assert tk.compile(tmp_path / "mine.sqlite3").run({"x": 0.5})["output.0"] == 1.5
