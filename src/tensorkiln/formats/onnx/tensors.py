"""ONNX's element types and stored tensors."""

from __future__ import annotations

import math
import mmap

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto

from tensorkiln.errors import FormatError, LimitError, UnsupportedError
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.reading import errors_at, map_file
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import TensorType
from tensorkiln.graph.types import check_limits
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import raw_bytes

MAX_SPARSE_BYTES = 2**30  # a sparse tensor is made dense when it is read

_RENAMED = {DType.float32: "float", DType.float64: "double"}
TYPE_NAMES = {dtype: _RENAMED.get(dtype, dtype.name) for dtype in DType}
TYPE_CODES = {dtype: TensorProto.DataType.Value(name.upper()) for dtype, name in TYPE_NAMES.items()}
_DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


def element_type(code: int) -> DType:
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise UnsupportedError(f"element type {name} is not supported")
    return _DTYPES[code]


class TensorReader:
    """Reads stored tensors. External ones are mapped, and must lie in the model's folder."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._mapped: dict[str, mmap.mmap | memoryview | bytes] = {}

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return self._densified(tensor)
        with errors_at(f"tensor {tensor.name!r}"):
            return self._dense(tensor)

    def _dense(self, tensor: TensorProto) -> Array:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        type = TensorType(dtype, shape)
        check_limits(type)
        nbytes = math.prod(shape) * dtype.itemsize
        if tensor.data_location == TensorProto.EXTERNAL:
            data: bytes | memoryview = self._external(tensor, nbytes)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        else:
            try:
                return onnx.numpy_helper.to_array(tensor)
            except ValueError:
                raise FormatError(f"its stored elements do not fill {type}") from None
        if len(data) != nbytes:
            raise FormatError(f"{type} takes {nbytes} bytes, but {len(data)} are stored")
        return np.frombuffer(data, dtype.numpy).reshape(shape)

    def _external(self, tensor: TensorProto, nbytes: int) -> memoryview:
        entries = {entry.key: as_text(entry.value) for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        length = entries.get("length", str(nbytes))
        if not offset.isdecimal() or not length.isdecimal():
            raise FormatError(f"offset {offset!r} and length {length!r} must be whole numbers")
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        data = memoryview(self._mapped[location])[int(offset) :]
        if len(data) < nbytes:
            raise FormatError(f"its file of weights, {location!r}, is cut short")
        return data[: int(length) or nbytes]

    def _map(self, location: str) -> mmap.mmap | memoryview | bytes:
        constants = self._source.constants
        if location.isdecimal() and int(location) < len(constants):
            return raw_bytes(np.asarray(constants[int(location)]))
        external = self._source.external_file(location)
        with external.opened() as file:
            return map_file(file) if external.nbytes else b""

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
