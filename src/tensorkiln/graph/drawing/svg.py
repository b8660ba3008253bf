"""A diagram as SVG. Its colours are attributes, which any style sheet overrides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import east_asian_width
from xml.etree.ElementTree import Element, SubElement, tostring

from tensorkiln.graph.drawing.columns import Sheet, typeset
from tensorkiln.graph.drawing.diagrams import Box, Diagram
from tensorkiln.graph.drawing.layout import arrange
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
_LONGEST_TITLE, _LONGEST_DETAIL, _LONGEST_PART = 32, 44, 18  # letters
_WIRES_IN_A_PATH = 32
_MOST_FAR_LINKS_NAMED = 20


class _Drawn(NamedTuple):
    element: Element
    width: float
    height: float


def to_svg(diagram: Diagram, aspect: float | None = None) -> str:
    """With an `aspect`, which is width over height, a long diagram is cut into columns."""
    content, width, height = _draw_diagram(diagram, _GAP, aspect)
    size = {"width": f"{width + 2 * _MARGIN:.0f}", "height": f"{height + 2 * _MARGIN:.0f}"}
    font = {"font-family": "ui-monospace, monospace", "font-size": str(_FONT_SIZE)}
    view = f"0 0 {size['width']} {size['height']}"
    root = Element("svg", size | font, xmlns="http://www.w3.org/2000/svg", viewBox=view)
    SubElement(root, "rect", size | {"class": "paper"}, fill="#ffffff")
    root.append(_moved(content, _MARGIN, _MARGIN))
    return tostring(root, "unicode")


def _draw_diagram(diagram: Diagram, gap: float, aspect: float | None) -> _Drawn:
    boxes = [_draw_box(box, aspect) for box in diagram.boxes]
    numbers = {box: number for number, box in enumerate(diagram.boxes)}
    edges = [(numbers[source], numbers[target]) for source, target in diagram.links]
    ranks, far = arrange([(it.width, it.height) for it in boxes], edges, gap * 0.7)
    sheet = typeset(ranks, gap, aspect)
    _mark_far_links(diagram, boxes, far)
    group = _draw_wires(sheet)
    group.extend(_moved(it.element, *sheet.corners[number]) for number, it in enumerate(boxes))
    return _Drawn(group, sheet.width, sheet.height)


def _draw_wires(sheet: Sheet) -> Element:
    """Wires share paths, but not so many that a viewer cannot skip those out of sight."""
    group, line = Element("g"), {"fill": "none", "stroke": _WIRE}
    for pieces, style in (
        (sheet.wires, {"class": "wires"} | line),
        (sheet.turns, {"class": "turns", "stroke-width": "5", "stroke-opacity": "0.2"} | line),
        (sheet.arrows, {"class": "arrows", "fill": _WIRE}),
    ):
        for start in range(0, len(pieces), _WIRES_IN_A_PATH):
            SubElement(group, "path", style, d="".join(pieces[start : start + _WIRES_IN_A_PATH]))
    return group


def _mark_far_links(diagram: Diagram, boxes: list[_Drawn], far: list[tuple[int, int]]) -> None:
    """Each end of a link that is not drawn gets a ring, which names the other end."""
    notes: dict[tuple[int, float], list[str]] = defaultdict(list)
    for source, target in far:
        start, end = diagram.boxes[source], diagram.boxes[target]
        notes[source, boxes[source].height].append(f"to {end.title} {end.detail}")
        notes[target, 0].append(f"from {start.title} {start.detail}")
    for (number, y), lines in notes.items():
        style = {"class": "far", "fill": "#ffffff", "stroke": _FAINT_INK}
        ring = SubElement(boxes[number].element, "circle", style, cx="16", cy=f"{y:.0f}", r="4")
        _add_tooltip(ring, lines[:_MOST_FAR_LINKS_NAMED])


def _draw_box(box: Box, aspect: float | None) -> _Drawn:
    group = Element("g", {"class": box.role} | box.marks)
    _add_tooltip(group, box.tooltip or [f"{box.title} {box.detail}"])
    frame = SubElement(group, "rect", fill=FILLS[box.role], stroke=_WIRE)
    width, height = _draw_label(group, box)
    if box.inner and box.inner.boxes:
        spacing = (_GAP_BETWEEN_PARTS, None) if box.role == "kernel" else (_GAP, aspect)
        inner = _draw_diagram(box.inner, *spacing)
        width = max(width, inner.width + 2 * _PADDING)
        group.append(_moved(inner.element, (width - inner.width) / 2, height + 2))
        height += inner.height + 2 + _PADDING
    radius = _CORNER_RADII[box.role]
    frame.attrib |= {"width": f"{width:.0f}", "height": f"{height:.0f}", "rx": str(radius)}
    return _Drawn(group, width, height)


def _draw_label(group: Element, box: Box) -> tuple[float, float]:
    """Nodes and ports have their detail on a second line. Gives the room that is needed."""
    title = _shortened(box.title, _LONGEST_TITLE)
    detail = _shortened(box.detail, _LONGEST_PART if box.role == "part" else _LONGEST_DETAIL)
    text = SubElement(group, "text", x=str(_PADDING), y=str(_LINE_HEIGHT - 1), fill=_INK)
    SubElement(text, "tspan", {"font-weight": "bold"}).text = title
    second = SubElement(text, "tspan", {"class": "detail"}, fill=_FAINT_INK)
    if box.role in ("node", "port") and detail:
        second.text, letters, lines = detail, max(_letters(title), _letters(detail)), 2
        second.attrib |= {"x": str(_PADDING), "dy": str(_LINE_HEIGHT)}
    else:
        second.text, letters, lines = f" {detail}", _letters(f"{title} {detail}".rstrip()), 1
    return letters * _LETTER_WIDTH + 2 * _PADDING, lines * _LINE_HEIGHT + 5


def _add_tooltip(element: Element, lines: Sequence[str]) -> None:
    SubElement(element, "title").text = "\n".join(map(printable, lines))


def _shortened(text: str, letters: int) -> str:
    """Names in models differ at their ends."""
    text = printable(text)
    return text if len(text) <= letters else f"…{text[1 - letters :]}"


def _letters(text: str) -> int:
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in text)


def _moved(element: Element, x: float, y: float) -> Element:
    element.set("transform", f"translate({x:.0f} {y:.0f})")
    return element
