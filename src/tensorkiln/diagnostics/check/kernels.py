"""Finding the node whose generated code is wrong, by compiling longer and shorter beginnings.

This asks nothing of a back end but to compile and run a graph.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.diagnostics.check.culprits import Culprit, WrongValue
from tensorkiln.diagnostics.check.distances import distance
from tensorkiln.diagnostics.check.observers import Watcher
from tensorkiln.diagnostics.check.oracle import Oracle, Outcome
from tensorkiln.driver.options import Recipe
from tensorkiln.errors import Error
from tensorkiln.graph import Graph, Node, Symbol, Value, sizes
from tensorkiln.graph.flat import FlatGraph
from tensorkiln.passes.validation import pin_sizes
from tensorkiln.runtime.explanation import Step
from tensorkiln.tensor.dtypes import Array


def blame_a_kernel(oracle: Oracle, recipe: Recipe, steps: Sequence[Step]) -> Culprit:
    if not oracle.rejects(oracle.compiled(recipe)):
        return Culprit(
            "the model agrees with the reference when it is compiled again, so the cause is "
            "this program's stored code, or a pass that does not always do the same"
        )
    value = _first_wrong_value(oracle, recipe)
    cause = f"every pass keeps the results, so the cause is the {recipe.backend} back end's code"
    covering = (it for it in enumerate(steps) if value and value.origin in it[1].covers)
    places = ", ".join(f"step {number} ({step.kind})" for number, step in covering)
    return Culprit(f"{cause} for {places}" if places else cause, value)


def _first_wrong_value(oracle: Oracle, recipe: Recipe) -> WrongValue | None:
    """The oracle must reject the compiled graph."""

    def is_wrong(length: int) -> bool:
        part, outcome = _tried(_beginning(oracle.graph, length), oracle.inputs, oracle, recipe)
        return part.rejects(outcome)

    nodes = list(oracle.graph)
    if not nodes:
        return None
    last = bisect.bisect_left(range(1, len(nodes)), True, key=is_wrong)
    if inner := _wrong_inside(nodes[last], oracle, recipe):
        return inner
    part, outcome = _tried(_beginning(oracle.graph, last + 1), oracle.inputs, oracle, recipe)
    if isinstance(outcome, Error):
        return WrongValue("", nodes[last].origin, f"the run fails with: {outcome}")
    for number, value in enumerate(part.graph.outputs):
        error, worst = distance(outcome[number], part.expected[number])
        if error > part.allowed[number] and value.producer:
            return WrongValue(value.name, value.producer.origin, worst)
    return None


def _tried(
    graph: Graph, inputs: Sequence[Array], whole: Oracle, recipe: Recipe
) -> tuple[Oracle, Outcome]:
    """A part needs room for rounding if the whole does."""
    oracle = Oracle(graph, inputs, whole.tolerance)
    outcome = oracle.compiled(recipe)
    if whole.allowed != list(map(whole.tolerance_for, whole.expected)):
        oracle.allow_for_rounding(outcome)
    return oracle, outcome


def _beginning(graph: Graph, length: int) -> Graph:
    """The first nodes. Its outputs are all of their results that the rest would read."""
    flat = FlatGraph.of(graph)
    kept, dropped = flat.nodes[:length], flat.nodes[length:]
    wanted = {number for node in dropped for number in node.reads}
    wanted.update(number for _, number in flat.outputs)
    outputs = [(str(it), it) for node in kept for it in node.writes if it in wanted]
    values = [Value(it.type, it.name, it.known) for it in flat.values]
    part = FlatGraph(values, flat.inputs, kept, outputs).linked()
    for copied, node in zip(part, graph, strict=False):
        copied.meta.update(node.meta)
    known = sizes.symbols_in(size for value in graph.inputs for size in value.shape)
    known = known.union(*(node.op.defines for node in kept))
    part.guards = {it: origin for it, origin in graph.guards.items() if it.symbols <= known}
    return part


def _wrong_inside(node: Node, oracle: Oracle, recipe: Recipe) -> WrongValue | None:
    """Compiles a branch, or a loop's body, on its own, with the inputs of its first run."""
    if not node.op.graphs:
        return None
    calls = _FirstCalls()
    calls.run(oracle.graph, oracle.inputs, {})
    for nested in calls.seen.keys() & node.op.graphs:
        (inputs, symbols), graph = calls.seen[nested], nested.copy()
        pin_sizes(graph, symbols)
        inner, outcome = _tried(graph, [np.array(it, order="C") for it in inputs], oracle, recipe)
        if inner.rejects(outcome):
            return _first_wrong_value(inner, recipe)
    return None


class _FirstCalls(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Graph, tuple[Sequence[Array], Mapping[Symbol, int]]] = {}

    def enter(self, graph: Graph, inputs: Sequence[Array], symbols: Mapping[Symbol, int]) -> None:
        self.seen.setdefault(graph, (inputs, symbols))
