"""Operators that read or make the text of strings. They run in Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from tensorkiln.errors import GraphError
from tensorkiln.graph import Symbol, TensorType
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards, broadcast_shapes
from tensorkiln.operators import numerals, patterns
from tensorkiln.operators.base import Sample, common_dtype, operator, require_dtype
from tensorkiln.operators.strings import STRINGS, TextOp
from tensorkiln.tensor.dtypes import ANY, Array, DType

Alphabet: TypeAlias = Literal["unicode", "turkic", "ascii"]

_TEXTS = np.array([["Déjà vu, 12", ""], [" a  b", "ß"]], object)
_START, _END = "\x02", "\x03"


class _Mapping(TextOp):
    """Applies a function to each element."""

    reads: ClassVar[frozenset[DType]] = STRINGS

    @property
    def gives(self) -> DType:
        return DType.string

    def function(self) -> Callable[[Any], object]:
        """Raises if the attributes are invalid."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        require_dtype(x, self.reads, "the input")
        self.function()
        return x.with_dtype(self.gives)

    def reference(self, x: Array) -> Array:
        results = map(self.function(), x.ravel().tolist())
        return np.fromiter(results, self.gives.numpy, x.size).reshape(x.shape)


@operator
class FormatNumbers(_Mapping):
    """Integers in full, and floats to 8 digits; or else with so many `decimals`."""

    decimals: int | None = None
    reads = ANY
    samples = (Sample((2, 3)),)

    def function(self) -> Callable[[Any], object]:
        return numerals.formatted if self.decimals is None else f"{{:.{self.decimals:d}f}}".format


@operator
class ParseNumbers(_Mapping):
    """The number that each string starts with, as float64, int64 or uint64."""

    to: DType
    samples = (Sample(np.array([" -1.5e3", "7 up"], object), to=DType.float64),)

    @property
    def gives(self) -> DType:
        return self.to

    def function(self) -> Callable[[Any], object]:
        return numerals.parser(self.to)


@operator
class ChangeCase(_Mapping):
    """Maps each character to one character, as C's `towlower` and `towupper` do."""

    upper: bool
    alphabet: Alphabet = "unicode"
    samples = (Sample(_TEXTS, upper=True), Sample(_TEXTS, upper=False, alphabet="ascii"))

    def function(self) -> Callable[[Any], object]:
        return self._changed

    def _changed(self, text: str) -> str:
        if text.isascii() and self.alphabet != "turkic":
            return text.upper() if self.upper else text.lower()
        return text.translate(_case_table(self.upper, self.alphabet))


@cache
def _case_table(upper: bool, alphabet: Alphabet) -> dict[int, str]:
    """Python's own mappings may give several characters, and depend on their neighbours."""
    table = {}
    for code in range(128 if alphabet == "ascii" else 0x20000):  # no later character has a case
        old = chr(code)
        if (new := old.upper() if upper else old.lower()[0]) != old:
            table[code] = next(it for it in (new, old.title(), old) if len(it) == 1)
    if alphabet == "turkic":
        table |= {ord("i"): "\u0130"} if upper else {ord("I"): "\u0131"}
    return table


@operator
class FullMatch(_Mapping):
    """Whether the whole string matches a pattern of RE2's."""

    pattern: str
    samples = (Sample(_TEXTS, pattern=r"\pL*"),)

    @property
    def gives(self) -> DType:
        return DType.bool

    def function(self) -> Callable[[Any], object]:
        regex = patterns.compiled(self.pattern)
        return cache(lambda text: regex.fullmatch(patterns.utf8(text)) is not None)


@operator
class JoinText(TextOp):
    """`a + b`, with broadcasting."""

    samples = (Sample(_TEXTS, np.array(["!"], object)),)

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require_dtype(a, STRINGS, "the input")
        return TensorType(common_dtype(a, b), broadcast_shapes(a.shape, b.shape))

    def guards(self, a: TensorType, b: TensorType) -> Iterable[Guard]:
        return broadcast_guards([a.shape, b.shape], broadcast_shapes(a.shape, b.shape))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b, object)


