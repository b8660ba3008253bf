"""Matching and cutting text by regular expressions.

They are RE2's, which differ from Python's in syntax and meaning, and match in linear time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, TypeAlias

from tensorkiln.errors import GraphError, RunError

Cutter: TypeAlias = Callable[[str], list[str]]

# A pattern that matches one character, and perhaps a `+`: a class, an escape, or a literal.
_CHARACTER = re.compile(
    r"(?:\[\^?+(?:[^]\\]|\\.)+\]|\\[dswDSWnrt]|\\[pP](?:\w|\{\w+\})|\\[^\w]|[^\\^$|()[*+?])(\+?)"
)
_GAP = "\ud800"  # no text that RE2 can read has a surrogate


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError as error:
        raise RunError(f"a string is not valid Unicode: {error}") from None


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:
        raise RunError("the pattern cuts a character in two") from None


@lru_cache
def compiled(pattern: str, longest: bool = False) -> Any:
    """RE2's object for the pattern. It reads UTF-8."""
    import re2  # only models with patterns pay for loading it

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest, True, False
    try:
        return re2.compile(utf8(pattern), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise GraphError(f"{pattern!r} is not a valid pattern: {cause}") from None


@lru_cache
def finder(pattern: str, shortest: int) -> Cutter:
    """Gives a text's longest matches from left to right, if they have `shortest` characters."""
    if (form := _CHARACTER.fullmatch(pattern)) and form[1]:
        return _Runs(compiled(pattern), True, shortest).cut
    return partial(_matches, compiled(pattern, longest=True), shortest)


@lru_cache
def splitter(separators: tuple[str, ...], shortest: int) -> Cutter:
    """Cuts a text at each pattern's longest matches in turn. Shorter pieces are dropped."""
    regexes = [compiled(it, longest=True) for it in separators]
    if all(map(_CHARACTER.fullmatch, separators)):
        return _Runs(compiled("|".join(separators)), False, shortest).cut

    def cut(text: str) -> list[str]:
        row = [text]
        for regex in regexes:
            row = [it for piece in row for it in _pieces(regex, utf8(piece)) if len(it) >= shortest]
        return row

    return cut


class _Runs(dict[int, str]):
    """Cuts out the runs of characters that match a pattern, or that do not.

    A call into RE2 costs many times what a token does, so it is asked once for each character. This
    is the table of its answers, for `str.translate`.
    """

    def __init__(self, regex: Any, matching: bool, shortest: int) -> None:
        self._regex, self._matching, self._shortest = regex, matching, shortest
        # `translate` is much faster on ASCII, so an ASCII gap is used if one is not kept.
        self._gap = next((it for it in map(chr, range(128)) if not self._keeps(it)), _GAP)

    def _keeps(self, character: str) -> bool:
        return bool(self._regex.fullmatch(utf8(character))) == self._matching

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, chr(code) if self._keeps(chr(code)) else self._gap)

    def cut(self, text: str) -> list[str]:
        runs, shortest = text.translate(self).split(self._gap), self._shortest
        return [*filter(None, runs)] if shortest == 1 else [r for r in runs if len(r) >= shortest]


def _matches(regex: Any, shortest: int, text: str) -> list[str]:
    data, tokens = utf8(text), []
    matches = regex.finditer(data)
    while match := next(matches, None):
        first, stop = match.span()
        if len(token := _decoded(data[first:stop])) >= shortest:
            tokens.append(token)
        elif first < len(data):  # a longer match may start inside this one
            matches = regex.finditer(data, _next_character(data, first))
    return tokens


def _pieces(regex: Any, data: bytes) -> Iterator[str]:
    """As in ONNX Runtime, an empty match takes the next character for the separator."""
    start = 0
    while start < len(data) and (match := regex.search(data, start)):
        first, stop = match.span()
        yield _decoded(data[start:first])
        start = stop if stop > first else _next_character(data, first)
    yield _decoded(data[start:])


def _next_character(data: bytes, start: int) -> int:
    start += 1
    while start < len(data) and data[start] & 0xC0 == 0x80:  # it continues a character
        start += 1
    return start
