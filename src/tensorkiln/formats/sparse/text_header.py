"""What the start of a text file says: its separator, its modes, and perhaps its shape."""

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
_NAMES_OF_VALUES = {"value", "values", "val", "vals", "rating", "count", "weight"}
_LONGEST_SHOWN = 60  # characters


class Preamble(NamedTuple):
    """The entries begin after so many `lines`. A separator of None is any run of blanks."""

    lines: int
    modes: int
    separator: str | None
    shape: tuple[int, ...] | None = None
    nnz: int | None = None


class Line(NamedTuple):
    """Its text is without a comment or padding at the end."""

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

    def fault(self, complaint: str) -> FormatError:
        if "\0" in self.text:
            return FormatError(f"line {self.number}: this is not text in UTF-8")
        shown = self.text[:_LONGEST_SHOWN] + "..." * (len(self.text) > _LONGEST_SHOWN)
        return FormatError(f"line {self.number}: {complaint}: {shown!r}")


def meaningful(lines: Iterable[str], first_number: int = 1) -> Iterator[Line]:
    """Without comments and blank lines. MATLAB's % counts only at the start: 5% is no value."""
    for number, line in enumerate(lines, first_number):
        text = line.partition("#")[0].strip(_BLANKS)
        if text.strip(_PADDING) and not text.startswith("%"):
            yield Line(number, text.rstrip(",; \t"))


def read_preamble(lines: Iterable[str]) -> Preamble:
    """Takes no more lines than it needs."""
    shapes: list[Line] = []
    remaining = meaningful(_heeding_comments(lines, shapes))
    first = next(remaining, None)
    if first and first.text.strip('"') == PYTTB_WORD:
        return _pyttb_preamble(first, remaining)
    if shapes:
        shape = _sizes(shapes[0])
        return Preamble(shapes[0].number, len(shape), first and first.separator, shape)
    names = first if first and _is_names(first) else None
    entry = next(remaining, None) if names else first
    if entry is None:
        raise FormatError("it has no entries")
    if names and _is_names(entry):
        raise names.fault("one line of names may come first, and other text must start with #")
    columns = len(entry.split(entry.separator))
    _require_modes(entry, columns - 1)
    if names:
        _require_fitting_names(names, entry, columns)
    return Preamble(entry.number - 1, columns - 1, entry.separator)


def _heeding_comments(lines: Iterable[str], shapes: list[Line]) -> Iterator[str]:
    """Passes the lines on, and notes in `shapes` the comments that give a shape.

    Matrix Market is refused here, as its line of sizes would pass for an entry.
    """
    for number, line in enumerate(lines, 1):
        if line.startswith(SHAPE_COMMENT):
            shapes.append(Line(number, line.removeprefix(SHAPE_COMMENT).strip()))
        if line.lower().startswith("%%matrixmarket"):
            advice = "read Matrix Market files with scipy.io.mmread and sparse.from_scipy"
            raise Line(number, line.strip()).fault(advice)
        yield line


def _pyttb_preamble(word: Line, remaining: Iterator[Line]) -> Preamble:
    try:
        modes, sizes, count = next(remaining), next(remaining), next(remaining)
    except StopIteration:
        raise word.fault("the number of modes, the sizes and nnz must follow") from None
    shape = _sizes(sizes)
    if _whole_numbers(modes) != (len(shape),):
        raise modes.fault(f"line {sizes.number} has the sizes of {len(shape)} modes, not so many")
    nnz, *others = _whole_numbers(count)
    if others:
        raise count.fault("this should be the number of entries alone")
    entry = next(remaining, None)
    return Preamble(count.number, len(shape), entry and entry.separator, shape, nnz)


def _sizes(line: Line) -> tuple[int, ...]:
    sizes = _whole_numbers(line)
    _require_modes(line, len(sizes))
    with errors_at(f"line {line.number}"):
        require_sizes(sizes)
    return sizes


def _whole_numbers(line: Line) -> tuple[int, ...]:
    fields = line.split(line.separator)
    if not all(DIGITS.fullmatch(it) for it in fields):
        raise line.fault("the header must have whole numbers here")
    return tuple(map(int, fields))


def _require_modes(line: Line, count: int) -> None:
    if count == 0:
        raise line.fault("an entry is indices and a value, between blanks, commas or semicolons")
    with errors_at(f"line {line.number}"):
        require_modes(count)


def _is_names(line: Line) -> bool:
    """Whether it names the columns. An entry with a mistyped number must not pass for that."""
    words = re.split(r'[\s,;"]+', line.text.strip(_PADDING))
    return not _NUMBER.match(words[0][:2]) and not _NUMBER.fullmatch(words[-1])


def _require_fitting_names(line: Line, entry: Line, columns: int) -> None:
    """A missing column, or the unnamed row numbers of pandas and R, would change the modes."""
    readings = (line.split(separator) for separator in (",", ";", "\t", None))
    names = next((it for it in readings if len(it) == columns), line.split(entry.separator))
    if len(names) != columns:
        counts = f"line {line.number} names {len(names)} columns, and this has {columns}"
        raise entry.fault(f"{counts} (a title must start with #)")
    if not names[0]:
        raise line.fault("the first column has no name; if it numbers the rows, leave it out")
    has_values = [name.lower() in _NAMES_OF_VALUES for name in names]
    if any(has_values) and not has_values[-1]:
        raise line.fault("the values must be the last column")
