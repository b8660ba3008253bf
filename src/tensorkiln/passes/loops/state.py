"""Shrinking a loop's state. Exporters carry everything in it, even the weights."""

from __future__ import annotations

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import op_of
from tensorkiln.operators.control import Loop


def trim_loop_state(graph: Graph) -> None:
    """State that is unchanged or unneeded becomes an invariant, which other passes fold or drop."""
    for node in graph:
        if isinstance(node.op, Loop):
            kept = sorted(_needed_state(node, node.op))
            if len(kept) < node.op.carried:
                _keep_only(graph, node, node.op, kept)


def _needed_state(node: Node, loop: Loop) -> set[int]:
    """The ports that change, and on which a result, the condition or a size depends."""
    body, carried = loop.body, loop.carried
    condition, *made = body.outputs
    ports = {old: port for port, old in enumerate(body.inputs[:carried]) if made[port] is not old}
    needed = {
        port
        for port, result in enumerate(node.outputs[:carried])
        if (result.uses and body.inputs[port] in ports)
        or not sizes.symbols_in(result.shape).isdisjoint(loop.varying)
    }
    pending = [condition, *made[carried:], *(made[port] for port in needed)]
    pending += [value for it in body if not op_of(it).is_foldable for value in it.inputs]
    seen: set[Value] = set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in ports:
            needed.add(ports[value])
            pending.append(made[ports[value]])
        elif value.producer:
            pending += value.producer.inputs
    return needed


def _keep_only(graph: Graph, node: Node, loop: Loop, kept: list[int]) -> None:
    body, (condition, *arguments) = loop.body, node.inputs
    order = kept + [port for port in range(len(arguments)) if port not in kept]
    staying = [*kept, *range(loop.carried, len(node.outputs))]
    results = {port: Value(node.outputs[port].type) for port in staying}
    body.inputs = [body.inputs[port] for port in order]
    body.set_outputs([body.outputs[0], *(body.outputs[1 + port] for port in staying)])
    trimmed = Node(loop, [condition, *(arguments[port] for port in order)], [*results.values()])
    graph.insert(trimmed, node).meta.update(node.meta)
    graph.replace(node, [results.get(port) or arguments[port] for port in range(len(node.outputs))])
