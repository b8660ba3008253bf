"""A model's declared inputs and outputs. All other shape annotations are ignored."""

from __future__ import annotations

import onnx

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Shape, Size, Symbol, sizes
from tensorkiln.graph.interface import Assumptions, Declaration, Interface, names_a_size


def read_interface(model: onnx.ModelProto) -> Interface:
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


def _declaration(info: onnx.ValueInfoProto, role: str) -> Declaration:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    with errors_at(f"{role} {info.name!r}"):
        if as_text(info.name) != info.name:
            raise FormatError("its name is not valid UTF-8")
        if kind not in (None, "tensor_type"):
            raise UnsupportedError(f"only tensors are supported, not the {kind.replace('_', ' ')}")
        dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declaration(info.name, dtype, shape)


def _declared_size(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return as_text(dimension.dim_param) or None


def input_shape(declared: Declaration, assumptions: Assumptions) -> Shape | None:
    """Sizes of one name share a symbol, unless the input's shape is among the assumptions."""
    given = assumptions.shapes.get(declared.name, declared.shape)
    return None if given is None else tuple(map(_size, given))


def _size(declared: int | str | None) -> Size:
    if isinstance(declared, int):
        return declared
    if declared is None or not names_a_size(declared):
        return sizes.fresh_symbol()
    return Symbol(declared)
