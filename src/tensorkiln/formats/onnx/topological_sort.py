"""Putting nodes in running order. The standard demands it, but graph editors often do not."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx

from tensorkiln.errors import FormatError


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Nodes that are already in order stay so."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = []
    for number, node in enumerate(nodes):
        sources = {makers[name] for name in _names_read(node) if name in makers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(number)
    ready = [number for number, count in enumerate(waiting) if count == 0]
    while ready:
        number = heapq.heappop(ready)
        yield nodes[number]
        for reader in readers[number]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    stuck = [node for node, count in zip(nodes, waiting, strict=True) if count]
    if stuck:
        raise FormatError(
            f"the graph has a cycle, which {stuck[0].op_type} {stuck[0].name!r} waits on"
        )


def _names_read(node: onnx.NodeProto) -> set[str]:
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        read = {info.name for info in graph.output}.union(*map(_names_read, graph.node))
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        names |= read - own
    return names
