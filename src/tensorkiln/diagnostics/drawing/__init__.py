"""Pictures of graphs: a diagram of boxes, laid out in ranks, and written as SVG or DOT."""

from tensorkiln.diagnostics.drawing.diagrams import Box, Diagram, diagram_of
from tensorkiln.diagnostics.drawing.dot import to_dot
from tensorkiln.diagnostics.drawing.svg import to_svg

__all__ = ["Box", "Diagram", "diagram_of", "to_dot", "to_svg"]
