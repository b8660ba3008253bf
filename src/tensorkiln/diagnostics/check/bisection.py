"""Finding the pass, the rewrite or the kernel that makes a program's results wrong."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tensorkiln.diagnostics.check.evaluators import Observer
from tensorkiln.diagnostics.check.metrics import distance
from tensorkiln.diagnostics.check.oracle import RUN_ERRORS, Oracle, Outcome
from tensorkiln.diagnostics.check.verdict import Culprit, WrongValue
from tensorkiln.diagnostics.replay import PassRun, run_passes
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.pipeline import backend_and_engine
from tensorkiln.errors import Error
from tensorkiln.graph import Graph, Node, Symbol, Value, sizes
from tensorkiln.graph.ir import FlatGraph
from tensorkiln.passes.engine import Pass
from tensorkiln.passes.rewriter import Rewrites, Rewritten
from tensorkiln.passes.validation import pin_sizes
from tensorkiln.runtime.explanation import Step
from tensorkiln.tensor.dtypes import Array

_MAX_ITERATIONS = 64  # per loop; beyond these, only the loop's results are compared


def find_faulty_pass(oracle: Oracle, options: CompileOptions) -> Culprit | None:
    """Bisect over the passes, then over the faulty one's rewrites, running each graph in NumPy."""
    runs: list[PassRun] = []
    graphs = [oracle.graph]

    def keep(run: PassRun, graph: Graph) -> None:
        if run.edited or _snapshot(graph) != _snapshot(graphs[-1]):
            runs.append(run)
            graphs.append(graph.copy())

    def is_wrong(graph: Graph) -> bool:
        return oracle.rejects(oracle.evaluate(graph))

    run_passes(oracle.graph.copy(), options, keep)
    if not runs or not is_wrong(graphs[-1]):
        return None
    first = bisect.bisect_left(graphs, True, 1, len(graphs) - 1, key=is_wrong)
    run, before = runs[first - 1], graphs[first - 1]
    cause = f"the pass {run.name!r} of the stage {run.stage!r}"
    function = backend_and_engine(options)[1].pass_named(run.stage, run.name)
    if not isinstance(function, Rewrites):
        value = _first_changed_value(oracle, before, function)
        return Culprit(f"the cause is {cause}", value, run.stage, run.name)

    applied = list(_rewrite_stepwise(function, before.copy()))
    faulty = bisect.bisect_left(
        range(1, len(applied)), True, key=lambda n: is_wrong(_apply(function, before.copy(), n))
    )
    rule, origin = applied[faulty]
    value = _first_changed_value(oracle, before, function, faulty + 1)
    cause = f"the cause is the rewrite {rule!r} of {origin}, in {cause}"
    return Culprit(cause, value, run.stage, run.name, rule, origin)


def _snapshot(graph: Graph) -> list[object]:
    """Reveals edits that leave the graph's revision unchanged: to an operator or a constant."""
    nodes = [node for part in graph.walk() for node in part]
    constants = [id(it.known) for node in nodes for it in node.inputs if it.is_constant]
    return [*(node.op for node in nodes if not node.op.graphs), *constants]


def _rewrite_stepwise(rewrites: Rewrites, graph: Graph) -> Iterator[Rewritten]:
    for part in reversed(graph.walk()):
        yield from rewrites.one_by_one(part)


def _apply(function: Pass, graph: Graph, count: int | None) -> Graph:
    """Run a whole pass on the graph, or only its first `count` rewrites."""
    if isinstance(function, Rewrites):
        list(itertools.islice(_rewrite_stepwise(function, graph), count))
    else:
        for part in reversed(graph.walk()):
            function(part)
    return graph


def _first_changed_value(
    oracle: Oracle, before: Graph, function: Pass, count: int | None = None
) -> WrongValue | None:
    graph = before.copy()
    old = _record(graph, oracle.inputs)
    nodes = {value: value.producer for value, _ in old}
    readers = {value: list(value.uses) for value in nodes}
    _apply(function, graph, count)
    new = _record(graph, oracle.inputs)
    named = {value.name: value for value, _ in new if value.name}
    for (value, iteration), expected in old.items():
        successor = _successor(value, readers[value], named)
        actual = successor.known if successor.is_constant else new.get((successor, iteration))
        if (node := nodes[value]) and actual is not None:
            error, worst = distance(actual, expected)
            if error > oracle.tolerance_for(expected):
                return WrongValue(value.name, node.origin, worst, iteration)
    return None


def _successor(value: Value, readers: list[tuple[Node, int]], named: Mapping[str, Value]) -> Value:
    """The value's replacement after a pass: what its readers now read, or else its namesake."""
    if value.uses:
        return value
    surviving = (reader.inputs[port] for reader, port in readers if reader.graph is not None)
    return next(surviving, named.get(value.name, value))


