"""Reading an ONNX file so that its large tensors bypass protobuf, which would copy them twice.

Only the outline of protobuf's wire format is read here. Whatever looks wrong is passed on as it
is, for the parser to judge.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from mmap import PAGESIZE
from typing import BinaryIO, NamedTuple

import xxhash

from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import errors_at, read_into
from tensorkiln.runtime.background import Background
from tensorkiln.runtime.storage import allocate_block
from tensorkiln.tensor.dtypes import Array

# The fields that lead to tensors' raw data: for each message, their numbers and what they hold.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw data"},
}
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LONGEST_VARINT = 10

_SMALLEST_CUT = 2**16  # bytes
_MAX_DEPTH = 32  # messages
_FEW_FIELDS, _BYTES_PER_FIELD = 64, 2048  # a message with more fields is not worth the search


class _Edit(NamedTuple):
    """The file's bytes from `start` to `end` give way to `text`, and go to `array` if it is set."""

    start: int
    end: int
    text: bytes
    array: Array | None = None


class Content(NamedTuple):
    """In `text`, the raw data of a large tensor is replaced by its key in `raw_data`."""

    text: bytes
    raw_data: dict[bytes, memoryview]
    digest: bytes  # of the file as it was read


class WireReader:
    """Finds the large tensors at once, and has their memory paged in until `read` is called."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._background = file, Background()
        with file.opened() as opened:
            self._edits = _edits(opened, "model", 0, file.nbytes)
        for edit in self._edits:
            if edit.array is not None:
                self._background.add(partial(edit.array[::PAGESIZE].fill, 0), edit.array.nbytes)

    def read(self) -> Content:
        self._background.finish()
        pieces: list[bytes] = []
        raw_data, hasher = {}, xxhash.xxh3_128()
        with self._file.opened() as file, errors_at(self._file):
            for start, end, text, array in self._edits:
                kept = file.read(start - file.tell())
                cut = memoryview(bytearray(end - start)) if array is None else array.data
                read_into(file, cut)
                hasher.update(kept)
                hasher.update(cut)
                pieces += kept, text
                if array is not None:
                    raw_data[text] = cut.toreadonly()
            hasher.update(rest := file.read())
        return Content(b"".join([*pieces, rest]), raw_data, hasher.digest())


def _edits(file: BinaryIO, kind: str, start: int, end: int, depth: int = 0) -> list[_Edit]:
    """Those that cut the large tensors out of a message, and correct the lengths around them."""
    if kind == "raw data":  # its key is random, so that no file can hold it
        return [_Edit(start, end, os.urandom(16), allocate_block(end - start))]
    edits: list[_Edit] = []
    for number, length_at, first, last in _large_fields(file, start, end):
        inner = _FIELDS[kind].get(number) if depth < _MAX_DEPTH else None
        if inner and (found := _edits(file, inner, first, last, depth + 1)):
            length = last - first + sum(len(it.text) - (it.end - it.start) for it in found)
            edits += [_Edit(length_at, first, _encoded(length)), *found]
    return edits


def _large_fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, and the offsets of its length, its content and its end."""
    for _ in range(_FEW_FIELDS + (end - start) // _BYTES_PER_FIELD):
        if end - start < _SMALLEST_CUT:
            return
        file.seek(start)
        head = file.read(2 * _LONGEST_VARINT)
        try:
            tag, after_tag = _decoded(head, 0)
            if tag & 7 in (_VARINT, _DELIMITED):
                value, after = _decoded(head, after_tag)
            else:
                value, after = 0, after_tag + _FIXED_BYTES[tag & 7]
        except LookupError:
            return
        length = value if tag & 7 == _DELIMITED else 0
        if _SMALLEST_CUT <= length <= end - start - after:
            yield tag >> 3, start + after_tag, start + after, start + after + length
        start += after + length


def _decoded(data: bytes, offset: int) -> tuple[int, int]:
    """A varint, and the offset after it."""
    value = shift = 0
    while (byte := data[offset]) & 0x80:
        value, shift, offset = value | (byte & 0x7F) << shift, shift + 7, offset + 1
    return value | byte << shift, offset + 1


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
