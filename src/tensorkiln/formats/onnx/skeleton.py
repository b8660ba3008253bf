"""A model apart from its weights, which is how a program file keeps it."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import Message
from onnx import NodeProto, TensorProto

from tensorkiln.errors import Error
from tensorkiln.formats.documents import Document
from tensorkiln.formats.onnx.source import parse
from tensorkiln.formats.onnx.tensors import TensorReader
from tensorkiln.formats.sources import ModelSource
from tensorkiln.tensor.dtypes import Array

_LARGEST_INLINE = 1024  # bytes


def skeleton_of(source: ModelSource, strip: bool) -> Document:
    """Each large tensor becomes an external one, whose location is the number of an array."""
    model, reader = parse(source), TensorReader(source)
    arrays: list[Array] = []
    for message in _messages_in(model):
        if strip and isinstance(message, NodeProto):
            message.ClearField("doc_string")
            message.ClearField("metadata_props")
        if isinstance(message, TensorProto) and (array := _movable(message, reader)) is not None:
            moved = TensorProto(name=message.name, dims=message.dims, data_type=message.data_type)
            moved.data_location = TensorProto.EXTERNAL
            moved.external_data.add(key="location", value=str(len(arrays)))
            message.CopyFrom(moved)
            arrays.append(array)
    return Document(model.SerializeToString(), tuple(arrays))


def _movable(tensor: TensorProto, reader: TensorReader) -> Array | None:
    if tensor.data_location == TensorProto.EXTERNAL:
        return reader.read(tensor)
    try:
        array = reader.read(tensor)
    except Error:  # it stays as it is, and is an error only where it is used
        return None
    return array if array.nbytes > _LARGEST_INLINE else None


def _messages_in(model: Message) -> Iterator[Message]:
    pending = [model]
    while pending:
        message = pending.pop()
        yield message
        if not isinstance(message, TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    pending += [value] if isinstance(value, Message) else value
