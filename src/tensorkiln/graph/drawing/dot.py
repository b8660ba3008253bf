"""A diagram in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.graph.drawing.diagrams import Box, Diagram
from tensorkiln.graph.drawing.svg import FILLS
from tensorkiln.graph.printer import printable

_LONGEST_LINE = 500  # characters; Graphviz refuses very long strings
_MOST_LINES = 20
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(diagram: Diagram) -> str:
    names = {box: f"n{number}" for number, box in enumerate(diagram.walk())}
    style = 'node [shape=box, style="rounded,filled", fontname=monospace, fontsize=11]'
    body = [f"  {line}" for line in [style, *_statements(diagram, names)]]
    return "\n".join(["digraph {", *body, "}\n"])


def _statements(diagram: Diagram, names: dict[Box, str]) -> Iterator[str]:
    """A box that holds others is a cluster, with a node of its own for edges to attach to."""
    for box in diagram.boxes:
        label, tooltip = _quoted(box.title, box.detail), _quoted(*box.tooltip[:_MOST_LINES])
        node = f'{names[box]} [label={label}, tooltip={tooltip}, fillcolor="{FILLS[box.role]}"]'
        if box.inner is None:
            yield node
            continue
        yield f"subgraph cluster_{names[box]} {{"
        yield from (f"  {line}" for line in [node, *_statements(box.inner, names)])
        yield "}"
    for source, target in diagram.links:
        yield f"{names[source]} -> {names[target]}"


def _quoted(*lines: str) -> str:
    escaped = (printable(line)[:_LONGEST_LINE].translate(_ESCAPES) for line in lines if line)
    return '"' + "\\n".join(escaped) + '"'
