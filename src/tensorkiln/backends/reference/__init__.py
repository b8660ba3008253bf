"""The back end that runs each node's NumPy reference. It is the oracle for the others."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorkiln.graph import Graph
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.passes import Engine
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.explanation import Explanation, Step
from tensorkiln.runtime.protocol import Destinations, Options, Progress
from tensorkiln.tensor.dtypes import Array


class ReferenceBackend:
    def add_stages(self, engine: Engine, options: Options) -> None:
        """An oracle must not share the optimiser's mistakes."""
        if "optimise" in engine.stages:
            engine.remove_stage("optimise")

    def build(self, graph: Graph, options: Options, progress: Progress) -> ReferenceRunner:
        return ReferenceRunner(graph, Evaluator(options.seed))


class ReferenceRunner:
    def __init__(self, graph: Graph, evaluator: Evaluator) -> None:
        self._graph, self._evaluator = graph, evaluator
        weakref.finalize(self, graph.dismantle).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ReferenceRunner, (self._graph, self._evaluator)

    def run(
        self, inputs: Sequence[Array], cancellation: Cancellation = NEVER, into: Destinations = ()
    ) -> list[Array]:
        results = self._evaluator.run(self._graph, inputs, {}, cancellation.check)
        return [np.array(result, order="C") for result in results]  # results may be views

    def explain(self) -> Explanation:
        weight_bytes = sum(array.nbytes for array in self._graph.constants())
        steps = tuple(_steps(self._graph, depth=0))
        return Explanation("reference", f"NumPy {np.__version__}", steps, weight_bytes, 0)


def _steps(graph: Graph, depth: int) -> Iterator[Step]:
    for node in graph:
        results = ", ".join(str(value.type) for value in node.outputs)
        yield Step(node.op.name, results, (node.origin,), native=False, depth=depth)
        for nested in node.op.graphs:
            yield from _steps(nested, depth + 1)
