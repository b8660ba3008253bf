"""Interning: in a schedule a string is an int64, its *handle*, so kernels can move and compare it.

The graph's own strings are numbered here. A run's host numbers the others as they appear, in inputs
and in the results of NumPy's steps, and gives equal strings the same handle.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Graph, Node, TensorType, Value
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.strings import IndexOf, Strings
from tensorkiln.tensor.dtypes import DType


class StringPorts(NamedTuple):
    """Metadata: which inputs and results of a node are handles."""

    inputs: tuple[int, ...] = ()
    results: tuple[int, ...] = ()

    @staticmethod
    def of(node: Node) -> StringPorts:
        return node.meta.get(StringPorts) or StringPorts()


class Vocabulary(NamedTuple):
    """A program's own strings, by handle, and the numbers of its inputs and outputs of strings."""

    strings: tuple[str, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def intern_strings(graph: Graph) -> Vocabulary | None:
    """Turn all strings into handles. None if the graph has no strings."""
    nodes = [node for part in graph.walk() for node in part]
    values = [x for part in graph.walk() for x in part.inputs]
    values += [x for node in nodes for x in node.outputs]
    if not (strings := [x for x in values if x.dtype is DType.string]):
        return None
    handles = _handles(nodes)
    vocabulary = Vocabulary(
        tuple(handles), _string_ports(graph.inputs), _string_ports(graph.outputs)
    )
    for node in nodes:
        node.meta.set(StringPorts(_string_ports(node.inputs), _string_ports(node.outputs)))
        if node.op.graphs:
            node.op = node.op.map_attributes(_with_handles)
    for value in strings:
        value.type = value.type.with_dtype(DType.int64)
    for node in nodes:
        if isinstance(node.op, Strings | IndexOf) and node.graph:
            node.graph.replace(node, [_on_handles(node, node.op, handles).value])
    return vocabulary


def _string_ports(values: Sequence[Value]) -> tuple[int, ...]:
    return tuple(port for port, x in enumerate(values) if x.dtype is DType.string)


def _handles(nodes: list[Node]) -> dict[str, int]:
    constants = [text for it in nodes if isinstance(it.op, Strings) for text in it.op.values]
    keys = [text for it in nodes if isinstance(it.op, IndexOf) for text in it.op.keys]
    return {text: number for number, text in enumerate(dict.fromkeys([*constants, *keys]))}


def _with_handles(attribute: object) -> TensorType | None:
    if isinstance(attribute, TensorType) and attribute.dtype is DType.string:
        return attribute.with_dtype(DType.int64)
    return None


def _on_handles(node: Node, op: Strings | IndexOf, handles: dict[str, int]) -> Term:
    writer = Writer.replacing(node)
    if isinstance(op, Strings):
        numbers = np.array([handles[text] for text in op.values], np.int64)
        return writer.constant(numbers.reshape(op.shape))
    positions = np.full(len(handles) + 1, len(op.keys))  # the last is for strings that a run adds
    positions[[handles[key] for key in reversed(op.keys)]] = range(len(op.keys))[::-1]
    clamped = Min()(writer.term(node.inputs[0]), len(handles))
    return writer.constant(positions, DType.int64).gather(clamped)
