"""SPLATT's `.bin`: a header, the indices of each mode in turn, and the values. Little-endian."""

from __future__ import annotations

import struct
from numbers import Integral
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensorkiln.errors import FormatError, OptionError
from tensorkiln.formats.readers import map_file, read_into
from tensorkiln.formats.sparse.files import HEAD_BYTES, SparseFile
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, describe_bad_index, require_modes, require_sizes

_PREAMBLE = struct.Struct("<iQQ")  # the kind, and the widths of an index and of a value
_COORDINATES = 0
_WIDTHS = (4, 8)
_CHUNK_ENTRIES = 2**20
_MIN_MAPPED_BYTES = 2**16


class Header(NamedTuple):
    index_width: int
    value_width: int
    shape: tuple[int, ...]
    nnz: int

    @property
    def index_dtype(self) -> np.dtype[Any]:
        """An index too large for int64 reads as negative, and so fails the range check."""
        return np.dtype("<u4" if self.index_width == 4 else "<i8")

    @property
    def value_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<f{self.value_width}")

    @property
    def file_bytes(self) -> int:
        return self.offset(len(self.shape)) + self.nnz * self.value_width

    def offset(self, array: int) -> int:
        """Where a mode's indices start. The array after the last mode's holds the values."""
        return _PREAMBLE.size + self.index_width * (len(self.shape) + 2 + array * self.nnz)

    def allocate(self, count: int) -> tuple[Array, Array]:
        indices = np.empty((len(self.shape), count), self.index_dtype)
        return indices, np.empty(count, self.value_dtype)

    def check_indices(self, indices: Array, entries: range) -> None:
        if complaint := describe_bad_index(indices, self.shape, entries.start):
            raise FormatError(complaint)


def read_header(source: SparseFile) -> Header:
    """Parse the header, and check that the file has exactly the length that it implies."""
    if source.is_gzipped():
        raise FormatError("it is gzipped, which only text may be; unpack it first")
    head, length = source.head(HEAD_BYTES), source.nbytes
    try:
        header = _parse_header(head)
    except struct.error:
        raise FormatError(f"it is cut short: its {length} bytes end inside the header") from None
    if length != header.file_bytes:
        fault = "is cut short" if length < header.file_bytes else "is too long"
        needed = f"{header.nnz:,} entries make {header.file_bytes:,} bytes"
        raise FormatError(f"it {fault}: its header's {needed}, and it has {length:,}")
    return header


def _parse_header(head: bytes) -> Header:
    kind, index_width, value_width = _PREAMBLE.unpack_from(head)
    if kind != _COORDINATES:
        hint = "" if b"\0" in head[:4] else "; if it is text, its name must not end in .bin"
        raise FormatError(f"its kind is {kind}, and that of SPLATT's coordinate files is 0{hint}")
    for role, width in (("index", index_width), ("value", value_width)):
        if width not in _WIDTHS:
            raise FormatError(f"its {role} width is {width} bytes, and must be 4 or 8")
    word = "I" if index_width == 4 else "Q"
    (modes,) = struct.unpack_from(f"<{word}", head, _PREAMBLE.size)
    require_modes(modes)
    *shape, nnz = struct.unpack_from(f"<{modes + 1}{word}", head, _PREAMBLE.size + index_width)
    require_sizes(shape)
    return Header(index_width, value_width, tuple(shape), nnz)


def map_entries(source: SparseFile, header: Header, entries: range) -> tuple[Array, Array]:
    if source.path is None or source.nbytes < _MIN_MAPPED_BYTES:
        return read_entries(source, header, entries)
    with source.opened() as file:
        content = map_file(file)
    modes = len(header.shape)
    part = slice(entries.start, entries.stop)
    indices = np.frombuffer(content, header.index_dtype, modes * header.nnz, header.offset(0))
    values = np.frombuffer(content, header.value_dtype, header.nnz, header.offset(modes))
    indices = indices.reshape(modes, header.nnz)[:, part]
    header.check_indices(indices, entries)
    return indices, values[part]


def read_entries(source: SparseFile, header: Header, entries: range) -> tuple[Array, Array]:
    indices, values = header.allocate(len(entries))
    with source.opened() as file:
        for number, array in enumerate([*indices, values]):
            file.seek(header.offset(number) + entries.start * array.itemsize)
            read_into(file, array.view(np.uint8).data)
    header.check_indices(indices, entries)
    return indices, values


def header_for(tensor: SparseTensor, index_width: int | None, value_width: int | None) -> Header:
    """A width that is not given is the narrowest lossless one, as in SPLATT."""
    for name, width in (("index_width", index_width), ("value_width", value_width)):
        if width is not None and (not isinstance(width, Integral) or width not in _WIDTHS):
            raise OptionError(f"{name} must be 4 or 8, not {width!r}")
    narrowest = 4 if max(*tensor.shape, tensor.nnz + 1) < 2**32 else 8
    if (index_width or narrowest) < narrowest:
        raise OptionError(f"index_width=4 is too narrow for {tensor}")
    if value_width == 4 and _overflows_float32(tensor.values):
        raise OptionError("value_width=4 is too narrow: some values would become infinite")
    value_width = value_width or (4 if _fits_float32(tensor.values) else 8)
    return Header(index_width or narrowest, value_width, tensor.shape, tensor.nnz)


def write_binary(tensor: SparseTensor, header: Header, file: BinaryIO) -> None:
    file.write(_PREAMBLE.pack(_COORDINATES, header.index_width, header.value_width))
    counts = np.array([tensor.ndim, *tensor.shape, tensor.nnz])
    for array in (counts, *tensor.indices):
        file.writelines(chunk.astype(header.index_dtype).data for chunk in _chunks(array))
    file.writelines(chunk.astype(header.value_dtype).data for chunk in _chunks(tensor.values))


def _fits_float32(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return all((chunk.astype(np.float32) == chunk).all() for chunk in _chunks(values))


def _overflows_float32(values: Array) -> bool:
    largest = np.finfo(np.float32).max
    return any((np.isfinite(chunk) & (abs(chunk) > largest)).any() for chunk in _chunks(values))


def _chunks(array: Array) -> list[Array]:
    return np.split(array, range(_CHUNK_ENTRIES, len(array), _CHUNK_ENTRIES))
