"""All that the importer takes from the onnx package: its protobuf classes, and its schemas.

The rest of that package is slow to import, so files here never `import onnx`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorkiln.formats.onnx.submodules import load_submodule

if TYPE_CHECKING:
    import onnx as _messages
else:
    _messages = load_submodule("onnx.onnx_ml_pb2")

AttributeProto = _messages.AttributeProto
FunctionProto = _messages.FunctionProto
GraphProto = _messages.GraphProto
ModelProto = _messages.ModelProto
NodeProto = _messages.NodeProto
OperatorSetIdProto = _messages.OperatorSetIdProto
SparseTensorProto = _messages.SparseTensorProto
TensorProto = _messages.TensorProto
TensorShapeProto = _messages.TensorShapeProto
TypeProto = _messages.TypeProto
ValueInfoProto = _messages.ValueInfoProto

_native = load_submodule("onnx.onnx_cpp2py_export")
defs = _native.defs  # what `onnx.defs` wraps
InferenceError = _native.shape_inference.InferenceError

NEWEST_OPSETS: dict[str, int] = {it: defs.schema_version_map()[it][1] for it in ("", "ai.onnx.ml")}

_SINGLE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
}


def _field_of(type: Any) -> str:
    """A list's field is named as its type is."""
    return _SINGLE_FIELDS.get(type) or AttributeProto.AttributeType.Name(type).lower()


def attribute_value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.UNDEFINED:
        return None
    value = getattr(attribute, _field_of(attribute.type))
    return value if attribute.type in _SINGLE_FIELDS else list(value)


def make_attribute(name: str, type: Any, value: Any) -> AttributeProto:
    if type == AttributeProto.STRINGS:
        value = [it.encode() for it in value]
    fields: dict[str, Any] = {_field_of(type): value.encode() if isinstance(value, str) else value}
    return AttributeProto(name=name, type=type, **fields)


def tensor_type(element_type: int, shape: Iterable[int | None] | None) -> TypeProto:
    made = TypeProto(tensor_type=TypeProto.Tensor(elem_type=element_type))
    if shape is not None:
        dimensions = [TensorShapeProto.Dimension(dim_value=size) for size in shape]
        made.tensor_type.shape.CopyFrom(TensorShapeProto(dim=dimensions))
    return made


def sequence_type(item: TypeProto) -> TypeProto:
    return TypeProto(sequence_type=TypeProto.Sequence(elem_type=item))
