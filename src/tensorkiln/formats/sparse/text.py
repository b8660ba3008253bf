"""Text files: an optional header, and then one entry to a line, which NumPy parses in blocks."""

from __future__ import annotations

import io
import re
import string
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.readers import errors_at
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import (
    MAX_SIZE,
    SparseTensor,
    least_shape,
    require_modes,
    require_sizes,
)

_PYTTB_WORD = "sptensor"
_SHAPE_COMMENT = "# tensorkiln shape:"
_DIGITS = re.compile("[0-9]{1,99}")  # `int` refuses a text of thousands

_BLANKS = string.whitespace + "\xa0\ufeff"
_PADDING = _BLANKS + ',;"'  # spreadsheets pad short and empty rows with separators
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_VALUE_COLUMN_NAMES = {"value", "values", "val", "vals", "rating", "count", "weight"}
_MAX_SHOWN = 60  # characters

BLOCK_BYTES = 2**20
_LINES_PER_WRITE = 2**16
_LARGEST_EXACT = 2**53  # from here on, an index that is written as a float may be rounded


class TextHeader(NamedTuple):
    """The entries begin after `lines` lines. A separator of None means any whitespace."""

    lines: int
    modes: int
    separator: str | None
    shape: tuple[int, ...] | None = None
    nnz: int | None = None


class _Line(NamedTuple):
    """A line of the file, stripped of its comment and trailing separators."""

    number: int
    text: str

    @property
    def separator(self) -> str | None:
        """A semicolon, a comma, or None for blanks. In `1 2 3 4,5` the comma separates nothing."""
        for candidate in ";,":
            if candidate in self.text and len(self.split(candidate)[0].split()) < 2:
                return candidate
        return None

    def split(self, separator: str | None) -> list[str]:
        """The fields, split as NumPy splits the entries: quotes keep a field whole."""
        if not self.text.strip():
            return []
        fields = np.loadtxt(
            [self.text], object, comments=None, delimiter=separator, quotechar='"', ndmin=1
        )
        return [field.strip().strip('"') for field in fields]

    def error(self, complaint: str) -> FormatError:
        if "\0" in self.text:
            return FormatError(f"line {self.number}: this is not text in UTF-8")
        shown = self.text[:_MAX_SHOWN] + "..." * (len(self.text) > _MAX_SHOWN)
        return FormatError(f"line {self.number}: {complaint}: {shown!r}")


def _content_lines(lines: Iterable[str], first_number: int = 1) -> Iterator[_Line]:
    """Skips comments and blank lines. MATLAB's % counts only at the start, so 5% is an error."""
    for number, line in enumerate(lines, first_number):
        text = line.partition("#")[0].strip(_BLANKS)
        if text.strip(_PADDING) and not text.startswith("%"):
            yield _Line(number, text.rstrip(",; \t"))


def read_text_header(lines: Iterable[str]) -> TextHeader:
    """Consumes no more lines than it needs."""
    shapes: list[_Line] = []
    remaining = _content_lines(_scan_comments(lines, shapes))
    first = next(remaining, None)
    if first and first.text.strip('"') == _PYTTB_WORD:
        return _pyttb_header(first, remaining)
    if shapes:
        shape = _sizes(shapes[0])
        return TextHeader(shapes[0].number, len(shape), first and first.separator, shape)
    names = first if first and _is_column_names(first) else None
    entry = next(remaining, None) if names else first
    if entry is None:
        raise FormatError("it has no entries")
    if names and _is_column_names(entry):
        raise names.error("one line of names may come first, and other text must start with #")
    columns = len(entry.split(entry.separator))
    _require_modes(entry, columns - 1)
    if names:
        _check_column_names(names, entry, columns)
    return TextHeader(entry.number - 1, columns - 1, entry.separator)


