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
class Ragged(TextOp):
    """Gives the parts of all strings as one vector, and how many each string has."""

    total: Symbol
    part_type: ClassVar[DType] = DType.string

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.total,)

    def parts(self, texts: list[str]) -> tuple[Array, Iterable[int]]:
        raise NotImplementedError

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        require_dtype(x, STRINGS, "the input")
        self.parts([])  # which checks the attributes
        return TensorType(self.part_type, (self.total,)), x.with_dtype(DType.int64)

    def reference(self, x: Array) -> Sequence[Array]:
        parts, counts = self.parts(x.ravel().tolist())
        return parts, np.fromiter(counts, np.int64, x.size).reshape(x.shape)

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (len(results[0]),)


def _flattened(rows: list[list[str]]) -> tuple[Array, Iterable[int]]:
    counts = list(map(len, rows))
    return np.fromiter(itertools.chain.from_iterable(rows), object, sum(counts)), counts


@operator
class SplitText(Ragged):
    """Splits at a delimiter, or else at runs of spaces. An empty string has no pieces."""

    delimiter: str = ""
    max_splits: int = -1
    samples = (Sample(_TEXTS, total=Symbol("pieces")),)

    def parts(self, texts: list[str]) -> tuple[Array, Iterable[int]]:
        return _flattened([self._pieces(text) if text else [] for text in texts])

    def _pieces(self, text: str) -> list[str]:
        if self.delimiter:
            return text.split(self.delimiter, self.max_splits)
        words = [*filter(None, text.split(" "))]
        if not 0 <= self.max_splits < len(words):
            return words
        first, start = words[: self.max_splits], 0
        for word in first:
            start = text.index(word, start) + len(word)
        return [*first, text[start:].strip(" ")]


@operator
class Tokenize(Ragged):
    """The tokens are a pattern's matches, or what the separators leave, or else the characters.

    Those with fewer than `shortest` characters are dropped. `marked` puts STX and ETX around each
    string's tokens, unless no string has any.
    """

    pattern: str = ""
    separators: tuple[str, ...] = ()
    shortest: int = 1
    marked: bool = False
    samples = (Sample(_TEXTS, total=Symbol("tokens"), pattern=r"\w+", marked=True),)

    def parts(self, texts: list[str]) -> tuple[Array, Iterable[int]]:
        if self.shortest < 1 or (self.shortest > 1 and not self.pattern and not self.separators):
            raise GraphError(f"the shortest token cannot have {self.shortest} characters")
        cut: patterns.Cutter = list
        if self.separators:
            cut = patterns.splitter(self.separators, self.shortest)
        elif self.pattern:
            cut = patterns.finder(self.pattern, self.shortest)
        rows = list(map(cut, texts))
        if self.marked and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        return _flattened(rows)


@operator
class EncodeText(Ragged):
    """The parts are the bytes of UTF-8."""

    part_type = DType.uint8
    samples = (Sample(_TEXTS, total=Symbol("bytes")),)

    def parts(self, texts: list[str]) -> tuple[Array, Iterable[int]]:
        data = patterns.utf8("".join(texts))
        lengths = map(len, texts) if data.isascii() else map(len, map(str.encode, texts))
        return np.frombuffer(data, np.uint8), lengths
