"""The readable text form of a graph."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorkiln.graph.views import GraphView, NodeView, ValueView

_LARGEST_INLINE_CONSTANT = 8
_PLAIN_NAME = re.compile(r"[\w./:-]+")


def format_graph(graph: GraphView) -> str:
    return "\n".join(map(printable, _Printer().lines(graph)))


def printable(text: str) -> str:
    """Escape control characters, such as a terminal's escape codes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Printer:
    """Labels each value uniquely, since the names in files may repeat."""

    def __init__(self) -> None:
        self._labels: dict[ValueView, str] = {}
        self._taken: Counter[str] = Counter()

    def lines(self, graph: GraphView) -> Iterator[str]:
        parameters = ", ".join(map(self._declaration, graph.inputs))
        yield f"graph {_quoted(graph.name)}({parameters}) {{"
        for guard, origin in graph.guards.items():
            yield f"  require {guard.margin} >= 0  # {origin}"
        for node in graph:
            for value in dict.fromkeys(node.inputs):
                if value.is_constant and not _is_inline(value) and value not in self._labels:
                    yield f"  {self._declaration(value)} = constant"
            yield f"  {self._statement(node)}"
            for nested in node.op.graphs:
                yield from (f"    {line}" for line in self.lines(nested))
        results = zip(graph.output_names, graph.outputs, strict=True)
        returned = [f"{_quoted(name)}={self._mention(value)}" for name, value in results]
        yield f"  return {', '.join(returned)}"
        yield "}"

    def _statement(self, node: NodeView) -> str:
        arguments = [self._mention(value) for value in node.inputs]
        if not node.op.graphs:
            arguments += [f"{name}={item!r}" for name, item in node.op.attributes.items()]
        results = ", ".join(map(self._declaration, node.outputs))
        return f"{results} = {node.op.name}({', '.join(arguments)})"

    def _declaration(self, value: ValueView) -> str:
        return f"{self._label(value)}: {value.type}"

    def _mention(self, value: ValueView) -> str:
        if value.known is not None and _is_inline(value):
            return f"{value.type.dtype}({value.known.tolist()})"
        return self._label(value)

    def _label(self, value: ValueView) -> str:
        if value not in self._labels:
            repeats = self._taken[value.name]
            self._taken[value.name] += 1
            suffix = f"~{repeats}" if repeats or not value.name else ""
            self._labels[value] = f"%{_quoted(value.name)}{suffix}"
        return self._labels[value]


def _is_inline(value: ValueView) -> bool:
    known = value.known
    return value.is_constant and known is not None and known.size <= _LARGEST_INLINE_CONSTANT


def _quoted(name: str) -> str:
    return name if not name or _PLAIN_NAME.fullmatch(name) else repr(name)
