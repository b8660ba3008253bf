"""Finding the kernel of each node that a rewrite merged into another.

A rewrite gives its new nodes the origin of the one that it replaces. The nodes that it reached
through, such as a division under a softmax, are then named by no kernel, though their work is done.
"""

from __future__ import annotations

from collections import defaultdict

from tensorkiln.graph import Graph, Node, Origin, Value
from tensorkiln.passes.redundancy import merge_common_subexpressions
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.kernels import Kernel, compute_steps
from tensorkiln.schedule.steps import NumpyStep


def complete_covers(plan: Schedule, model: Graph) -> None:
    """Such a node joins the kernel of its reader. Each kernel's nodes get the model's order."""
    for part in model.walk():
        merge_common_subexpressions(part)  # a node's twin does its work, not its reader
    kernels = [step for step in plan.steps if isinstance(step, Kernel)]
    homes: dict[Origin, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        for origin in kernel.covers:
            homes[origin].append(kernel)
    foreign = {step.origin for step in compute_steps(plan) if isinstance(step, NumpyStep)}
    nodes = [node for part in model.walk() for node in _working_nodes(part)]
    for node in reversed(nodes):
        if homes[node.origin] or node.origin in foreign or node.op.graphs:
            continue
        readers = (reader.origin for value in node.outputs for reader, _ in value.uses)
        if home := next((homes[it][0] for it in readers if homes[it]), None):
            homes[node.origin].append(home)
            home.origins.append(node.origin)
    places = {node.origin: place for place, node in enumerate(nodes)}
    for kernel in kernels:
        kernel.origins = sorted(kernel.origins, key=lambda it: places.get(it, -1), reverse=True)


def _working_nodes(graph: Graph) -> list[Node]:
    """Those whose results depend on the inputs' elements. The others are folded away."""
    data: set[Value] = set(graph.inputs)
    nodes = []
    for node in graph:
        results = [value for value in node.outputs if value.known is None]
        if results and not data.isdisjoint(node.inputs):
            data.update(results)
            nodes.append(node)
    return nodes
