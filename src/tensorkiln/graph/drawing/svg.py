"""A diagram as SVG. Its colours are attributes, which any style layout overrides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import east_asian_width
from xml.etree.ElementTree import Element, SubElement, tostring

from tensorkiln.graph.drawing.diagrams import Box, Diagram
from tensorkiln.graph.drawing.layout import Layout, arrange, lay_out
from tensorkiln.graph.printer import printable

FILLS = {
    "port": "#e3edf9",
    "node": "#ffffff",
    "part": "#ffffff",
    "kernel": "#fbeedd",
    "scope": "#f3f1ec",
}
_CORNER_RADII = {"port": 12, "node": 7, "part": 4, "kernel": 7, "scope": 7}
_INK, _FAINT_INK, _WIRE = "#26231f", "#6f6a62", "#9a948a"
_FONT_SIZE, _LETTER_WIDTH, _LINE_HEIGHT = 11, 6.7, 15
_PADDING, _MARGIN = 8, 12
_GAP, _GAP_BETWEEN_PARTS = 26, 12
_LONGEST_TITLE, _LONGEST_DETAIL, _LONGEST_PART = 32, 44, 18  # characters
_WIRES_IN_A_PATH = 32
_MAX_LONG_EDGES_NAMED = 20


class _Drawn(NamedTuple):
    element: Element
    width: float
    height: float


def to_svg(diagram: Diagram, aspect: float | None = None) -> str:
    """Given an `aspect` ratio (width / height), a long diagram is wrapped into columns."""
    content, width, height = _draw_diagram(diagram, _GAP, aspect)
    size = {"width": f"{width + 2 * _MARGIN:.0f}", "height": f"{height + 2 * _MARGIN:.0f}"}
    font = {"font-family": "ui-monospace, monospace", "font-size": str(_FONT_SIZE)}
    view = f"0 0 {size['width']} {size['height']}"
    root = Element("svg", size | font, xmlns="http://www.w3.org/2000/svg", viewBox=view)
    SubElement(root, "rect", size | {"class": "paper"}, fill="#ffffff")
    root.append(_translate(content, _MARGIN, _MARGIN))
    return tostring(root, "unicode")


def _draw_diagram(diagram: Diagram, gap: float, aspect: float | None) -> _Drawn:
    boxes = [_draw_box(box, aspect) for box in diagram.boxes]
    numbers = {box: number for number, box in enumerate(diagram.boxes)}
    edges = [(numbers[source], numbers[target]) for source, target in diagram.links]
    ranks, long_edges = arrange([(it.width, it.height) for it in boxes], edges, gap * 0.7)
    layout = lay_out(ranks, gap, aspect)
    _mark_long_edges(diagram, boxes, long_edges)
    group = _draw_wires(layout)
    group.extend(_translate(it.element, *layout.corners[number]) for number, it in enumerate(boxes))
    return _Drawn(group, layout.width, layout.height)


def _draw_wires(layout: Layout) -> Element:
    """Wires are batched into paths, small enough that a viewer can cull those off screen."""
    group, line = Element("g"), {"fill": "none", "stroke": _WIRE}
    for pieces, style in (
        (layout.wires, {"class": "wires"} | line),
        (layout.turns, {"class": "turns", "stroke-width": "5", "stroke-opacity": "0.2"} | line),
        (layout.arrows, {"class": "arrows", "fill": _WIRE}),
    ):
        for start in range(0, len(pieces), _WIRES_IN_A_PATH):
            SubElement(group, "path", style, d="".join(pieces[start : start + _WIRES_IN_A_PATH]))
    return group


def _mark_long_edges(diagram: Diagram, boxes: list[_Drawn], edges: list[tuple[int, int]]) -> None:
    """A long edge is not drawn. Each of its ends gets a ring, whose tooltip names the other."""
    notes: dict[tuple[int, float], list[str]] = defaultdict(list)
    for source, target in edges:
        start, end = diagram.boxes[source], diagram.boxes[target]
        notes[source, boxes[source].height].append(f"to {end.title} {end.detail}")
        notes[target, 0].append(f"from {start.title} {start.detail}")
    for (number, y), lines in notes.items():
        style = {"class": "far", "fill": "#ffffff", "stroke": _FAINT_INK}
        ring = SubElement(boxes[number].element, "circle", style, cx="16", cy=f"{y:.0f}", r="4")
        _add_tooltip(ring, lines[:_MAX_LONG_EDGES_NAMED])


def _draw_box(box: Box, aspect: float | None) -> _Drawn:
    group = Element("g", {"class": box.role} | box.marks)
    _add_tooltip(group, box.tooltip or [f"{box.title} {box.detail}"])
    frame = SubElement(group, "rect", fill=FILLS[box.role], stroke=_WIRE)
    width, height = _draw_label(group, box)
    if box.inner and box.inner.boxes:
        spacing = (_GAP_BETWEEN_PARTS, None) if box.role == "kernel" else (_GAP, aspect)
        inner = _draw_diagram(box.inner, *spacing)
        width = max(width, inner.width + 2 * _PADDING)
        group.append(_translate(inner.element, (width - inner.width) / 2, height + 2))
        height += inner.height + 2 + _PADDING
    radius = _CORNER_RADII[box.role]
    frame.attrib |= {"width": f"{width:.0f}", "height": f"{height:.0f}", "rx": str(radius)}
    return _Drawn(group, width, height)


def _draw_label(group: Element, box: Box) -> tuple[float, float]:
    """Nodes and ports have their detail on a second line. Returns the width and height."""
    title = _shorten(box.title, _LONGEST_TITLE)
    detail = _shorten(box.detail, _LONGEST_PART if box.role == "part" else _LONGEST_DETAIL)
    text = SubElement(group, "text", x=str(_PADDING), y=str(_LINE_HEIGHT - 1), fill=_INK)
    SubElement(text, "tspan", {"font-weight": "bold"}).text = title
    second = SubElement(text, "tspan", {"class": "detail"}, fill=_FAINT_INK)
    if box.role in ("node", "port") and detail:
        second.text, letters, lines = detail, max(_text_width(title), _text_width(detail)), 2
        second.attrib |= {"x": str(_PADDING), "dy": str(_LINE_HEIGHT)}
    else:
        second.text, letters, lines = f" {detail}", _text_width(f"{title} {detail}".rstrip()), 1
    return letters * _LETTER_WIDTH + 2 * _PADDING, lines * _LINE_HEIGHT + 5


def _add_tooltip(element: Element, lines: Sequence[str]) -> None:
    SubElement(element, "title").text = "\n".join(map(printable, lines))


def _shorten(text: str, letters: int) -> str:
    """Keep the end, which is where a model's names differ."""
    text = printable(text)
    return text if len(text) <= letters else f"…{text[1 - letters :]}"


def _text_width(text: str) -> int:
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in text)


def _translate(element: Element, x: float, y: float) -> Element:
    element.set("transform", f"translate({x:.0f} {y:.0f})")
    return element
