"""The table of converters, keyed by an operator's domain and name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from tensorkiln.formats.onnx.protos import (
    NEWEST_OPSETS,
    FunctionProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
)
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.formats.onnx.source import as_text

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
NCHWC = "com.microsoft.nchwc"  # those of them whose channels are stored in blocks
ML = "ai.onnx.ml"  # the domain of classical machine learning
_IMPLIED_OPSETS = {MICROSOFT: 1, ML: NEWEST_OPSETS[ML]}

Function = TypeVar("Function", bound=Callable[..., Any])


class Converter(NamedTuple):
    function: Callable[..., Any]
    parameters: frozenset[str]
    ignored: frozenset[str]
    schema: Schema | None
    since: int


CONVERTERS: dict[tuple[str, str], Converter] = {}  # the default domain is ""


def converts(
    *op_types: str,
    domain: str = "",
    schema: Schema | None = None,
    since: int = 1,
    ignoring: Iterable[str] = (),
) -> Callable[[Function], Function]:
    """Register a function as the converter of these operators.

    It is called with a `NodeContext`, the node's inputs in order, and its attributes by name, once
    the node has passed its schema's check. It returns a result, or a tuple of them.

    Args:
        schema: For the opsets of `domain` at which `onnx.defs` lacks the operator.
        since: The first opset at which `schema` applies.
        ignoring: Attributes that the function does not take as arguments. Any other such attribute
            is refused as unsupported.
    """

    def register(function: Function) -> Function:
        parameters = frozenset(inspect.signature(function).parameters)
        converter = Converter(function, parameters, frozenset(ignoring), schema, since)
        for op_type in op_types:
            assert (domain, op_type) not in CONVERTERS, f"{op_type} has a converter already"
            CONVERTERS[domain, op_type] = converter
        return function

    return register


def domain_of(item: NodeProto | OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else as_text(item.domain)


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    """As in ONNX Runtime, a model may use a known domain that it does not import."""
    implied = _IMPLIED_OPSETS if isinstance(owner, ModelProto) else {}
    return implied | {domain_of(entry): entry.version for entry in owner.opset_import}
