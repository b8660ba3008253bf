"""Pictures of graphs: a diagram of boxes, laid out in ranks, and written as SVG or DOT."""

from tensorkiln.graph.drawing.diagrams import Box, Diagram, diagram_of
from tensorkiln.graph.drawing.dot import to_dot
from tensorkiln.graph.drawing.svg import to_svg

__all__ = ["Box", "Diagram", "diagram_of", "to_dot", "to_svg"]
