"""What a graph should give for some inputs, and how far from that a correct program may be."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from contextlib import suppress

from tensorkiln.diagnostics.check.distances import distance, tolerance_for
from tensorkiln.diagnostics.check.jitter import Jitter
from tensorkiln.diagnostics.check.nans import NanFinder
from tensorkiln.driver.options import Recipe
from tensorkiln.errors import Error, GraphError, RunError
from tensorkiln.graph import Graph
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.tensor.dtypes import Array

_MOST_JITTERED_RUNS = 12
_ROOM_FOR_ROUNDING = 4  # times what the jittered runs show

Outcome = list[Array] | Error  # of a run that may fail
RUN_ERRORS = (GraphError, RunError)


class Oracle:
    """`tolerance` is the user's, or None for that of each element type."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], tolerance: float | None) -> None:
        self.graph, self.inputs, self.tolerance = graph, inputs, tolerance
        finder = NanFinder()
        self.expected = finder.run(graph, inputs, {})
        self.nan = finder.first
        self.allowed = list(map(self.tolerance_for, self.expected))

    def tolerance_for(self, array: Array) -> float:
        """Only floats have one."""
        usual = tolerance_for(array)
        return self.tolerance if usual and self.tolerance is not None else usual

    def allow_for_rounding(self, outcome: Outcome) -> None:
        """Some models, such as quantised ones, turn a last place into a visible difference.

        It may take several runs to tip the one element that tipped in this outcome.
        """
        for seed in range(_MOST_JITTERED_RUNS):
            if not self.rejects(outcome):
                return
            with suppress(*RUN_ERRORS):
                outputs = Jitter(seed).run(self.graph, self.inputs, {})
                for number, error in enumerate(self.errors(outputs)):
                    if math.isfinite(error):
                        self.allowed[number] = max(self.allowed[number], _ROOM_FOR_ROUNDING * error)

    def errors(self, outputs: list[Array]) -> list[float]:
        return [error for error, _ in map(distance, outputs, self.expected)]

    def rejects(self, outcome: Outcome) -> bool:
        if isinstance(outcome, Error) or len(outcome) != len(self.expected):
            return True
        return any(map(operator.gt, self.errors(outcome), self.allowed))

    def evaluated(self, graph: Graph) -> Outcome:
        """What another form of the graph gives in NumPy."""
        try:
            return Evaluator().run(graph, self.inputs, {})
        except RUN_ERRORS as error:
            return error

    def compiled(self, recipe: Recipe) -> Outcome:
        """What the graph gives when it is compiled afresh."""
        runner = recipe.build(self.graph.copy())
        try:
            return runner.run(self.inputs, NEVER)
        except RUN_ERRORS as error:
            return error
