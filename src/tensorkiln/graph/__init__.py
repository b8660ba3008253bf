"""Graphs in single-assignment form, with symbolic sizes and typed metadata."""

from tensorkiln.graph.ir import Graph, Node, Operator, Value
from tensorkiln.graph.metadata import Metadata
from tensorkiln.graph.provenance import Origin
from tensorkiln.graph.sizes import Size, Symbol
from tensorkiln.graph.types import Shape, TensorType

__all__ = [
    "Graph",
    "Metadata",
    "Node",
    "Operator",
    "Origin",
    "Shape",
    "Size",
    "Symbol",
    "TensorType",
    "Value",
]
