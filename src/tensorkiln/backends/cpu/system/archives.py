"""A program's object code: an object file for each function, each preceded by its length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

_LENGTH_BYTES = 8


def archive(files: Iterable[bytes]) -> bytes:
    return b"".join(len(file).to_bytes(_LENGTH_BYTES, "little") + file for file in files)


def members(code: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(code):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(code[end:start], "little")
        yield code[start:end]
