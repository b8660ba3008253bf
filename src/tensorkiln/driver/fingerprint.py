"""Telling which compiler made some machine code."""

from __future__ import annotations

import os
import time
from functools import cache

import xxhash

import tensorkiln
from tensorkiln.driver.options import Recipe
from tensorkiln.formats.container.kiln.programs import Info


def compiler_fingerprint() -> str:
    """Covers every source file, since a version number stays the same while they are edited.

    Once one has changed under a running process, nothing tells which code that runs. Its
    fingerprint then matches no other process's.
    """
    changes = [os.stat(path).st_ctime for path in _source_files()]
    if any(tensorkiln._IMPORTED_AT < change <= time.time() for change in changes):
        return f"changed under {os.getpid()} since {tensorkiln._IMPORTED_AT}"
    return _hash_of_sources()


def _source_files() -> list[str]:
    tree = os.walk(os.path.dirname(tensorkiln.__file__))
    return [f"{folder}/{name}" for folder, _, names in tree for name in names if name[-3:] == ".py"]


@cache
def _hash_of_sources() -> str:
    hasher = xxhash.xxh3_128(tensorkiln.__version__.encode())
    for path in sorted(_source_files()):
        with open(path, "rb", buffering=0) as file:
            hasher.update(file.read())
    return hasher.hexdigest()


def info_of(recipe: Recipe) -> Info:
    maker, options = (tensorkiln.__version__, compiler_fingerprint()), recipe.options
    return Info(*maker, recipe.backend, options.precision, options.seed, recipe.shapes)
