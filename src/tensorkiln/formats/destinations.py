"""Checking the path that a file is about to be saved to."""

from __future__ import annotations

import os
from pathlib import Path

from tensorkiln.errors import OptionError
from tensorkiln.formats.container import KILN_MAGIC, is_named_as_program
from tensorkiln.formats.output_files import output_errors

_SUFFIXES = (".onnx", ".kiln", ".sqlite3", ".npz", ".npy", ".tns")


def destination(path: object, kind: str, suffix: str) -> Path:
    """Any name will do but another format's: saving over `model.onnx` would lose it."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{kind} is saved to a path, not to a {type(path).__name__}")
    given = Path(path).suffix.lower()
    if given != suffix and given in _SUFFIXES:
        raise OptionError(f"{kind} is saved as {suffix}, but {path} has another format's name")
    return Path(path)


def program_destination(given: object) -> Path:
    """Unless it is named .kiln, only a program is replaced: `a.bin` may be the model's weights."""
    path = destination(given, "a program", ".kiln")
    if os.path.isfile(path) and not is_named_as_program(os.path.realpath(path)):
        with output_errors(path), path.open("rb") as file:
            magic = file.read(len(KILN_MAGIC))
        if magic not in (b"", KILN_MAGIC):
            raise OptionError(f"cannot write {path}: it holds something other than a program")
    return path
