"""A model's inputs and outputs: as it declares them, and as the tensors of its graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.onnx.context import UndeterminedError
from tensorkiln.formats.onnx.protos import ModelProto, TensorShapeProto, ValueInfoProto
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.formats.onnx.values import Map, OnnxValue, Ragged
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Graph, Size, Symbol, TensorType, Value, sizes
from tensorkiln.graph.interface import (
    Assumptions,
    Declaration,
    DeclaredShape,
    Interface,
    is_size_name,
)
from tensorkiln.graph.parts import ELEMENTS, KEYS, LAYOUT, VALUES, numbered_parts, part
from tensorkiln.graph.types import check_limits
from tensorkiln.operators import Writer
from tensorkiln.tensor.dtypes import DType


def read_interface(model: ModelProto) -> Interface:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    stored |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = [_declaration(info, "input") for info in graph.input]
    for declared in inputs:
        if declared.dtype is None and declared.name not in stored:
            raise UnsupportedError(f"input {declared.name!r} has no element type")
    texts = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "graph_description": graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
    }
    return Interface(
        inputs=tuple(declared for declared in inputs if declared.name not in stored),
        outputs=tuple(_declaration(info, "output") for info in graph.output),
        optional=tuple(declared for declared in inputs if declared.name in stored),
        facts={"version": model.model_version, **{key: as_text(it) for key, it in texts.items()}},
        properties={as_text(entry.key): as_text(entry.value) for entry in model.metadata_props},
    )


def _declaration(info: ValueInfoProto, role: str) -> Declaration:
    with errors_at(f"{role} {info.name!r}"):
        if as_text(info.name) != info.name:
            raise FormatError("its name is not valid UTF-8")
        type, keys = info.type, None
        if nullable := type.HasField("optional_type"):
            type = type.optional_type.elem_type
        if sequence := type.HasField("sequence_type"):
            type = type.sequence_type.elem_type
        if type.HasField("map_type"):
            keys, type = element_type(type.map_type.key_type), type.map_type.value_type
        if (kind := type.WhichOneof("value")) not in (None, "tensor_type"):
            raise UnsupportedError(f"the {kind.replace('_', ' ')} is not supported here")
        tensor = type.tensor_type
        dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    has_shape = tensor.HasField("shape") and not (sequence or keys)
    shape = tuple(map(_declared_size, tensor.shape.dim)) if has_shape else None
    return Declaration(info.name, dtype, shape, keys, sequence, nullable)


def _declared_size(dimension: TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return as_text(dimension.dim_param) or None


def add_inputs(scope: Scope, interface: Interface, assumptions: Assumptions) -> None:
    overridden = [it for it in interface.optional if it.name in assumptions.shapes]
    for declared in (*interface.inputs, *overridden):
        scope.names[declared.name] = _input(scope, declared, assumptions)
    if (example := assumptions.example) is not None:
        scope.model.example = {
            size: actual
            for value in scope.graph.inputs
            for size, actual in zip(value.shape, example.get(value.name, ()), strict=False)
            if isinstance(size, Symbol)
        }


def _input(scope: Scope, declared: Declaration, assumptions: Assumptions) -> OnnxValue:
    """Unless it is a plain tensor, only a run shows its parts."""
    name, dtype, shapes = declared.name, declared.dtype or DType.float32, assumptions.shapes

    def tensor(label: str, dtype: DType, shape: DeclaredShape | None) -> Value:
        if label in assumptions.values:
            return Value.constant(assumptions.values[label], label)
        if shape is None:
            raise UndeterminedError
        type = TensorType(dtype, tuple(map(_size, shape)))
        check_limits(type)
        return scope.graph.add_input(label, type)

    def given(label: str, dtype: DType) -> Value:
        return tensor(label, dtype, shapes[label])

    if not (declared.is_container or declared.nullable):
        return tensor(name, dtype, shapes.get(name, declared.shape))
    if assumptions.example is None:
        raise UndeterminedError
    if declared.keys and part(name, KEYS) in shapes:
        keys = given(part(name, KEYS), declared.keys)
        values = Writer(scope.graph).term(given(part(name, VALUES), dtype))
        return Map(keys, values.ensure_shape(keys.shape).value)
    if part(name, ELEMENTS) in shapes:
        elements, layout = (
            given(part(name, ELEMENTS), dtype),
            given(part(name, LAYOUT), DType.int64),
        )
        (width,) = sizes.fixed(layout.shape[1:])
        return Ragged(elements, layout, (None,) * (width - 1), is_dense=True)
    if declared.sequence and (items := numbered_parts(name, shapes)):
        return [given(it, dtype) for it in items]
    if part(name, LAYOUT) in shapes:
        return []
    return given(name, dtype) if name in shapes else None


def _size(declared: int | str | None) -> Size:
    if isinstance(declared, int):
        return declared
    if declared is None or not is_size_name(declared):
        return sizes.fresh_symbol()
    return Symbol(declared)


def add_outputs(graph: Graph, interface: Interface, results: Sequence[OnnxValue]) -> None:
    named = {it.name: result for it, result in zip(interface.outputs, results, strict=True)}
    for name, result in named.items():
        for label, value in _parts(name, result):
            if label != name and label in named:
                raise UnsupportedError(f"output {label!r} is named like a part of {name!r}")
            graph.add_output(label, value)


def _parts(name: str, result: OnnxValue) -> Iterator[tuple[str, Value]]:
    match result:
        case Value():
            yield name, result
        case Map():
            yield from ((part(name, KEYS), result.keys), (part(name, VALUES), result.values))
        case Ragged():
            yield part(name, ELEMENTS), result.elements
            yield part(name, LAYOUT), result.layout
        case []:
            yield part(name, LAYOUT), Value.constant(np.empty((0, 1), np.int64))
        case list():
            yield from ((part(name, number), item) for number, item in enumerate(result))
