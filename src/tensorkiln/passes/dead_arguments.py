"""Taking from loops and branches the inputs and the stacks that nothing reads."""

from __future__ import annotations

import dataclasses
from itertools import compress

import numpy as np

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators.control import Loop, Switch


def trim_control_flow(graph: Graph) -> None:
    for node in graph:
        if isinstance(node.op, Loop):
            node = _without_unread_stacks(graph, node, node.op)
        if isinstance(node.op, Loop | Switch):
            _drop_unread_inputs(graph, node, node.op.carried if isinstance(node.op, Loop) else 0)


def _without_unread_stacks(graph: Graph, node: Node, op: Loop) -> Node:
    """An item that gives a symbol its value stays. So does one to count the rounds by."""
    carried = op.carried
    stacks, items = node.outputs[carried:], op.body.outputs[1 + carried :]
    keeps = [
        bool(stack.uses) or not sizes.symbols_in(item.shape).isdisjoint(op.varying)
        for stack, item in zip(stacks, op.items, strict=True)
    ]
    if all(keeps) or (len(items) == 1 and items[0].is_constant):
        return node
    kept, types = list(compress(items, keeps)), list(compress(op.items, keeps))
    if not kept:
        kept = [Value.constant(np.array(False))]
        types = [kept[0].type]
    op.body.set_outputs([*op.body.outputs[: 1 + carried], *kept])
    loop = dataclasses.replace(op, items=tuple(types))
    results = [Value(type) for type in loop.result_types()]
    trimmed = graph.insert(Node(loop, node.inputs, results), node)
    trimmed.meta.update(node.meta)
    remaining = iter(results)
    places = zip(node.outputs, [True] * carried + keeps, strict=True)
    graph.replace(node, [next(remaining) if stays else old for old, stays in places])
    return trimmed


def _drop_unread_inputs(graph: Graph, node: Node, state: int) -> None:
    columns = zip(*(nested.inputs for nested in node.op.graphs), strict=True)
    keeps = [port < state or any(it.uses for it in column) for port, column in enumerate(columns)]
    if all(keeps):
        return
    for nested in node.op.graphs:
        nested.inputs = list(compress(nested.inputs, keeps))
        nested.edits += 1
    results = [Value(old.type) for old in node.outputs]
    trimmed = Node(node.op, list(compress(node.inputs, [True, *keeps])), results)
    graph.insert(trimmed, node).meta.update(node.meta)
    graph.replace(node, results)
