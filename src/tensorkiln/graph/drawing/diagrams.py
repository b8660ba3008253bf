"""The boxes and edges of a picture, before layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensorkiln.graph.views import GraphView, NodeView, ValueView

Role: TypeAlias = Literal["port", "node", "part", "kernel", "scope"]


@dataclass(eq=False)
class Box:
    """A `port` is an input or an output. A `kernel` holds `part`s, and a `scope` holds anything.

    `marks` become attributes of the box's SVG element, for a page's style and script.
    """

    role: Role
    title: str
    detail: str = ""
    tooltip: Sequence[str] = ()  # lines
    inner: Diagram | None = None
    marks: dict[str, str] = field(default_factory=dict)


@dataclass
class Diagram:
    """The boxes are in topological order."""

    boxes: list[Box] = field(default_factory=list)
    links: dict[tuple[Box, Box], None] = field(default_factory=dict)  # an ordered set

    def add(self, box: Box, *sources: Box) -> Box:
        self.boxes.append(box)
        self.links.update(dict.fromkeys((source, box) for source in sources))
        return box

    def walk(self) -> list[Box]:
        """All the boxes, and those inside them."""
        boxes = list(self.boxes)
        for box in boxes:
            boxes.extend(box.inner.boxes if box.inner else ())
        return boxes


def diagram_of(graph: GraphView) -> Diagram:
    """A box for each node. Constants are named in their readers' tooltips."""
    diagram = Diagram()
    boxes: dict[ValueView, Box] = {}
    for number, value in enumerate(graph.inputs):
        boxes[value] = diagram.add(Box("port", value.name or f"input {number}", str(value.type)))
    for node in graph:
        sources = [boxes[value] for value in node.inputs if value in boxes]
        boxes |= dict.fromkeys(node.outputs, diagram.add(_box_of(node), *sources))
    for number, (name, value) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
        sources = [boxes[value]] if value in boxes else []
        diagram.add(Box("port", name or f"output {number}", str(value.type)), *sources)
    return diagram


def _box_of(node: NodeView) -> Box:
    op = node.op
    results = ", ".join(str(value.type) for value in node.outputs)
    lines = [str(node.origin), *(f"{it.type} {it.source}" for it in node.inputs)]
    if not op.graphs:
        lines += [f"{name} = {item!r}" for name, item in op.attributes.items()]
        return Box("node", op.name, results, lines)
    nested = [diagram_of(graph) for graph in op.graphs]
    branches = [Box("scope", f"branch {number}", inner=it) for number, it in enumerate(nested)]
    inner = nested[0] if len(nested) == 1 else Diagram(branches)
    return Box("scope", op.name, node.origin.name, lines, inner)
