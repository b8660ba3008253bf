"""The start of a text file: its separator, its number of modes, and perhaps its shape."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.readers import errors_at
from tensorkiln.tensor.sparse import require_modes, require_sizes

PYTTB_WORD = "sptensor"
SHAPE_COMMENT = "# tensorkiln shape:"
DIGITS = re.compile("[0-9]{1,99}")  # `int` refuses a text of thousands

_BLANKS = string.whitespace + "\xa0\ufeff"
_PADDING = _BLANKS + ',;"'  # spreadsheets pad short and empty rows with separators
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_VALUE_COLUMN_NAMES = {"value", "values", "val", "vals", "rating", "count", "weight"}
_MAX_SHOWN = 60  # characters


class TextHeader(NamedTuple):
    """The entries begin after `lines` lines. A separator of None means any whitespace."""

    lines: int
    modes: int
    separator: str | None
    shape: tuple[int, ...] | None = None
    nnz: int | None = None


class Line(NamedTuple):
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


def content_lines(lines: Iterable[str], first_number: int = 1) -> Iterator[Line]:
    """Skips comments and blank lines. MATLAB's % counts only at the start, so 5% is an error."""
    for number, line in enumerate(lines, first_number):
        text = line.partition("#")[0].strip(_BLANKS)
        if text.strip(_PADDING) and not text.startswith("%"):
            yield Line(number, text.rstrip(",; \t"))


def read_text_header(lines: Iterable[str]) -> TextHeader:
    """Consumes no more lines than it needs."""
    shapes: list[Line] = []
    remaining = content_lines(_scan_comments(lines, shapes))
    first = next(remaining, None)
    if first and first.text.strip('"') == PYTTB_WORD:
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


def _scan_comments(lines: Iterable[str], shapes: list[Line]) -> Iterator[str]:
    """Passes the lines through, and appends to `shapes` the comments that declare a shape.

    Matrix Market is refused here, since its line of sizes would be read as an entry.
    """
    for number, line in enumerate(lines, 1):
        if line.startswith(SHAPE_COMMENT):
            shapes.append(Line(number, line.removeprefix(SHAPE_COMMENT).strip()))
        if line.lower().startswith("%%matrixmarket"):
            advice = "read Matrix Market files with scipy.io.mmread and sparse.from_scipy"
            raise Line(number, line.strip()).error(advice)
        yield line


def _pyttb_header(word: Line, remaining: Iterator[Line]) -> TextHeader:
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


def _sizes(line: Line) -> tuple[int, ...]:
    sizes = _integers(line)
    _require_modes(line, len(sizes))
    with errors_at(f"line {line.number}"):
        require_sizes(sizes)
    return sizes


def _integers(line: Line) -> tuple[int, ...]:
    fields = line.split(line.separator)
    if not all(DIGITS.fullmatch(it) for it in fields):
        raise line.error("the header must have whole numbers here")
    return tuple(map(int, fields))


def _require_modes(line: Line, count: int) -> None:
    if count == 0:
        raise line.error("an entry is indices and a value, between blanks, commas or semicolons")
    with errors_at(f"line {line.number}"):
        require_modes(count)


def _is_column_names(line: Line) -> bool:
    """An entry with a mistyped number must not be mistaken for column names."""
    words = re.split(r'[\s,;"]+', line.text.strip(_PADDING))
    return not _NUMBER.match(words[0][:2]) and not _NUMBER.fullmatch(words[-1])


def _check_column_names(line: Line, entry: Line, columns: int) -> None:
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
