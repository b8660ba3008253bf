"""Eliminating common subexpressions, dead code, and unused arguments of loops and branches."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from itertools import compress
from operator import attrgetter

import numpy as np

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import op_of
from tensorkiln.operators.control import Fail, Loop, Switch
from tensorkiln.passes.analysis import defined_symbols, symbols_at_edges, symbols_of

_LARGEST_COMPARED_CONSTANT = 1024  # bytes
_uses = attrgetter("uses")


def merge_common_subexpressions(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    for node in graph:
        if (op := op_of(node)).is_foldable:
            kind = op if op.is_trusted else id(op)  # a user's attributes may compare in any way
            earlier = first.setdefault((kind, *map(_identity, node.inputs)), node)
            if earlier is not node:
                graph.replace(node, earlier.outputs)


def _identity(value: Value) -> Hashable:
    array = value.known if value.is_constant else None
    if array is not None and array.nbytes <= _LARGEST_COMPARED_CONSTANT:
        return value.type, array.tobytes()
    return value


def remove_dead_code(graph: Graph) -> None:
    """A node is live if one of its results, or a symbol that it defines, is used."""
    unused = defined_symbols(graph)
    unused -= symbols_at_edges(graph) if unused else set()
    for node in reversed(graph):
        read = any(map(_uses, node.outputs)) or not unused.issuperset(node.op.defines)
        if not read and not isinstance(node.op, Fail):
            graph.remove(node)
        elif unused:
            unused -= symbols_of(node)


def trim_control_flow(graph: Graph) -> None:
    for node in graph:
        if isinstance(node.op, Loop):
            node = _without_unread_stacks(graph, node, node.op)
        if isinstance(node.op, Loop | Switch):
            _drop_unread_inputs(graph, node, node.op.carried if isinstance(node.op, Loop) else 0)


def _without_unread_stacks(graph: Graph, node: Node, op: Loop) -> Node:
    """Items that bind a symbol are kept. So is one item, as the stacks count the iterations."""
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
    pairs = zip(node.outputs, [True] * carried + keeps, strict=True)
    graph.replace(node, [next(remaining) if stays else old for old, stays in pairs])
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
