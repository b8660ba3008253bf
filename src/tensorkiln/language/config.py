"""A model's hyperparameters, which are checked as they are read."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import file_errors

_MAX_COUNT = 2**31 - 1
_MIN_NUMBER, _MAX_NUMBER = 1e-15, 1e15  # so that a product of two stays within float32


class Config(dict[str, Any]):
    """A key whose value is None counts as absent. Without a default, a key is required."""

    def __missing__(self, key: str) -> NoReturn:
        raise FormatError(f"its configuration has no {key}")

    def count(self, key: str, default: int | None = None) -> int:
        value = self._value(key, default)
        if type(value) is not int or not 0 < value <= _MAX_COUNT:
            self._reject(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not _MIN_NUMBER <= value <= _MAX_NUMBER:
            self._reject(key, f"a number from {_MIN_NUMBER} to {_MAX_NUMBER:g}")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._value(key, default), str):
            self._reject(key, "a string")
        return value

    def flag(self, key: str) -> bool | None:
        if not isinstance(value := self.get(key), bool | None):
            self._reject(key, "true or false")
        return value

    def section(self, key: str) -> Config:
        if not isinstance(value := self._value(key, {}), dict):
            self._reject(key, "an object")
        return Config(value)

    def require(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the result. It may be absent."""
        if (value := self.get(key)) is not None and value not in supported:
            raise UnsupportedError(f"{key} = {reprlib.repr(value)} is not supported")

    def _value(self, key: str, default: object) -> Any:
        return self[key] if default is None or self.get(key) is not None else default

    def _reject(self, key: str, wanted: str) -> NoReturn:
        raise FormatError(f"its {key} must be {wanted}, not {reprlib.repr(self.get(key))}")


def read_json(path: Path) -> Config:
    with file_errors("it", ValueError, RecursionError):
        content = json.loads(InputFile(path).read())
    if not isinstance(content, dict):
        raise FormatError("it holds no JSON object")
    return Config(content)


def require_known(role: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        choices = ", ".join(known)
        raise UnsupportedError(f"{role} is {name!r:.80}, which is none of the supported: {choices}")
