"""When a program must be compiled again, and when it must not."""

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.driver.specialisation import MAX_VARIANTS

SUM_ALONG = model("(float[a, b] x, int64[1] axis) => (y) { y = ReduceSum (x, axis) }")
ADD = model("(float[n] a, float[n] b) => (y) { y = Add (a, b) }")


class Compiles(list):
    """Lists the input types of each graph that its engine is run on."""

    def __init__(self):
        self.engine = tk.Engine()
        self.engine.add_stage("count")
        self.engine.add_pass(
            "count", lambda graph: self.append([str(x.type) for x in graph.inputs])
        )


@pytest.fixture
def compiles():
    return Compiles()


def test_free_sizes_cost_one_compile(backend, compiles):
    program = tk.compile(ADD, backend, engine=compiles.engine)
    for n in range(600):
        assert result(program, a=np.ones(n, "f"), b=np.ones(n, "f")).sum() == 2 * n
    assert compiles == [["float32[n]", "float32[n]"]]


def test_an_input_that_decides_an_axis_is_compiled_in_once_for_each_value(backend, compiles):
    program, axis = tk.compile(SUM_ALONG, backend, engine=compiles.engine), np.array([0])
    with pytest.raises(tk.UnsupportedError, match="run it first"):
        program.explain()
    for along, rows in (0, 2), (1, 2), (0, 2), (1, 5):
        axis[0], x = along, floats(rows, 3)
        expected = x.sum(along, keepdims=True)
        np.testing.assert_allclose(result(program, x=x, axis=axis), expected, atol=1e-6)
    assert len(compiles) == 2
    assert program.explain().backend == backend


def test_only_the_variants_used_last_are_kept(compiles):
    source = model("(float[] x) => (y) { y = Neg (x) }")
    program = tk.compile(source, "reference", engine=compiles.engine)
    for n in [*range(1, MAX_VARIANTS + 2), MAX_VARIANTS, 1]:
        assert result(program, x=floats(*[1] * n)).ndim == n
    assert len(compiles) == MAX_VARIANTS + 2


def test_a_large_input_may_not_decide_an_axis():
    text = (
        "(float[2] x, int64[9999] axes) => (y) { axis = ReduceMax (axes) y = Unsqueeze (x, axis) }"
    )
    with pytest.raises(tk.UnsupportedError, match="depends on the elements of 'axes'"):
        result(tk.compile(model(text), "reference"), x=[1, 2], axes=[0] * 9999)


def test_an_input_without_a_shape_is_compiled_once_for_each_rank(backend, compiles):
    program = tk.compile(
        model("(float[] x) => (y) { y = Shape (x) }"), backend, engine=compiles.engine
    )
    for shape in (2,), (3, 4), (5,), (1, 6):
        assert tuple(result(program, x=floats(*shape))) == shape
    assert len(compiles) == 2


def test_sizes_of_one_name_may_differ_where_that_works(backend, compiles):
    program = tk.compile(ADD, backend, engine=compiles.engine)
    for _ in range(2):
        with pytest.raises(tk.InputError, match="size n is 2 in input 'a', but 3 in input 'b'"):
            result(program, a=[1, 2], b=[1, 2, 3])
        assert result(program, a=[1], b=[1, 2, 3]).tolist() == [2, 3, 4]
        assert result(program, a=[1, 2], b=[1]).tolist() == [2, 3]
    assert len(compiles) == 2


def test_names_that_cannot_be_true_are_dropped(backend):
    text = "(float[n] a, float[n] b) => (y) { c = Pad (a, pads) y = MatMul (c, b) }"
    assert result(tk.compile(model(text, pads=[0, 1]), backend), a=[2], b=[3, 4]) == 6


def test_branches_of_different_ranks_follow_the_shapes(backend):
    text = """(float[n] x) => (y) {
        size = Size (x)
        single = Equal (size, one)
        y = If (single) <
            then_branch = a () => (scalar) { scalar = Squeeze (x, first) },
            else_branch = b () => (vector) { vector = Neg (x) }
        >
    }"""
    program = tk.compile(model(text, one=1, first=[0]), backend)
    for x, expected in [([3], 3), ([3, 4], [-3, -4])] * 2:
        assert result(program, x=np.float32(x)).tolist() == expected


def test_a_stored_value_that_is_an_input_may_be_overridden(backend):
    source = model("(float[2] x, float w) => (y) { y = Mul (x, w) }", w=np.float32(2))
    program = tk.compile(source, backend)
    assert result(program, x=[1, 2], w=3).tolist() == [3, 6]
    assert result(program, x=[1, 2]).tolist() == [2, 4]


def test_an_edited_graph_is_never_swapped_for_its_file(backend):
    graph = tk.load(ADD)
    graph.relink(graph.end, 0, graph.inputs[1])
    program = tk.compile(graph, backend, shapes={"a": (None,)})
    assert result(program, a=[1], b=[5]).tolist() == [5]
    with pytest.raises(tk.InputError, match="size n is 1 in input 'a', but 2"):
        result(program, a=[1], b=[5, 6])


@pytest.mark.parametrize("edited", [False, True])
def test_a_pinned_size_holds_for_every_input_that_has_it(backend, compiles, edited):
    graph = tk.load(ADD)
    if edited:
        graph.add_output("again", graph.outputs[0])
    program = tk.compile(graph, backend, shapes={"a": (2,)}, engine=compiles.engine)
    assert compiles == [["float32[2]", "float32[2]"]]
    assert program.run({"a": [1, 2], "b": [3, 4]})["y"].tolist() == [4, 6]
    with pytest.raises(tk.InputError, match=r"'b' must be float32\[2\], not float32\[1\]"):
        program.run({"a": [1, 2], "b": [3]})


def test_the_error_for_conflicting_sizes_does_not_depend_on_earlier_runs():
    text = """(float[n] a, float[n] b, int64[1] shape) => (y) {
        both = Concat <axis = 0> (a, b)
        y = Reshape (both, shape)
    }"""
    program, given = tk.compile(model(text)), {"a": floats(1), "b": floats(2)}
    for _ in range(2):
        with pytest.raises(tk.InputError, match="size n is 1 in input 'a', but 2"):
            program.run(given | {"shape": np.array([4])})
        assert program.run(given | {"shape": np.array([3])})["y"].shape == (3,)
