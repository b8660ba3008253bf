"""The work of a compile, counted in calls, grows in proportion to the graph."""

import cProfile
import gc
import sys
import weakref

import numpy as np
import pytest
from growing_graphs import FAMILIES, repeated
from native import scheduled
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.graph import Graph
from tensorkiln.operators import Writer
from tensorkiln.operators.strings import IndexOf
from tensorkiln.schedule.memory import plan_memory
from tensorkiln.tensor.dtypes import DType


def forget_memos():
    for name, module in list(sys.modules.items()):
        if name.startswith(("tensorkiln.graph", "tensorkiln.operators", "tensorkiln.schedule")):
            for item in vars(module).values():
                getattr(item, "cache_clear", lambda: None)()


def calls_to_compile(name, n):
    forget_memos()
    with cProfile.Profile() as profile:
        source = FAMILIES[name](n)
        plan_memory(scheduled(source if isinstance(source, Graph) else tk.load(source)))
    return sum(it.callcount for it in profile.getstats())


@pytest.mark.parametrize("name", [it for it in FAMILIES if not it.startswith("nested")])
def test_twice_the_graph_is_twice_the_work(name):
    small, large = (calls_to_compile(name, n) for n in (32, 64))
    assert large < 2.6 * small


@pytest.mark.parametrize("name", [it for it in FAMILIES if it.startswith("nested")])
def test_the_work_does_not_double_with_each_level(name):
    shallow, deep = (calls_to_compile(name, depth) for depth in (6, 9))
    assert deep < 4 * shallow


def test_a_long_chain_of_views_is_cut_without_changing_results():
    x = floats(30)
    found = tk.compile(FAMILIES["every_view_an_output"](32)).run({"x0": x})
    for start, y in enumerate(found.values(), 1):
        np.testing.assert_allclose(y, np.sin(x[start:]), atol=1e-6)


def test_deep_loops_collect_their_sequences():
    x = floats(1, 4)
    found = result(tk.compile(FAMILIES["nested_short_sequences"](5)), s0=x)
    row = np.maximum(repeated(np.sin, 5, x), 0)
    np.testing.assert_allclose(found, np.tile(row, (2**5, 1)), atol=1e-6)


def test_a_long_sum_of_sizes_enters_a_loop_though_some_are_pinned():
    def doubled(pieces):
        whole = tk.ops.concatenate(pieces)
        return tk.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] * 2), (0, whole))[1]

    pieces = [floats(k % 3, seed=k) for k in range(20)]
    graph = tk.jit(doubled, free={"pieces": 0}).graph(pieces)
    names = [value.name for value in graph.inputs]
    program = tk.compile(graph, shapes={names[1]: (1,), names[2]: (2,)})
    found = result(program, **dict(zip(names, pieces, strict=True)))
    np.testing.assert_array_equal(found, 2 * np.concatenate(pieces))


def test_a_compile_restores_the_garbage_collectors_threshold():
    before = gc.get_threshold()
    with pytest.raises(tk.ShapeError):
        tk.compile(model("(float[2] a, float[3] b) => (y) {y = Add(a, b)}"))
    assert gc.get_threshold() == before


def test_no_memo_keeps_a_vocabulary():
    op = IndexOf(tuple(map(str, range(1000))))
    op(Writer(Graph()).input("x", DType.string, (3,)))
    remains = weakref.ref(op)
    del op
    gc.collect()
    assert remains() is None
