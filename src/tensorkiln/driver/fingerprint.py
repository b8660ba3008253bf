"""Telling which compiler made some machine code."""

from __future__ import annotations

import os
import time
from functools import cache

import xxhash

from tensorkiln import version
from tensorkiln.driver.options import CompileOptions
from tensorkiln.formats.container.kiln.programs import Info


def compiler_fingerprint() -> str:
    """Covers every source file, since a version number stays the same while they are edited.

    If a file changed after this process started, it is unknown which version was imported. The
    fingerprint then matches no other process's.
    """
    changes = [os.stat(path).st_ctime for path in _source_files()]
    if any(version.IMPORTED_AT < change <= time.time() for change in changes):
        return f"changed under {os.getpid()} since {version.IMPORTED_AT}"
    return _hash_of_sources()


def _source_files() -> list[str]:
    tree = os.walk(os.path.dirname(version.__file__))
    return [f"{folder}/{name}" for folder, _, names in tree for name in names if name[-3:] == ".py"]


@cache
def _hash_of_sources() -> str:
    hasher = xxhash.xxh3_128(version.VERSION.encode())
    for path in sorted(_source_files()):
        with open(path, "rb", buffering=0) as file:
            hasher.update(file.read())
    return hasher.hexdigest()


def info_of(options: CompileOptions) -> Info:
    maker = version.VERSION, compiler_fingerprint()
    return Info(*maker, options.backend, options.precision, options.seed, options.shapes)
