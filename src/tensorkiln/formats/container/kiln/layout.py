"""The bytes of a `.kiln` file: checksummed sections, each of which holds one document."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.container import KILN_MAGIC
from tensorkiln.formats.container.cursor import Cursor, fault
from tensorkiln.formats.container.kiln.shared_weights import WeightReference
from tensorkiln.formats.container.sections import END, Framing, Section, name_of, read_sections
from tensorkiln.formats.documents import Document
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import ALIGNMENT, raw_bytes

VERSION = "0002"
_READABLE = ("0001", VERSION)  # 0002 only adds the `offset` of a reference to a weight

_FRAMING = Framing(header_bytes=16, size_layout="Q", after_section_size=8)
_BYTES = (DType.int8, DType.uint8)
_CHECKSUM_AT = 12  # in a section's head


def framing_of(start: bytes) -> Framing:
    if start[:4] != KILN_MAGIC:
        raise fault(0, "this is not a tensorkiln program file")
    if len(start) < 8:
        raise fault(len(start), "the file is cut short in its version")
    version = name_of(start[4:8])
    if len(version) == 4 and version.isdecimal() and version > VERSION:
        reason = f"format version {version} needs a newer tensorkiln; this one reads {VERSION}"
        raise UnsupportedError(str(fault(4, reason)))
    if version not in _READABLE:
        raise fault(4, f"there is no format version {version!r}")
    return _FRAMING


# Writing


def write_file(file: BinaryIO, documents: Mapping[bytes, Document]) -> None:
    sections, offset = [], _FRAMING.header_bytes
    for tag, document in [*documents.items(), (END, None)]:
        pieces = list(_pieces(document, offset + _FRAMING.head_bytes)) if document else []
        size = _FRAMING.head_bytes + sum(map(len, pieces))
        sections.append((struct.pack(">4sQ", tag, size), pieces))
        offset += size
    file.write(struct.pack(">4s4sQ", KILN_MAGIC, VERSION.encode(), offset))
    for start, pieces in sections:
        file.writelines([start, _checksum(start, *pieces), *pieces])


def _pieces(document: Document, offset: int) -> Iterator[bytes | memoryview]:
    table = json.dumps(list(map(_described, document.arrays))).encode()
    text = struct.pack(">QQ", len(table), len(document.text)) + table + document.text
    yield text
    offset += len(text)
    for array in document.arrays:
        if not isinstance(array, WeightReference):
            padding = bytes(-offset % ALIGNMENT)
            elements = raw_bytes(np.asarray(array))
            yield from (padding, elements)
            offset += len(padding) + len(elements)


def _described(array: ArrayLike) -> dict[str, Any]:
    if isinstance(array, WeightReference):
        reference = {"weight": array.number, "form": array.form, "offset": array.offset}
        return {"dtype": array.dtype.name, "shape": array.shape, **reference}
    return {"dtype": np.asarray(array).dtype.name, "shape": np.shape(array)}


def _checksum(*pieces: bytes | memoryview) -> bytes:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()


# Reading


def sections_of(file: memoryview) -> dict[bytes, Section]:
    return read_sections(file, framing_of(bytes(file[:8])))


def check_section(file: memoryview, section: Section) -> None:
    stored, body = section.offset + _CHECKSUM_AT, section.body
    actual = _checksum(file[section.offset : stored], file[body.offset : body.end])
    if actual != file[stored : body.offset]:
        raise fault(section.offset, f"{body.part} is damaged: its checksum does not match")


def read_document(section: Section, weights: Sequence[Array] = ()) -> Document:
    """Its arrays are views of the file, or refer to `weights`."""
    cursor = section.body.copy()
    table, text = (cursor.take(size, "a text") for size in cursor.fields("QQ", "two lengths"))
    try:
        arrays = tuple(_array(cursor, weights, **entry) for entry in json.loads(bytes(table)))
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise fault(section.offset, f"{cursor.part} has a malformed array: {error}") from None
    cursor.finish()
    return Document(bytes(text), arrays)


def _array(
    cursor: Cursor, weights: Sequence[Array], dtype: str, shape: list[int], **reference: Any
) -> ArrayLike:
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {shape} is negative")
    if reference:
        number, form, offset = reference["weight"], reference["form"], reference.get("offset", 0)
        if offset not in range(256 if DType[dtype] in _BYTES else 1):
            raise ValueError(f"{dtype} cannot have the offset {offset}")
        return WeightReference(weights[number], number, form, DType[dtype], tuple(shape), offset)
    cursor.align(ALIGNMENT)
    elements = cursor.take(math.prod(shape) * DType[dtype].itemsize, "an array")
    return np.frombuffer(elements.toreadonly(), DType[dtype].numpy).reshape(shape)
