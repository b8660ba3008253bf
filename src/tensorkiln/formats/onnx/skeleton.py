"""A model's skeleton: the protobuf without its large tensors, which are kept as arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tensorkiln.errors import Error
from tensorkiln.formats.documents import Document
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.onnx.protos import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)
from tensorkiln.formats.onnx.source import parse
from tensorkiln.formats.onnx.support import check_support
from tensorkiln.formats.onnx.tensors import TensorReader
from tensorkiln.tensor.dtypes import Array

_LARGEST_INLINE = 1024  # bytes


def split_weights(
    model: ModelProto,
    file: InputFile,
    external: ExternalWeights,
    raw_data: Mapping[bytes, memoryview] = {},
) -> Document:
    """Each large tensor becomes an external one, whose location is the number of an array."""
    tensors, reader = list(tensors_in(model)), TensorReader(external, raw_data)
    has_external = any(it.data_location == TensorProto.EXTERNAL for it in tensors)
    if has_external:
        check_support(model)  # before gigabytes are read in vain
    constants: list[Array] = []
    for tensor in tensors:
        if (array := _movable(tensor, reader)) is not None:
            _refer_to_constant(tensor, len(constants))
            constants.append(array)
        elif tensor.raw_data in raw_data:
            tensor.raw_data = bytes(raw_data[tensor.raw_data])
    if has_external:  # an export that is under way must not give old nodes with new weights
        file.require_unchanged()
        external.require_unchanged()
    return Document(model.SerializeToString(), tuple(constants))


def stripped(skeleton: Document) -> Document:
    """Without what exporters note on nodes, such as source lines."""
    model = parse(skeleton.text)
    for part in _parts_of(model):
        if isinstance(part, NodeProto):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")
    return Document(model.SerializeToString(), skeleton.arrays)


def _movable(tensor: TensorProto, reader: TensorReader) -> Array | None:
    if tensor.data_type == TensorProto.STRING:
        return None
    if tensor.data_location == TensorProto.EXTERNAL:
        return reader.read_as_stored(tensor)
    if math.prod(tensor.dims[:64]) * 8 <= _LARGEST_INLINE:  # whatever its element type
        return None
    try:
        array = reader.read_as_stored(tensor)
    except Error:  # it stays as it is, and is an error only where it is used
        return None
    return array if array.nbytes > _LARGEST_INLINE else None


def _refer_to_constant(tensor: TensorProto, number: int) -> None:
    for field in TensorProto.DESCRIPTOR.fields:
        if field.name not in ("name", "dims", "data_type"):
            tensor.ClearField(field.name)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(number))


def _parts_of(model: ModelProto) -> Iterator[GraphProto | NodeProto]:
    """Its graphs and nodes, at any depth."""
    pending: list[GraphProto | NodeProto] = [model.graph]
    for function in model.functions:
        pending += [*function.node, *(it.g for it in function.attribute_proto)]
    for part in pending:
        yield part
        if isinstance(part, GraphProto):
            pending += part.node
            continue
        for attribute in part.attribute:
            if attribute.HasField("g"):
                pending.append(attribute.g)


def tensors_in(model: ModelProto) -> Iterator[TensorProto]:
    """In the order of the file, which is usually that of its external weights too."""
    sparse: list[SparseTensorProto] = []
    attributes = [it for function in model.functions for it in function.attribute_proto]
    for part in _parts_of(model):
        if isinstance(part, GraphProto):
            yield from part.initializer
            sparse += part.sparse_initializer
        else:
            attributes += part.attribute
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
