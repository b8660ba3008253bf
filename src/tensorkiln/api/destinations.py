"""Checking the path that a file is about to be saved to."""

from __future__ import annotations

import os
from pathlib import Path

from tensorkiln.errors import OptionError

_SUFFIXES = (".onnx", ".kiln", ".sqlite3", ".npz", ".npy", ".tns")


def destination(path: object, kind: str, suffix: str) -> Path:
    """Any name will do but another format's: saving over `model.onnx` would lose it."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{kind} is saved to a path, not to a {type(path).__name__}")
    given = Path(path).suffix.lower()
    if given != suffix and given in _SUFFIXES:
        raise OptionError(f"{kind} is saved as {suffix}, but {path} has another format's name")
    return Path(path)
