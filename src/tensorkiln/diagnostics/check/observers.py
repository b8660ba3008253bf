"""Reference runs that look at each node's results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tensorkiln.graph import Graph, Node, Symbol
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.tensor.dtypes import Array


class Watcher(Evaluator):
    """Sees every graph and node that runs, nested ones too. `rounds` counts how often each has."""

    def __init__(self) -> None:
        super().__init__()
        self.rounds: Counter[Graph | Node] = Counter()

    def enter(self, graph: Graph, inputs: Sequence[Array], symbols: Mapping[Symbol, int]) -> None:
        """A graph is about to run."""

    def see(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        """A node has run."""

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        outer: Mapping[Symbol, int],
        poll: Callable[[], None] = NEVER.check,
    ) -> list[Array]:
        self.enter(graph, inputs, outer)
        self.rounds[graph] += 1
        return super().run(graph, inputs, outer, poll)

    def run_node(
        self,
        node: Node,
        inputs: Sequence[Array],
        symbols: dict[Symbol, int],
        poll: Callable[[], None],
    ) -> list[Array]:
        results = super().run_node(node, inputs, symbols, poll)
        self.see(node, inputs, results)
        self.rounds[node] += 1
        return results