def _scan_comments(lines: Iterable[str], shapes: list[_Line]) -> Iterator[str]:
    """Passes the lines through, and appends to `shapes` the comments that declare a shape.

    Matrix Market is refused here, since its line of sizes would be read as an entry.
    """
    for number, line in enumerate(lines, 1):
        if line.startswith(_SHAPE_COMMENT):
            shapes.append(_Line(number, line.removeprefix(_SHAPE_COMMENT).strip()))
        if line.lower().startswith("%%matrixmarket"):
            advice = "read Matrix Market files with scipy.io.mmread and sparse.from_scipy"
            raise _Line(number, line.strip()).error(advice)
        yield line


def _pyttb_header(word: _Line, remaining: Iterator[_Line]) -> TextHeader:
    try:
        modes, sizes, count = next(remaining), next(remaining), next(remaining)
    except StopIteration:
        raise word.error("the number of modes, the sizes and nnz must follow") from None
    shape = _sizes(sizes)
    if _integers(modes) != (len(shape),):
        raise modes.error(f"line {sizes.number} has the sizes of {len(shape)} modes, not so many")
    nnz, *others = _integers(count)
    if others:
        raise count.error("this should be the number of entries alone")
    entry = next(remaining, None)
    return TextHeader(count.number, len(shape), entry and entry.separator, shape, nnz)


def _sizes(line: _Line) -> tuple[int, ...]:
    sizes = _integers(line)
    _require_modes(line, len(sizes))
    with errors_at(f"line {line.number}"):
        require_sizes(sizes)
    return sizes


def _integers(line: _Line) -> tuple[int, ...]:
    fields = line.split(line.separator)
    if not all(_DIGITS.fullmatch(it) for it in fields):
        raise line.error("the header must have whole numbers here")
    return tuple(map(int, fields))


def _require_modes(line: _Line, count: int) -> None:
    if count == 0:
        raise line.error("an entry is indices and a value, between blanks, commas or semicolons")
    with errors_at(f"line {line.number}"):
        require_modes(count)


def _is_column_names(line: _Line) -> bool:
    """An entry with a mistyped number must not be mistaken for column names."""
    words = re.split(r'[\s,;"]+', line.text.strip(_PADDING))
    return not _NUMBER.match(words[0][:2]) and not _NUMBER.fullmatch(words[-1])


def _check_column_names(line: _Line, entry: _Line, columns: int) -> None:
    """A missing column, or the unnamed row numbers of pandas and R, would change the modes."""
    splits = (line.split(separator) for separator in (",", ";", "\t", None))
    names = next((it for it in splits if len(it) == columns), line.split(entry.separator))
    if len(names) != columns:
        counts = f"line {line.number} names {len(names)} columns, and this has {columns}"
        raise entry.error(f"{counts} (a title must start with #)")
    if not names[0]:
        raise line.error("the first column has no name; if it numbers the rows, leave it out")
    has_values = [name.lower() in _VALUE_COLUMN_NAMES for name in names]
    if any(has_values) and not has_values[-1]:
        raise line.error("the values must be the last column")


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
        cleaned = list(_content_lines(lines, block.first_line + skipped))
        if entries := self._try_parse([line.text for line in cleaned]):
            return entries
        return self._bisect(cleaned)

    def _bisect(self, lines: Sequence[_Line]) -> Entries:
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

    def _diagnose(self, line: _Line) -> str:
        modes = self._header.modes
        fields = line.split(self._header.separator)
        if len(fields) != modes + 1:
            return f"the file starts with {modes + 1} columns, and this has {len(fields)}"
        for mode, field in enumerate(fields[:-1]):
            if _DIGITS.fullmatch(field):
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
        file.write(f"{_PYTTB_WORD}\n{tensor.ndim}\n{sizes}\n{tensor.nnz}\n".encode())
    elif not tensor.nnz or tensor.shape != least_shape(tensor.indices):
        file.write(f"{_SHAPE_COMMENT} {sizes}\n".encode())
    pattern = "%d " * tensor.ndim + "%r\n"
    for start in range(0, tensor.nnz, _LINES_PER_WRITE):
        part = slice(start, start + _LINES_PER_WRITE)
        indices = tensor.indices[:, part].astype(np.int64) + 1
        entries = zip(*indices.tolist(), tensor.values[part].tolist(), strict=True)
        file.write("".join([pattern % entry for entry in entries]).encode())
