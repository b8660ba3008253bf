"""Checking, before any node is converted, that every operator of a model is supported."""

from __future__ import annotations

from collections import Counter

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.converters import find_converter, find_schema
from tensorkiln.formats.onnx.limits import NodeCounter, function_key, functions_of
from tensorkiln.formats.onnx.protos import NEWEST_OPSETS, ModelProto
from tensorkiln.formats.onnx.registry import domain_of, opsets_of
from tensorkiln.formats.onnx.source import as_text

OLDEST_OPSET = 7  # of the default domain
_AT_ANY_OPSET = {"Reshape"}  # others are taken at older opsets only if they have not changed since


def check_support(model: ModelProto) -> None:
    """Refuse a model that is too large, or name all of its unsupported operators in one error."""
    newest, opsets = NEWEST_OPSETS[""], opsets_of(model)
    if opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"opset {opsets['']} is newer than {newest}, the last that onnx knows"
        )
    functions = functions_of(model)
    NodeCounter(functions, opsets).count(model.graph.node)
    missing: Counter[str] = Counter()
    pending, called = [(node, opsets) for node in model.graph.node], set()
    for node, versions in pending:
        key, domain = function_key(node), domain_of(node)
        if key not in functions:
            if label := unsupported(domain, as_text(node.op_type), versions.get(domain, 0)):
                missing[label] += 1
        elif key not in called:
            called.add(key)
            inner = opsets | opsets_of(functions[key])
            pending.extend((part, inner) for part in functions[key].node)
        pending.extend((part, versions) for it in node.attribute for part in it.g.node)
    if missing:
        counted = [f"{name} ({n} nodes)" if n > 1 else name for name, n in sorted(missing.items())]
        raise UnsupportedError(f"unsupported operators: {', '.join(counted)}")


def unsupported(domain: str, op_type: str, opset: int) -> str | None:
    """How to name the operator in an error, or None if it is supported at this opset."""
    name, schema = f"{domain}.{op_type}" if domain else op_type, find_schema(domain, op_type, opset)
    if not find_converter(domain, op_type) and not (schema and schema.has_body):
        return name
    if schema is None or (domain and opset > NEWEST_OPSETS.get(domain, opset)):
        return f"{name} at opset {opset}"
    if not domain and opset < OLDEST_OPSET and schema.standard and op_type not in _AT_ANY_OPSET:
        oldest = find_schema(domain, op_type, OLDEST_OPSET)
        if oldest is None or oldest.standard.since_version != schema.standard.since_version:
            return f"{name} at opset {opset} (it changed by opset {OLDEST_OPSET})"
    return None
