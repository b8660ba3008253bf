"""The table of converters, and the check that a model needs nothing outside it."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx
from onnx.defs import OpSchema

from tensorkiln.errors import UnsupportedError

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
    return "" if item.domain == "ai.onnx" else item.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


@cache
def schema_of(op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def check_support(model: onnx.ModelProto) -> None:
    """Name every operator that is missing, at once."""
    newest = onnx.defs.onnx_opset_version()
    opset = opsets_of(model).get("", newest)
    if opset > newest:
        raise UnsupportedError(f"opset {opset} is newer than {newest}, the last that onnx knows")
    functions = {(it.domain, it.name, it.overload): it for it in model.functions}
    missing: Counter[str] = Counter()
    pending, called = [(node, opset) for node in model.graph.node], set()
    for node, version in pending:
        key = (node.domain, node.op_type, node.overload)
        if key not in functions:
            missing.update(_lack(node, version))
        elif key not in called:
            called.add(key)
            inner = opsets_of(functions[key]).get("", opset)
            pending.extend((part, inner) for part in functions[key].node)
        pending.extend((part, version) for it in node.attribute for part in it.g.node)
    if missing:
        counted = [f"{name} ({n} nodes)" if n > 1 else name for name, n in sorted(missing.items())]
        raise UnsupportedError(f"unsupported operators: {', '.join(counted)}")


def _lack(node: onnx.NodeProto, opset: int) -> list[str]:
    if domain_of(node):
        return [f"{node.domain}.{node.op_type}"]
    schema = schema_of(node.op_type, opset) if isinstance(node.op_type, str) else None
    if schema is None or not (node.op_type in CONVERTERS or has_body(schema)):
        return [
            f"{node.op_type} at opset {opset}" if node.op_type in CONVERTERS else str(node.op_type)
        ]
    oldest = schema_of(node.op_type, max(opset, OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        return [f"{node.op_type} at opset {opset} (it changed by opset {OLDEST_OPSET})"]
    return []
