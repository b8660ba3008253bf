"""The expected outputs of a graph, and how far from them a correct program may be."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorkiln.diagnostics.check.evaluators import NanFinder, Observer, RoundingNoise
from tensorkiln.diagnostics.check.metrics import default_tolerance, distance
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.pipeline import compile_graph
from tensorkiln.errors import Error, GraphError, RunError
from tensorkiln.graph import Graph, Node, sizes
from tensorkiln.operators.elementwise import Ceil, Floor, Round
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.operators.quantization import Quantize, RoundToBytes
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.tensor.dtypes import Array

_ROUNDINGS = (Ceil, Floor, Quantize, Round, RoundToBytes)
_MAX_NOISY_RUNS = 12
_NOISE_MARGIN = 4  # times the error that the noisy runs show

Outcome = list[Array] | Error  # a run's outputs, or the error that ended it
RUN_ERRORS = (GraphError, RunError)


class Oracle:
    """Runs the graph in NumPy. A `tolerance` of None means each element type's default."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], tolerance: float | None) -> None:
        self.graph, self.inputs, self.tolerance = graph, inputs, tolerance
        finder = NanFinder()
        self.expected = finder.run(graph, inputs, {})
        self.nan = finder.first
        self.allowed = list(map(self.tolerance_for, self.expected))

    def tolerance_for(self, array: Array) -> float:
        """Only floats have a tolerance."""
        default = default_tolerance(array)
        return self.tolerance if default and self.tolerance is not None else default

    def allow_for_rounding(self, outcome: Outcome) -> None:
        """Widen `allowed` for a model, such as a quantised one, that amplifies rounding errors.

        It may take several noisy runs to flip the one rounding that flipped in `outcome`.
        """
        for seed in range(_MAX_NOISY_RUNS):
            if not self.rejects(outcome):
                return
            with suppress(*RUN_ERRORS):
                outputs = RoundingNoise(seed).run(self.graph, self.inputs, {})
                for number, error in enumerate(self.errors(outputs)):
                    if math.isfinite(error):
                        self.allowed[number] = max(self.allowed[number], _NOISE_MARGIN * error)

    def errors(self, outputs: list[Array]) -> list[float]:
        return [error for error, _ in map(distance, outputs, self.expected)]

    def rejects(self, outcome: Outcome) -> bool:
        if isinstance(outcome, Error) or len(outcome) != len(self.expected):
            return True
        return any(map(operator.gt, self.errors(outcome), self.allowed))

    def evaluate(self, graph: Graph) -> Outcome:
        """Run a transformed version of the graph in NumPy."""
        try:
            return Evaluator().run(graph, self.inputs, {})
        except RUN_ERRORS as error:
            return error

    def compile_and_run(self, options: CompileOptions) -> Outcome:
        """Compile the graph afresh, and run it."""
        runner = compile_graph(self.graph.copy(), options).runner
        try:
            return runner.run(self.inputs, NEVER)
        except RUN_ERRORS as error:
            return error

    def with_pinned_roundings(self) -> Oracle | None:
        """An oracle for a strict check of a quantised model, or None if nothing is rounded.

        Rounding to an integer can turn one ULP into a whole step, which upsets more roundings in
        the next layer. Two correct programs may thus end far enough apart to hide a fault. So each
        rounding's result becomes an input, fed from the reference, and its operand an output.
        """
        graph = self.graph.copy()
        roundings = _RoundingRecorder([node for node in graph if _rounds_data(node)])
        if not roundings.results:
            return None
        roundings.run(graph, self.inputs, {})
        for number, node in enumerate(roundings.results):
            graph.add_output(f"#before rounding {number}", node.inputs[0])
            pinned = graph.add_input(f"#after rounding {number}", node.output.type)
            if isinstance(node.op, RoundToBytes):  # it changes nothing now, but keeps its kernel
                graph.relink(node, 0, pinned)
            else:
                graph.replace(node, [pinned])
        return Oracle(graph, [*self.inputs, *roundings.results.values()], self.tolerance)


def _rounds_data(node: Node) -> bool:
    """The result is to become an input, so its sizes must follow from the graph's inputs."""
    if not isinstance(node.op, _ROUNDINGS) or node.inputs[0].known is not None:
        return False
    assert node.graph is not None
    given = sizes.symbols_in(size for value in node.graph.inputs for size in value.shape)
    return sizes.symbols_in(node.output.shape) <= given


class _RoundingRecorder(Observer):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.results = dict.fromkeys(nodes, np.empty(0))

    def on_node(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        if node in self.results:
            self.results[node] = np.array(results[0], order="C")