class _Recorder(Observer):
    """Records each value in each loop iteration, in execution order."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[tuple[Value, int], Array] = {}

    def on_graph(
        self, graph: Graph, inputs: Sequence[Array], symbols: Mapping[Symbol, int]
    ) -> None:
        self._keep(graph.inputs, inputs, self.iterations[graph])

    def on_node(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        self._keep(node.outputs, results, self.iterations[node])

    def _keep(self, values: Sequence[Value], arrays: Sequence[Array], iteration: int) -> None:
        if iteration < _MAX_ITERATIONS:
            self.arrays.update(zip([(value, iteration) for value in values], arrays, strict=True))


def _record(graph: Graph, inputs: Sequence[Array]) -> dict[tuple[Value, int], Array]:
    recorder = _Recorder()
    with suppress(*RUN_ERRORS):  # a wrong value may fail the run, but is recorded first
        recorder.run(graph, inputs, {})
    return recorder.arrays


def find_faulty_kernel(oracle: Oracle, options: CompileOptions, steps: Sequence[Step]) -> Culprit:
    """Bisect over prefixes of the graph, compiling each, which works with any back end."""
    if not oracle.rejects(oracle.compile_and_run(options)):
        return Culprit(
            "the model agrees with the reference when it is compiled again, so the cause is "
            "this program's stored code, or a pass that does not always do the same"
        )
    value = _first_miscompiled_value(oracle, options)
    cause = f"every pass keeps the results, so the cause is the {options.backend} back end's code"
    covering = (it for it in enumerate(steps) if value and value.origin in it[1].covers)
    places = ", ".join(f"step {number} ({step.kind})" for number, step in covering)
    return Culprit(f"{cause} for {places}" if places else cause, value)


def _first_miscompiled_value(oracle: Oracle, options: CompileOptions) -> WrongValue | None:
    """The oracle must reject the compiled graph."""

    def is_wrong(length: int) -> bool:
        part, outcome = _run_part(_prefix(oracle.graph, length), oracle.inputs, oracle, options)
        return part.rejects(outcome)

    nodes = list(oracle.graph)
    if not nodes:
        return None
    last = bisect.bisect_left(range(1, len(nodes)), True, key=is_wrong)
    if inner := _miscompiled_inside(nodes[last], oracle, options):
        return inner
    part, outcome = _run_part(_prefix(oracle.graph, last + 1), oracle.inputs, oracle, options)
    if isinstance(outcome, Error):
        return WrongValue("", nodes[last].origin, f"the run fails with: {outcome}")
    for number, value in enumerate(part.graph.outputs):
        error, worst = distance(outcome[number], part.expected[number])
        if error > part.allowed[number] and value.producer:
            return WrongValue(value.name, value.producer.origin, worst)
    return None


def _run_part(
    graph: Graph, inputs: Sequence[Array], whole: Oracle, options: CompileOptions
) -> tuple[Oracle, Outcome]:
    """Compile and run a subgraph. It gets an allowance for rounding if the whole graph has one."""
    oracle = Oracle(graph, inputs, whole.tolerance)
    outcome = oracle.compile_and_run(options)
    if whole.allowed != list(map(whole.tolerance_for, whole.expected)):
        oracle.allow_for_rounding(outcome)
    return oracle, outcome


def _prefix(graph: Graph, length: int) -> Graph:
    """The first `length` nodes, with the values that are live after them as outputs."""
    flat = FlatGraph.of(graph)
    kept, dropped = flat.nodes[:length], flat.nodes[length:]
    wanted = {number for node in dropped for number in node.reads}
    wanted.update(number for _, number in flat.outputs)
    outputs = [(str(it), it) for node in kept for it in node.writes if it in wanted]
    values = [Value(it.type, it.name, it.known) for it in flat.values]
    part = FlatGraph(values, flat.inputs, kept, outputs).to_graph()
    for copied, node in zip(part, graph, strict=False):
        copied.meta.update(node.meta)
    known = sizes.symbols_in(size for value in graph.inputs for size in value.shape)
    known = known.union(*(node.op.defines for node in kept))
    part.guards = {it: origin for it, origin in graph.guards.items() if it.symbols <= known}
    return part


def _miscompiled_inside(node: Node, oracle: Oracle, options: CompileOptions) -> WrongValue | None:
    """Compile a branch or a loop body on its own, and check it on the inputs of its first run."""
    if not node.op.graphs:
        return None
    recorder = _FirstInputs()
    recorder.run(oracle.graph, oracle.inputs, {})
    for nested in recorder.seen.keys() & node.op.graphs:
        (inputs, symbols), graph = recorder.seen[nested], nested.copy()
        pin_sizes(graph, symbols)
        arrays = [np.array(it, order="C") for it in inputs]
        inner, outcome = _run_part(graph, arrays, oracle, options)
        if inner.rejects(outcome):
            return _first_miscompiled_value(inner, options)
    return None


class _FirstInputs(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Graph, tuple[Sequence[Array], Mapping[Symbol, int]]] = {}

    def on_graph(
        self, graph: Graph, inputs: Sequence[Array], symbols: Mapping[Symbol, int]
    ) -> None:
        self.seen.setdefault(graph, (inputs, symbols))
