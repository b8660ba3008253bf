"""Finding the pass, and in it the rewrite, after which a graph gives wrong results in NumPy."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from tensorkiln.diagnostics.check.culprits import Culprit, WrongValue
from tensorkiln.diagnostics.check.distances import distance
from tensorkiln.diagnostics.check.observers import Watcher
from tensorkiln.diagnostics.check.oracle import RUN_ERRORS, Oracle
from tensorkiln.diagnostics.replay import PassRun, run_passes
from tensorkiln.driver.options import Recipe
from tensorkiln.graph import Graph, Node, Symbol, Value
from tensorkiln.passes.engine import Pass
from tensorkiln.passes.rewriter import Rewrites, Rewritten
from tensorkiln.tensor.dtypes import Array

_ROUNDS_COMPARED = 64  # of each loop; after them, only the loop's own results are


def blame_a_pass(oracle: Oracle, recipe: Recipe) -> Culprit | None:
    runs: list[PassRun] = []
    graphs = [oracle.graph]

    def keep(run: PassRun, graph: Graph) -> None:
        if run.edited or _operators(graph) != _operators(graphs[-1]):
            runs.append(run)
            graphs.append(graph.copy())

    def is_wrong(graph: Graph) -> bool:
        return oracle.rejects(oracle.evaluated(graph))

    run_passes(oracle.graph.copy(), recipe, keep)
    if not runs or not is_wrong(graphs[-1]):
        return None
    first = bisect.bisect_left(graphs, True, 1, len(graphs) - 1, key=is_wrong)
    run, before = runs[first - 1], graphs[first - 1]
    function, cause = recipe.compiler()[1].pass_named(run.stage, run.name), _the_pass(run)
    if not isinstance(function, Rewrites):
        value = _first_wrong_value(oracle, before, function)
        return Culprit(f"the cause is {cause}", value, run.stage, run.name)

    applied = list(_rewriting(function, before.copy()))
    counts = range(1, len(applied))
    sound = bisect.bisect_left(counts, True, key=lambda n: is_wrong(_after(function, before, n)))
    rule, origin = applied[sound]
    value = _first_wrong_value(oracle, before, function, sound + 1)
    cause = f"the cause is the rewrite {rule!r} of {origin}, in {cause}"
    return Culprit(cause, value, run.stage, run.name, rule, origin)


def _the_pass(run: PassRun) -> str:
    return f"the pass {run.name!r} of the stage {run.stage!r}"


def _operators(graph: Graph) -> list[object]:
    """A pass may give a node another operator or a constant other elements, unseen by the graph."""
    nodes = [node for part in graph.walk() for node in part]
    constants = [id(it.known) for node in nodes for it in node.inputs if it.is_constant]
    return [*(node.op for node in nodes if not node.op.graphs), *constants]


def _rewriting(rewrites: Rewrites, graph: Graph) -> Iterator[Rewritten]:
    for part in reversed(graph.walk()):
        yield from rewrites.one_by_one(part)


def _after(rewrites: Rewrites, graph: Graph, count: int) -> Graph:
    graph = graph.copy()
    _apply(rewrites, graph, count)
    return graph


def _apply(function: Pass, graph: Graph, count: int | None) -> None:
    """A whole pass, or its first `count` rewrites."""
    if isinstance(function, Rewrites):
        list(itertools.islice(_rewriting(function, graph), count))
    else:
        for part in reversed(graph.walk()):
            function(part)


def _first_wrong_value(
    oracle: Oracle, before: Graph, function: Pass, count: int | None = None
) -> WrongValue | None:
    graph = before.copy()
    old = _recorded(graph, oracle.inputs)
    nodes = {value: value.producer for value, _ in old}
    readers = {value: list(value.uses) for value in nodes}
    _apply(function, graph, count)
    new = _recorded(graph, oracle.inputs)
    named = {value.name: value for value, _ in new if value.name}
    for (value, round), expected in old.items():
        successor = _successor(value, readers[value], named)
        actual = successor.known if successor.is_constant else new.get((successor, round))
        if (node := nodes[value]) and actual is not None:
            error, worst = distance(actual, expected)
            if error > oracle.tolerance_for(expected):
                return WrongValue(value.name, node.origin, worst, round)
    return None


def _successor(value: Value, readers: list[tuple[Node, int]], named: Mapping[str, Value]) -> Value:
    """What stands for a value after a pass: what its readers read now, or what has its name."""
    if value.uses:
        return value
    surviving = (reader.inputs[port] for reader, port in readers if reader.graph is not None)
    return next(surviving, named.get(value.name, value))


class _Recorder(Watcher):
    """Keeps each value by its round, in the order that they come."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[tuple[Value, int], Array] = {}

    def enter(self, graph: Graph, inputs: Sequence[Array], symbols: Mapping[Symbol, int]) -> None:
        self._keep(graph.inputs, inputs, self.rounds[graph])

    def see(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        self._keep(node.outputs, results, self.rounds[node])

    def _keep(self, values: Sequence[Value], arrays: Sequence[Array], round: int) -> None:
        if round < _ROUNDS_COMPARED:
            self.arrays.update(zip([(value, round) for value in values], arrays, strict=True))


def _recorded(graph: Graph, inputs: Sequence[Array]) -> dict[tuple[Value, int], Array]:
    recorder = _Recorder()
    with suppress(*RUN_ERRORS):  # a wrong value may end the run, but only after it is made
        recorder.run(graph, inputs, {})
    return recorder.arrays
