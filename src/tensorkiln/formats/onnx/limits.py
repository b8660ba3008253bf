"""Limits on a model's size, and counting its nodes after inlining, before any is converted.

Functions that call each other let a small file expand to more nodes than memory holds.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from tensorkiln.errors import Error, LimitError
from tensorkiln.formats.onnx.converters import find_converter
from tensorkiln.formats.onnx.protos import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    TensorProto,
    tensor_type,
)
from tensorkiln.formats.onnx.registry import domain_of
from tensorkiln.formats.onnx.schemas import standard_schema
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.graph.ir import MAX_NESTING

MAX_NODES = 2**20
MAX_LIST_LENGTH = 4096  # of a sequence, or of a list of sizes or axes

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name and overload


def function_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def functions_of(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(it.domain, it.name, it.overload): it for it in model.functions}


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(f"the model is beyond the limit of {MAX_NODES} nodes")


def check_nesting(levels: int) -> None:
    if levels > MAX_NESTING:
        raise LimitError(f"graphs and functions nest beyond the limit of {MAX_NESTING} levels")


def check_length(length: int) -> None:
    if length > MAX_LIST_LENGTH:
        raise LimitError(f"a sequence of {length} is beyond the limit of {MAX_LIST_LENGTH}")


@dataclass
class Expansion:
    """The size of some nodes after inlining.

    `references` counts the uses of each attribute of a function, since one may be a graph.
    """

    nodes: int = 0
    levels: int = 0
    references: Counter[str] = field(default_factory=Counter)

    def add(self, inner: Expansion, times: int = 1) -> None:
        self.nodes += times * inner.nodes
        self.levels = max(self.levels, inner.levels)
        self.references.update({name: times * n for name, n in inner.references.items()})
        check_node_count(self.nodes)


class NodeCounter:
    def __init__(
        self, functions: Mapping[FunctionKey, FunctionProto], opsets: Mapping[str, int]
    ) -> None:
        self._functions, self._opsets = functions, opsets
        self._bodies: dict[FunctionKey, Expansion] = {}
        self._defaults: dict[FunctionKey, dict[str, Expansion]] = {}

    def count(self, nodes: Sequence[NodeProto], depth: int = 0) -> Expansion:
        """Raises `LimitError` as soon as the nodes prove too many or too deeply nested."""
        check_nesting(depth)
        check_node_count(len(nodes))
        total = Expansion(len(nodes))
        for node in nodes:
            graphs = self._graphs(node.attribute, depth)
            if (key := function_key(node)) in self._functions:
                self._add_call(total, key, graphs, depth)
            else:
                domain, op_type = domain_of(node), as_text(node.op_type)
                if not find_converter(domain, op_type):
                    total.nodes += _body_size(domain, op_type, self._opsets.get(domain, 0))
                for graph in graphs.values():
                    total.add(graph)
        check_node_count(total.nodes)
        check_nesting(depth + total.levels)
        total.levels += 1
        return total

    def _graphs(self, attributes: Iterable[AttributeProto], depth: int) -> dict[str, Expansion]:
        graphs = {}
        for attribute in attributes:
            if attribute.ref_attr_name:
                graphs[attribute.name] = Expansion(references=Counter([attribute.ref_attr_name]))
            elif attribute.HasField("g"):
                graphs[attribute.name] = self.count(attribute.g.node, depth + 1)
        return graphs

    def _add_call(
        self, total: Expansion, key: FunctionKey, graphs: dict[str, Expansion], depth: int
    ) -> None:
        function = self._functions[key]
        if key not in self._bodies:
            self._defaults[key] = self._graphs(function.attribute_proto, depth)
            self._bodies[key] = self.count(function.node, depth + 1)
        body, graphs = self._bodies[key], self._defaults[key] | graphs
        total.add(Expansion(body.nodes, body.levels))
        for name in body.references.keys() & graphs.keys():
            total.add(graphs[name], body.references[name])


@cache
def _body_size(domain: str, op_type: str, opset: int) -> int:
    """The nodes of the standard's function in its simplest form. The import counts any more."""
    schema = standard_schema(domain, op_type, opset)
    if schema is None or not schema.has_body:
        return 0
    inputs = [f"x{port}" for port in range(schema.min_inputs)]
    node = NodeProto(op_type=op_type, input=inputs, output=["y"], domain=domain)
    tensor = tensor_type(TensorProto.FLOAT, [None] * 4)
    try:
        return len(schema.body(node, [tensor] * len(inputs), opset).node)
    except Error:  # it has no form without attributes
        return 0
