"""ONNX's element types and stored tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError, LimitError, UnsupportedError
from tensorkiln.formats.documents import Document
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.onnx.protos import SparseTensorProto, TensorProto
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import TensorType
from tensorkiln.graph.types import check_limits, format_shape
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import raw_bytes

MAX_SPARSE_BYTES = 2**30  # a sparse tensor is made dense when it is read

TYPE_CODES = {dtype: TensorProto.DataType.Value(dtype.onnx_name.upper()) for dtype in DType}
_DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}

# Where elements lie that are not raw. The other types keep their bits in `int32_data`.
_TYPED_FIELDS = {
    DType.float32: "float_data",
    DType.float64: "double_data",
    DType.int64: "int64_data",
    DType.uint32: "uint64_data",
    DType.uint64: "uint64_data",
}


def element_type(code: int) -> DType:
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise UnsupportedError(f"element type {name} is not supported")
    return _DTYPES[code]


class CodeType(NamedTuple):
    """An element type of quantised data. `bits` is 0 unless the codes are only held in `dtype`."""

    dtype: DType
    bits: int = 0
    float8: int = 0  # ONNX's number for the type, if the codes are the bits of 8-bit floats

    def __str__(self) -> str:
        if self.float8:
            return str(TensorProto.DataType.Name(self.float8)).lower()
        return self.dtype.name.replace("8", str(self.bits)) if self.bits else self.dtype.name


NARROW_TYPES: dict[int, CodeType] = {
    code: CodeType(dtype, bits)
    for name, code in TensorProto.DataType.items()
    for dtype in (DType.int8, DType.uint8)
    for bits in (2, 4)
    if name.lower() == str(CodeType(dtype, bits))
} | {
    code: CodeType(DType.uint8, 8, code)
    for name, code in TensorProto.DataType.items()
    if name.startswith(("FLOAT8E4M3", "FLOAT8E5M2"))
}


def code_type(code: int) -> CodeType:
    return NARROW_TYPES.get(code) or CodeType(element_type(code))


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= 20


def _elements(data: bytes | memoryview, nbytes: int, dtype: DType, type: str) -> Array:
    if len(data) != nbytes:
        raise FormatError(f"{type} takes {nbytes} bytes, but {len(data)} are stored")
    return np.frombuffer(data, dtype.numpy)


def _strings(tensor: TensorProto, type: TensorType) -> Array:
    if len(tensor.string_data) != type.size:
        raise FormatError(f"its stored elements do not fill {type}")
    return np.array(list(map(as_text, tensor.string_data)), object).reshape(tuple(tensor.dims))


class TensorReader:
    """Reads stored tensors. External ones are a skeleton's arrays, or are in the user's files.

    `raw_data` is what a `WireReader` has kept out of the messages.
    """

    def __init__(
        self, source: Document | ExternalWeights, raw_data: Mapping[bytes, memoryview] = {}
    ) -> None:
        self._source, self._raw_data = source, raw_data

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return self._densified(tensor)
        with errors_at(f"tensor {tensor.name!r}"):
            return self._dense(tensor)

    def read_as_stored(self, tensor: TensorProto) -> Array:
        """As `read`, but codes of the `NARROW_TYPES` are given as flat, packed bytes."""
        if tensor.data_type not in NARROW_TYPES:
            return self.read(tensor)
        with errors_at(f"tensor {tensor.name!r}"):
            return self._packed(tensor, NARROW_TYPES[tensor.data_type])

    def _packed(self, tensor: TensorProto, codes: CodeType) -> Array:
        shape = tuple(tensor.dims)
        check_limits(TensorType(codes.dtype, shape))
        nbytes = (math.prod(shape) * codes.bits + 7) // 8
        if (data := self._raw(tensor, nbytes)) is None:  # each entry holds one byte
            data = np.array(tensor.int32_data, np.int32).astype(np.uint8).tobytes()
        return _elements(data, nbytes, codes.dtype, f"{codes}{format_shape(shape)}")

    def _dense(self, tensor: TensorProto) -> Array:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        type = TensorType(dtype, shape)
        check_limits(type)
        if dtype is DType.string:
            return _strings(tensor, type)
        nbytes = math.prod(shape) * dtype.itemsize
        if (data := self._raw(tensor, nbytes)) is not None:
            return _elements(data, nbytes, dtype, str(type)).reshape(shape)
        entries = getattr(tensor, _TYPED_FIELDS.get(dtype, "int32_data"))
        if len(entries) != type.size or tensor.HasField("segment"):
            raise FormatError(f"its stored elements do not fill {type}")
        if dtype in _TYPED_FIELDS:
            wide = np.uint64 if dtype is DType.uint32 else dtype.numpy
            return np.asarray(entries, wide).astype(dtype.numpy, copy=False).reshape(shape)
        bits = np.asarray(entries, np.int32).astype(f"u{dtype.itemsize}")
        return bits.view(dtype.numpy).reshape(shape)

    def _raw(self, tensor: TensorProto, nbytes: int) -> bytes | memoryview | None:
        """None if the elements are in one of the typed fields."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, nbytes)
        if not tensor.HasField("raw_data"):
            return None
        return self._raw_data.get(data := tensor.raw_data, data)

    def _external(self, tensor: TensorProto, nbytes: int) -> memoryview:
        entries = {entry.key: as_text(entry.value) for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        length = entries.get("length", str(nbytes))
        if not _is_number(offset) or not _is_number(length):
            raise FormatError(f"offset {offset!r} and length {length!r} must be whole numbers")
        if isinstance(self._source, ExternalWeights):
            return self._source.read(location, int(offset), int(length) or nbytes)
        constants = self._source.arrays
        if not _is_number(location) or int(location) >= len(constants):
            raise FormatError(f"there is no constant {location!r}")
        return raw_bytes(np.asarray(constants[int(location)])).toreadonly()

    def _densified(self, tensor: SparseTensorProto) -> Array:
        values = self.read(tensor.values)
        indices = self.read(tensor.indices)
        name = tensor.values.name
        check_limits(TensorType(DType.of(values.dtype), tuple(tensor.dims)))
        if math.prod(tensor.dims) * values.itemsize > MAX_SPARSE_BYTES:
            raise LimitError(f"sparse tensor {name!r} is beyond the limit of 1 GiB when made dense")
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        try:
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError):
            raise FormatError(f"the indices of sparse tensor {name!r} do not fit it") from None
        return dense
