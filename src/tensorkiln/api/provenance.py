"""Telling which compiler made some machine code."""

from __future__ import annotations

import os
from functools import cache

import xxhash

import tensorkiln
from tensorkiln.api.recipe import Recipe
from tensorkiln.formats.container.kiln.programs import Info


@cache
def compiler_fingerprint() -> str:
    """Covers every source file, since a version number stays the same while they are edited."""
    package = os.path.dirname(tensorkiln.__file__)
    # Programs find an array's elements just after Python's object header.
    facts = (tensorkiln.__version__, object.__basicsize__)
    hasher = xxhash.xxh3_128(repr(facts).encode())
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(package) for name in names)
    for path in sorted(path for path in paths if path.endswith(".py")):
        with open(path, "rb", buffering=0) as file:
            hasher.update(file.read())
    return hasher.hexdigest()


def info_of(recipe: Recipe) -> Info:
    maker, options = (tensorkiln.__version__, compiler_fingerprint()), recipe.options
    return Info(*maker, recipe.backend, options.precision, options.seed, recipe.shapes)