@dataclass(frozen=True)
class _Cutting(TextOp):
    """Gives each string's pieces along a new last axis, padded to the most; and their counts."""

    width: Symbol
    padding: str

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.width,)

    def pieces(self, texts: list[str]) -> list[list[str]]:
        raise NotImplementedError

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        require_dtype(x, STRINGS, "the input")
        self.pieces([])  # which checks the attributes
        return x.with_shape((*x.shape, self.width)), x.with_dtype(DType.int64)

    def reference(self, x: Array) -> Sequence[Array]:
        rows = self.pieces(x.ravel().tolist())
        counts = list(map(len, rows))
        width = max(counts, default=0)
        padded = (row + [self.padding] * (width - len(row)) for row in rows)
        pieces = np.fromiter(itertools.chain.from_iterable(padded), object, x.size * width)
        return pieces.reshape(*x.shape, width), np.array(counts, np.int64).reshape(x.shape)

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (results[0].shape[-1],)


@operator
class SplitText(_Cutting):
    """Splits at a delimiter, or else at runs of spaces. An empty string has no pieces."""

    delimiter: str = ""
    max_splits: int = -1
    samples = (Sample(_TEXTS, width=Symbol("pieces"), padding=""),)

    def pieces(self, texts: list[str]) -> list[list[str]]:
        if self.delimiter:
            return [text.split(self.delimiter, self.max_splits) if text else [] for text in texts]
        return list(map(self._words, texts))

    def _words(self, text: str) -> list[str]:
        words = [*filter(None, text.split(" "))]
        if not 0 <= self.max_splits < len(words):
            return words
        first, start = words[: self.max_splits], 0
        for word in first:
            start = text.index(word, start) + len(word)
        return [*first, text[start:].strip(" ")]


@operator
class Tokenize(_Cutting):
    """The tokens are a pattern's matches, or what the separators leave, or else the characters.

    Those with fewer than `shortest` characters are dropped. `marked` puts STX and ETX around each
    string's tokens, unless no string has any.
    """

    pattern: str = ""
    separators: tuple[str, ...] = ()
    shortest: int = 1
    marked: bool = False
    samples = (Sample(_TEXTS, width=Symbol("tokens"), padding="#", pattern=r"\w+", marked=True),)

    def pieces(self, texts: list[str]) -> list[list[str]]:
        if self.shortest < 1 or (self.shortest > 1 and not self.pattern and not self.separators):
            raise GraphError(f"the shortest token cannot have {self.shortest} characters")
        if self.separators:
            rows = [[text] for text in texts]
            for split in (patterns.splitter(it, self.shortest) for it in self.separators):
                rows = [[part for piece in row for part in split(piece)] for row in rows]
        else:
            cut: patterns.Cutter = list
            cut = patterns.finder(self.pattern, self.shortest) if self.pattern else cut
            rows = list(map(cut, texts))
        return [[_START, *row, _END] for row in rows] if self.marked and any(rows) else rows


@operator
class EncodeText(TextOp):
    """All strings in UTF-8, as one vector of little-endian words; and their lengths in bytes.

    Each is followed by one to four zeros, which fill its last word.
    """

    words: Symbol
    samples = (Sample(_TEXTS, words=Symbol("words")),)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.words,)

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        require_dtype(x, STRINGS, "the input")
        return TensorType(DType.uint32, (self.words,)), x.with_dtype(DType.int64)

    def reference(self, x: Array) -> Sequence[Array]:
        encoded = list(map(patterns.utf8, x.ravel().tolist()))
        words = b"".join([data + bytes(4 - len(data) % 4) for data in encoded])
        lengths = np.fromiter(map(len, encoded), np.int64, x.size)
        return np.frombuffer(words, "<u4"), lengths.reshape(x.shape)

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (len(results[0]),)
