"""Free sizes, shape code, and sizes that depend on data."""

import itertools

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.passes import standard_engine


def optimised(source):
    graph = tk.load(source)
    standard_engine().run(graph)
    return graph


def test_shape_code_folds_away():
    text = """(float[batch, length, 12] x) => (y) {
        shape = Shape (x)
        narrow = Cast <to = 6> (shape)
        wide = Cast <to = 7> (narrow)
        batch = Gather (wide, zero)
        elements = Size (x)
        each = Div (elements, batch)
        length = Div (each, twelve)
        wanted = Concat <axis = 0> (batch, length, heads)
        y = Reshape (x, wanted)
    }"""
    graph = optimised(model(text, zero=[0], twelve=[12], heads=[3, -1]))
    assert [node.op.name for node in graph] == ["Reshape"]
    assert str(graph.outputs[0].type) == "float32[batch, length, 3, 4]"


@pytest.mark.parametrize("size", ["?", "-1", '"?"', "None"])
def test_sizes_without_a_real_name_are_not_tied(size):
    (x,) = tk.load(model(f"(float[{size}, {size}] x) => (y) {{ y = Neg (x) }}")).inputs
    assert x.shape[0] != x.shape[1]


def test_stale_annotations_and_the_order_of_nodes_do_not_matter(backend):
    text = "(float[n] x) => (float[7, 7] z) <float[9] y> { z = Abs (y) y = Neg (x) }"
    assert result(tk.compile(model(text), backend), x=[1, -2]).tolist() == [1, 2]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_clamps_bounds_that_come_from_data(backend, step):
    text = "(int64[n] x, int64[1] a, int64[1] b) => (y) { y = Slice (x, a, b, axes, steps) }"
    program = tk.compile(model(text, axes=[0], steps=[step]), backend)
    ends = [-(2**63), -9, -2, 0, 1, 4, 2**63 - 1]
    for size, start, stop in itertools.product([0, 1, 5], ends, ends):
        x = np.arange(size)
        expected = x[max(start, -size) : stop : step]  # unlike NumPy, ONNX never starts before 0
        assert result(program, x=x, a=[start], b=[stop]).tolist() == expected.tolist()


def test_reshape_follows_a_shape_that_comes_from_data(backend):
    source = model("(float[a, b] x, int64[2] shape) => (y) { y = Reshape (x, shape) }")
    program, x = tk.compile(source, backend), floats(4, 6)
    for shape, expected in ([3, 8], (3, 8)), ([-1, 2], (12, 2)), ([0, -1], (4, 6)):
        assert np.array_equal(result(program, x=x, shape=shape), x.reshape(expected))
    with pytest.raises(tk.ShapeError, match="Reshape 'y': cannot reshape 24 elements into 25"):
        result(program, x=x, shape=[5, 5])


def test_a_count_of_elements_can_size_later_results(backend):
    text = """(float[n] x) => (y) {
        places = NonZero (x)
        count = Size (places)
        y = Range (count, zero, down)
    }"""
    program = tk.compile(model(text, zero=0, down=-1), backend)
    assert result(program, x=[1, 0, 2, 3]).tolist() == [3, 2, 1]
    assert result(program, x=[0, 0]).tolist() == []


def test_a_broadcast_is_decided_by_each_run(backend):
    program = tk.compile(model("(float[?] a, float[?] b) => (y) { y = Sub (a, b) }"), backend)
    for m, n in (1, 3), (3, 1), (3, 3), (0, 1):
        a, b = floats(m), floats(n, seed=1)
        assert np.array_equal(result(program, a=a, b=b), a - b)
    with pytest.raises(tk.ShapeError, match=r"Sub 'y': sizes . and . do not broadcast"):
        result(program, a=floats(2), b=floats(3))


def test_padding_to_whole_blocks_is_shape_code(backend):
    text = """(float[n] x) => (y) {
        length = Shape (x)  short = Neg (length)  lacking = Mod (short, four)
        pads = Concat <axis = 0> (zero, lacking)  padded = Pad (x, pads)  y = Reshape (padded, rows)
    }"""
    source = model(text, four=np.int64(4), zero=np.int64([0]), rows=np.int64([-1, 4]))
    assert [node.op.name for node in optimised(source)] == ["Pad", "Reshape"]
    program = tk.compile(source, backend)
    assert [len(result(program, x=floats(n))) for n in (1, 4, 5)] == [1, 1, 2]


def test_sizes_stay_short_however_long_the_shape_code_is(backend):
    rounds = (
        f"""s{n} = Shape (x{n})  a{n} = Sub (s{n}, three)  b{n} = Div (a{n}, two)
        c{n} = Add (b{n}, nine)  x{n + 1} = ConstantOfShape (c{n})"""
        for n in range(30)
    )
    numbers = {"two": np.int64([2]), "three": np.int64([3]), "nine": np.int64([9])}
    source = model(f"(float[n] x0) => (x30) {{ {' '.join(rounds)} }}", **numbers)
    program = tk.compile(source, backend)
    assert [len(result(program, x0=floats(n))) for n in (0, 500)] == [14, 15]


def test_an_empty_mean_is_zero(backend):
    program = tk.compile(model("(float[n] x) => (y) { y = ReduceMean (x) }"), backend)
    assert [result(program, x=np.float32(x)).tolist() for x in ([], [1, 2])] == [[0], [1.5]]
