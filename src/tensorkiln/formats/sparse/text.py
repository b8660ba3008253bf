"""The entries of a text file, one to a line. NumPy parses them, a block at a time."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensorkiln.formats.readers import errors_at
from tensorkiln.formats.sparse.text_header import (
    DIGITS,
    PYTTB_WORD,
    SHAPE_COMMENT,
    Line,
    TextHeader,
    content_lines,
)
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import MAX_SIZE, SparseTensor, least_shape, require_sizes

BLOCK_BYTES = 2**20
_LINES_PER_WRITE = 2**16
_LARGEST_EXACT = 2**53  # from here on, an index that is written as a float may be rounded


class Block(NamedTuple):
    """Whole lines of a file, and the number of the first."""

    content: bytes
    first_line: int


class Entries(NamedTuple):
    """The indices still have the file's base."""

    indices: Array
    values: Array

    @property
    def arrays(self) -> list[Array]:
        return [*self.indices, self.values]


def decoded(stream: BinaryIO) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 do no harm in a comment, and are refused anywhere else."""
    return io.TextIOWrapper(stream, "utf-8-sig", errors="replace")


def blocks_of(stream: BinaryIO, first_line: int = 1, stop: int = MAX_SIZE) -> Iterator[Block]:
    """Blocks of the lines that start between the stream's position and the byte `stop`."""
    while content := stream.read(max(0, min(BLOCK_BYTES, stop - stream.tell()))):
        if not content.endswith(b"\n"):
            content += stream.readline()
        yield Block(content, first_line)
        first_line += count_lines(content)


def count_lines(content: bytes) -> int:
    returns = content.count(b"\r") - content.count(b"\r\n") if b"\r" in content else 0
    return content.count(b"\n") + returns


class EntryParser:
    """`base` is the lowest valid index."""

    def __init__(self, header: TextHeader, base: int) -> None:
        self._header, self._base = header, base

    def parse(self, block: Block) -> Entries:
        skipped = max(0, self._header.lines + 1 - block.first_line)
        lines = decoded(io.BytesIO(block.content)).readlines()[skipped:]
        if entries := self._try_parse(lines):
            return entries
        cleaned = list(content_lines(lines, block.first_line + skipped))
        if entries := self._try_parse([line.text for line in cleaned]):
            return entries
        return self._bisect(cleaned)

    def _bisect(self, lines: Sequence[Line]) -> Entries:
        """Finds the line that fails to parse."""
        if len(lines) == 1:
            raise lines[0].error(self._diagnose(lines[0]))
        halves = [
            self._try_parse([line.text for line in half]) or self._bisect(half)
            for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :])
        ]
        return Entries(*map(np.hstack, zip(*halves, strict=True)))

    def _try_parse(self, lines: Sequence[str]) -> Entries | None:
        table = self._table(lines, np.int64)
        if table is None:  # numpy.savetxt, for one, writes the indices as floats
            table = self._table(lines, np.float64)
            if table is None or not _is_whole(table["index"]).all():
                return None
        indices = np.ascontiguousarray(table["index"].T, np.int64)
        if any(map(self._range_error, range(len(indices)), indices)):
            return None
        narrowest = np.uint32 if indices.max(initial=0) < 2**32 else np.int64
        return Entries(indices.astype(narrowest, copy=False), table["value"].copy())

    def _table(self, lines: Sequence[str], index_type: type) -> Array | None:
        record = [("index", index_type, (self._header.modes,)), ("value", np.float64)]
        return _loadtxt(lines, record, self._header.separator)

    def _range_error(self, mode: int, indices: Array) -> str | None:
        if not indices.size:
            return None
        lowest = int(indices.min())
        highest = int(indices.max())
        shape = self._header.shape
        if lowest < self._base:
            hint = "; for a file that counts from 0, say base=0" if lowest == 0 else ""
            return f"index {lowest} is less than {self._base}{hint}"
        if highest - self._base >= (size := shape[mode] if shape else MAX_SIZE):
            return f"index {highest} is beyond the size of mode {mode}, which is {size}"
        return None

    def _diagnose(self, line: Line) -> str:
        modes = self._header.modes
        fields = line.split(self._header.separator)
        if len(fields) != modes + 1:
            return f"the file starts with {modes + 1} columns, and this has {len(fields)}"
        for mode, field in enumerate(fields[:-1]):
            if DIGITS.fullmatch(field):
                with errors_at(f"line {line.number}"):
                    require_sizes([int(field) + 1 - self._base])
            index = _parse_index(field)
            if index is None:
                return f"the index in mode {mode} is not a whole number that can be read exactly"
            if complaint := self._range_error(mode, index):
                return complaint
        hint = " (write a decimal point, and no commas)" if "," in fields[-1] else ""
        return f"the value is not a number{hint}"


def _loadtxt(lines: Sequence[str], dtype: Any, separator: str | None = None) -> Array | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about lines with no entry
        warnings.simplefilter("error", DeprecationWarning)  # NumPy 2.0 truncates 1.5 to 1
        try:
            return np.loadtxt(lines, dtype, delimiter=separator, quotechar='"', ndmin=1)
        except (ValueError, DeprecationWarning):
            return None


def _parse_index(field: str) -> Array | None:
    for dtype in (np.int64, np.float64):
        number = _loadtxt([field], dtype)
        if number is not None and number.size == 1 and (dtype is np.int64 or _is_whole(number)):
            return number
    return None


def _is_whole(numbers: Array) -> Array:
    is_whole: Array = (np.floor(numbers) == numbers) & (abs(numbers) < _LARGEST_EXACT)
    return is_whole


def write_text(tensor: SparseTensor, file: BinaryIO, header: bool) -> None:
    """Indices count from 1, and values have the fewest digits that read back exactly."""
    sizes = " ".join(map(str, tensor.shape))
    if header:
        file.write(f"{PYTTB_WORD}\n{tensor.ndim}\n{sizes}\n{tensor.nnz}\n".encode())
    elif not tensor.nnz or tensor.shape != least_shape(tensor.indices):
        file.write(f"{SHAPE_COMMENT} {sizes}\n".encode())
    pattern = "%d " * tensor.ndim + "%r\n"
    for start in range(0, tensor.nnz, _LINES_PER_WRITE):
        part = slice(start, start + _LINES_PER_WRITE)
        indices = tensor.indices[:, part].astype(np.int64) + 1
        entries = zip(*indices.tolist(), tensor.values[part].tolist(), strict=True)
        file.write("".join([pattern % entry for entry in entries]).encode())
