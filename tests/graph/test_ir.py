import gc
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.graph import Graph, Symbol
from tensorkiln.operators import Writer
from tensorkiln.tensor.dtypes import DType


@dataclass(frozen=True)
class Note:
    text: str


def affine(weights=None):
    graph = Graph("affine")
    writer = Writer(graph)
    x = writer.input("x", DType.float32, (Symbol("n"), 3))
    w = writer.constant(np.ones((3, 4), np.float32) if weights is None else weights)
    w.value.name = "w"
    graph.add_output("y", (x @ w + 2).value)
    return graph


def test_the_text_form_shows_types_and_small_constants():
    assert str(affine()).splitlines() == [
        "graph affine(%x: float32[n, 3]) {",
        "  %w: float32[3, 4] = constant",
        "  %~0: float32[n, 4] = MatMul(%x, %w)",
        "  %~1: float32[n, 4] = Add(%~0, float32(2.0))",
        "  return y=%~1",
        "}",
    ]


def test_replacing_a_node_moves_its_readers_and_the_outputs():
    graph = affine()
    product, total = graph
    graph.replace(total, product.outputs)
    assert list(graph) == [product]
    assert graph.outputs == product.outputs
    assert product.output.readers == [graph.end]


def test_a_node_that_is_read_cannot_be_removed():
    graph = affine()
    with pytest.raises(tk.GraphError, match="MatMul cannot be removed"):
        graph.remove(next(iter(graph)))


def test_iteration_skips_a_node_that_is_removed_meanwhile():
    graph = affine()
    product, total = graph
    nodes = iter(graph)
    graph.replace(total, product.outputs)
    assert list(nodes) == [product]


@pytest.mark.parametrize("clone", [Graph.copy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_clone_is_equal_and_independent(clone):
    graph = affine()
    graph.outputs[0].meta.set(Note("kept"))
    text, twin = str(graph), clone(graph)
    assert (str(twin), twin.edits) == (text, graph.edits)
    assert twin.outputs[0].meta[Note] == Note("kept")
    product, total = twin
    twin.replace(total, product.outputs)
    assert str(graph) == text


def test_a_deep_graph_needs_no_recursion():
    graph = Graph()
    x = Writer(graph).input("x", DType.int64, ())
    for _ in range(3000):
        x = x + 1
    graph.add_output("y", x.value)
    restored = pickle.loads(pickle.dumps(graph.copy()))
    assert len(str(restored).splitlines()) == 3003
    assert tk.compile(restored, "reference").run({"x": 1})["y"] == 3001


def test_dismantling_frees_weights_without_the_collector():
    weights = np.ones((3, 4), np.float32)
    graph, alive = affine(weights), weakref.ref(weights)
    del weights
    gc.disable()
    try:
        graph.dismantle()
        assert alive() is None
    finally:
        gc.enable()
