"""A program's object code: an object file for each function, under a key that its source gives."""

from __future__ import annotations

import struct
from collections.abc import Mapping

_HEAD = struct.Struct("<16sQ")  # the key, and the file's length


def archive(files: Mapping[bytes, bytes]) -> bytes:
    return b"".join(_HEAD.pack(key, len(file)) + file for key, file in files.items())


def members(code: bytes) -> dict[bytes, bytes]:
    files, end = {}, 0
    while end + _HEAD.size <= len(code):
        key, length = _HEAD.unpack_from(code, end)
        end += _HEAD.size + length
        files[key] = code[end - length : end]
    return files
