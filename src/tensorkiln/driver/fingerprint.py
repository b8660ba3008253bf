"""Telling which compiler made some machine code."""

from __future__ import annotations

import os
import time
from contextlib import suppress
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
    files = {path: os.stat(path) for path in _source_files(os.path.dirname(version.__file__))}
    if any(version.IMPORTED_AT < it.st_ctime <= time.time() for it in files.values()):
        return f"changed under {os.getpid()} since {version.IMPORTED_AT}"
    return _hash_of_sources(tuple((path, it.st_size) for path, it in files.items()))


def _source_files(folder: str) -> list[str]:
    paths = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                paths.append(entry.path)
            elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
                paths += _source_files(entry.path)
    return paths


@cache
def _hash_of_sources(sizes: tuple[tuple[str, int], ...]) -> str:
    hasher = xxhash.xxh3_128(version.VERSION.encode())
    for path, nbytes in sorted(sizes):  # Python's file objects would nearly double the time
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            hasher.update(os.read(descriptor, nbytes))
        finally:
            os.close(descriptor)
    return hasher.hexdigest()


def info_of(options: CompileOptions) -> Info:
    maker = version.VERSION, compiler_fingerprint()
    return Info(*maker, options.backend, options.precision, options.seed, options.shapes)
