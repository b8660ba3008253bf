"""The table of converters, and the check that a model needs nothing outside it."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx
from onnx.defs import OpSchema

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.expansion import FunctionKey, NodeCounter
from tensorkiln.formats.onnx.source import as_text

OLDEST_OPSET = 7

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """Called with the call, the node's inputs in order, and its attributes by name."""

    function: Callable[..., Any]
    parameters: frozenset[str]
    ignored: frozenset[str]  # attributes that cannot change the result


CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str, ignoring: Iterable[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = frozenset(inspect.signature(function).parameters)
        for op_type in op_types:
            CONVERTERS[op_type] = Converter(function, parameters, frozenset(ignoring))
        return function

    return register


def domain_of(item: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else as_text(item.domain)


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


@cache
def schema_of(op_type: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the latter for a version beyond 32 bits
        return None


def has_body(schema: Any) -> bool:
    """Takes an OpSchema, whose type stub lacks these two properties."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def node_counter(
    functions: Mapping[FunctionKey, onnx.FunctionProto], opsets: Mapping[str, int]
) -> NodeCounter:
    def body_size(node: onnx.NodeProto) -> int:
        if node.op_type in CONVERTERS:
            return 0
        domain = domain_of(node)
        return _standard_body_size(as_text(node.op_type), opsets.get(domain, 0), domain)

    return NodeCounter(functions, body_size)


@cache
def _standard_body_size(op_type: str, opset: int, domain: str) -> int:
    """The nodes of the plainest form of an operator. The import counts any more that it meets."""
    schema: Any = schema_of(op_type, opset, domain)
    if schema is None or not has_body(schema):
        return 0
    if schema.has_function:
        body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        return len(onnx.FunctionProto.FromString(body).node)
    inputs = [f"x{port}" for port in range(schema.min_input)]
    node = onnx.helper.make_node(op_type, inputs, ["y"], domain=domain).SerializeToString()
    tensor = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None] * 4)
    build = schema.get_context_dependent_function_with_opset_version
    version = max(schema.context_dependent_function_opset_versions)
    try:
        body = build(version, node, [tensor.SerializeToString()] * len(inputs))
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
        return 0  # it has no form without attributes
    return len(onnx.FunctionProto.FromString(body).node)


def check_support(model: onnx.ModelProto) -> None:
    """Refuse a model that is too large, or name every operator that is missing, at once."""
    newest, opsets = onnx.defs.onnx_opset_version(), opsets_of(model)
    if opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"opset {opsets['']} is newer than {newest}, the last that onnx knows"
        )
    functions = {(it.domain, it.name, it.overload): it for it in model.functions}
    node_counter(functions, opsets).count(model.graph.node)
    missing: Counter[str] = Counter()
    pending, called = [(node, opsets) for node in model.graph.node], set()
    for node, versions in pending:
        key = (node.domain, node.op_type, node.overload)
        if key not in functions:
            domain = domain_of(node)
            missing.update(_lack(as_text(node.op_type), domain, versions.get(domain, 0)))
        elif key not in called:
            called.add(key)
            inner = opsets | opsets_of(functions[key])
            pending.extend((part, inner) for part in functions[key].node)
        pending.extend((part, versions) for it in node.attribute for part in it.g.node)
    if missing:
        counted = [f"{name} ({n} nodes)" if n > 1 else name for name, n in sorted(missing.items())]
        raise UnsupportedError(f"unsupported operators: {', '.join(counted)}")


def _lack(op_type: str, domain: str, opset: int) -> list[str]:
    schema = schema_of(op_type, opset, domain)
    if domain:
        return [] if schema and has_body(schema) else [f"{domain}.{op_type}"]
    if schema is None or not (op_type in CONVERTERS or has_body(schema)):
        return [f"{op_type} at opset {opset}" if op_type in CONVERTERS else op_type]
    oldest = schema_of(op_type, max(opset, OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        return [f"{op_type} at opset {opset} (it changed by opset {OLDEST_OPSET})"]
    return []
