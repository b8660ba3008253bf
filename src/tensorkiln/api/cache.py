"""The compile cache: a folder of program files, each named by all that went into it.

Entries are written whole and then renamed, so processes need no locks. Whatever goes wrong
here costs only a compile.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from tensorkiln.api.provenance import compiler_fingerprint, info_of
from tensorkiln.api.recipe import Recipe
from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.errors import Error, OptionError, UnsupportedError
from tensorkiln.formats.container.kiln.programs import Compiled, ProgramFile, write_program
from tensorkiln.formats.documents import encode
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Interface
from tensorkiln.runtime.storage import is_mapped

DEFAULT_MEBIBYTES = 4096
MAX_ENTRIES = 1000
MAX_MAPPED_BYTES = 2**28  # of weights that a compile need not even read, but an entry would copy

_ENTRY_PATTERN = "[0-9a-f]" * 32 + ".kiln"
_ABANDONED_AFTER = 3600  # seconds


def cache_folder() -> Path:
    if named := os.environ.get("TENSORKILN_CACHE"):
        return Path(os.path.expanduser(named))
    import platformdirs

    return platformdirs.user_cache_path("tensorkiln")


def size_limit() -> int:
    """In bytes."""
    given = os.environ.get("TENSORKILN_CACHE_MIB", "").strip() or str(DEFAULT_MEBIBYTES)
    if not given.isdecimal():
        raise OptionError(f"TENSORKILN_CACHE_MIB must be a whole number of MiB, not {given!r}")
    return int(given) * 2**20


def is_cached(recipe: Recipe) -> bool:
    """Nothing tells whether a user's passes are the same as before."""
    return recipe.cache and recipe.backend == "cpu" and not recipe.engine and size_limit() > 0


class Hit(NamedTuple):
    interface: Interface
    compiled: Compiled


@dataclass(frozen=True)
class Entry:
    """The place of one compile's result. `source` is where to find its files of weights."""

    path: Path
    recipe: Recipe
    source: ModelSource | None
    compiler: str

    @staticmethod
    def of(digest: bytes, recipe: Recipe, source: ModelSource | None = None) -> Entry:
        target, compiler = chosen_target(recipe.options.cpu), compiler_fingerprint()
        machine = (target.triple, target.cpu, sorted(target.features))
        key = (digest, recipe.options.precision, recipe.shapes, machine, compiler)
        name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
        return Entry(cache_folder() / f"{name}.kiln", recipe, source, compiler)

    @staticmethod
    def of_graph(graph: Graph, recipe: Recipe) -> Entry | None:
        """None if the graph has a user's operator, whose code the key would not cover."""
        try:
            return Entry.of(encode(graph).digest(), recipe)
        except UnsupportedError:
            return None

    def read(self) -> Hit | None:
        try:
            return self._read()
        except (Error, OSError):
            return None

    def _read(self) -> Hit | None:
        # An entry is code, so one that another user put there is not run.
        if hasattr(os, "geteuid") and self.path.stat().st_uid not in (0, os.geteuid()):
            return None
        file = ProgramFile(self.path)
        if file.info.key != self.path.stem:
            return None
        for location, digest in file.info.external_files:
            assert self.source is not None
            if self.source.external_file(location).digest().hex() != digest:
                return None
        with suppress(OSError):
            os.utime(self.path)
        return Hit(file.interface, file.compiled())

    def write(self, interface: Interface, compiled: Compiled) -> None:
        from tensorkiln.formats.writing import replacing  # a hit has no need of it

        executable = compiled.code.executable
        mapped = sum(it.nbytes for it in executable.weights.values() if is_mapped(it))
        if executable.weight_bytes > size_limit() or mapped > MAX_MAPPED_BYTES:
            return
        with suppress(Error, OSError):
            files = self.source.external_files if self.source else {}
            digests = tuple((name, file.digest().hex()) for name, file in files.items())
            info = info_of(self.recipe)._replace(key=self.path.stem, external_files=digests)
            if info.compiler != self.compiler:
                return
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(self.path, sync=False) as file:
                write_program(file, info, interface, compiled, portable=None)
            trim(size_limit())


def entries() -> dict[Path, os.stat_result]:
    """The most recently used first. Other files in the folder are not the cache's."""
    found = {}
    for path in cache_folder().glob(_ENTRY_PATTERN):
        with suppress(FileNotFoundError):  # another process may be trimming too
            found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda entry: -entry[1].st_mtime_ns))


def trim(nbytes: int) -> None:
    """Remove the entries that do not fit, and drafts that a killed process left behind."""
    from tensorkiln.formats.writing import DRAFT_PREFIX

    for number, (path, status) in enumerate(entries().items()):
        if 0 < status.st_size <= nbytes and number < MAX_ENTRIES:
            nbytes -= status.st_size
        else:
            path.unlink(missing_ok=True)
    for draft in cache_folder().glob(f"{DRAFT_PREFIX}*/{_ENTRY_PATTERN}"):
        with suppress(FileNotFoundError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                draft.unlink()
                draft.parent.rmdir()
