"""A close check of a quantised model.

Where a value is rounded to an integer, a last place can become a whole step, and each such step
upsets more in the next layer. So two correct programs may end far apart, and a fault could hide
between them. It cannot once every rounding is taken from the reference.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.diagnostics.check.observers import Watcher
from tensorkiln.diagnostics.check.oracle import Oracle
from tensorkiln.graph import Node, sizes
from tensorkiln.operators.elementwise import Ceil, Floor, Round
from tensorkiln.tensor.dtypes import Array


def steadied(oracle: Oracle) -> Oracle | None:
    """Each rounding's result becomes an input, and what it rounds an output. None without any."""
    graph = oracle.graph.copy()
    roundings = _Roundings([node for node in graph if _rounds_data(node)])
    if not roundings.results:
        return None
    roundings.run(graph, oracle.inputs, {})
    for number, node in enumerate(roundings.results):
        graph.add_output(f"#before rounding {number}", node.inputs[0])
        graph.replace(node, [graph.add_input(f"#after rounding {number}", node.output.type)])
    return Oracle(graph, [*oracle.inputs, *roundings.results.values()], oracle.tolerance)


def _rounds_data(node: Node) -> bool:
    """An input's sizes must follow from those of the graph's own inputs."""
    if not isinstance(node.op, Round | Floor | Ceil) or node.inputs[0].known is not None:
        return False
    assert node.graph is not None
    given = sizes.symbols_in(size for value in node.graph.inputs for size in value.shape)
    return sizes.symbols_in(node.output.shape) <= given


class _Roundings(Watcher):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.results = dict.fromkeys(nodes, np.empty(0))

    def see(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        if node in self.results:
            self.results[node] = np.array(results[0], order="C")
