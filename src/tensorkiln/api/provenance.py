"""Telling which compiler made some machine code."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import llvmlite
import xxhash

import tensorkiln
from tensorkiln.api.recipe import Recipe
from tensorkiln.formats.container.kiln.programs import Info


@cache
def compiler_fingerprint() -> str:
    """Covers every source file, since a version number stays the same while they are edited."""
    package = Path(tensorkiln.__file__).parent
    # Programs find an array's elements just after Python's object header.
    facts = (tensorkiln.__version__, llvmlite.__version__, object.__basicsize__)
    hasher = xxhash.xxh3_128(repr(facts).encode())
    for path in sorted(map(str, package.rglob("*.py"))):
        with open(path, "rb") as file:
            hasher.update(file.read())
    return hasher.hexdigest()


def info_of(recipe: Recipe) -> Info:
    maker, options = (tensorkiln.__version__, compiler_fingerprint()), recipe.options
    return Info(*maker, recipe.backend, options.precision, options.seed, recipe.shapes)
