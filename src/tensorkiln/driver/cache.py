"""The compile cache: a folder of program files, each named by all that went into it.

An entry is written whole and then renamed, and never changes, so processes need no locks and may
map it. It holds code and weights, so it is private to its user. Whatever goes wrong here costs
only a compile.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.driver.fingerprint import compiler_fingerprint, info_of
from tensorkiln.driver.options import Recipe
from tensorkiln.driver.sources import Model, model_in
from tensorkiln.errors import Error, FormatError, OptionError, UnsupportedError
from tensorkiln.formats.container.content import WORTH_MAPPING
from tensorkiln.formats.container.kiln.programs import (
    Compiled,
    Portable,
    ProgramFile,
    write_program,
)
from tensorkiln.formats.documents import encode
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.readers import map_file
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Interface
from tensorkiln.runtime.storage import is_mapped

DEFAULT_MEBIBYTES = 4096
MAX_ENTRIES = 1000
MAX_MAPPED_BYTES = 2**28  # of weights that `mmap=True` leaves unread, but an entry would copy

_ENTRY_PATTERN = "[0-9a-f]" * 32 + ".kiln"
_ENTRY_MODE, _FOLDER_MODE = 0o600, 0o700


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
    """`read_model` gives the entry's model, if it has one. Most programs never need it."""

    interface: Interface
    compiled: Compiled
    read_model: Callable[[], Model] | None


@dataclass(frozen=True)
class Entry:
    """The place of one compile's result. It is a hit only if the `external` weights match too."""

    path: Path
    recipe: Recipe
    external: ExternalWeights | None
    compiler: str

    @staticmethod
    def of(digest: bytes, recipe: Recipe, external: ExternalWeights | None = None) -> Entry:
        target, compiler = chosen_target(recipe.options.cpu), compiler_fingerprint()
        machine = (target.triple, target.cpu, sorted(target.features))
        key = (digest, recipe.options.precision, recipe.shapes, machine, compiler, _user())
        name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
        return Entry(cache_folder() / f"{name}.kiln", recipe, external, compiler)

    @staticmethod
    def of_graph(graph: Graph, recipe: Recipe) -> Entry | None:
        """None if the graph has a user's operator, whose code the key would not cover."""
        try:
            return Entry.of(encode(graph).digest(), recipe)
        except UnsupportedError:
            return None

    def read(self, defer_model: bool = False) -> Hit | None:
        """With `defer_model`, damage to a large entry's model shows only in `read_model`."""
        try:
            return self._read(defer_model)
        except (Error, OSError):
            return None

    def _read(self, defer_model: bool) -> Hit | None:
        with open(self.path, "rb", opener=_open_plain_file) as opened:
            status = os.fstat(opened.fileno())  # of the very file that is read
            if not _is_own(status) or not _make_private(self.path, status):
                return None
            is_large = status.st_size >= WORTH_MAPPING
            content = map_file(opened) if is_large else opened.read()
        file = ProgramFile(memoryview(content), mmap=True, defer_model=defer_model and is_large)
        if file.info.key != self.path.stem:
            return None
        digests = file.info.external_files
        if digests and not (self.external and self.external.match(digests)):
            return None
        self._mark_used()
        read_model = partial(self._model_in, self.path, file) if file.has_model else None
        return Hit(file.interface, file.compiled(), read_model)

    @staticmethod
    def _model_in(path: Path, file: ProgramFile) -> Model:
        try:
            return model_in(file)
        except FormatError as error:
            with suppress(OSError):
                path.unlink()
            raise error.at(f"the cache's entry {path}", "hint: compile the model again") from None

    def write(self, interface: Interface, compiled: Compiled, model: Portable | None) -> None:
        from tensorkiln.formats.output_files import Draft  # a hit has no need of it

        executable = compiled.code.executable
        mapped = sum(it.nbytes for it in executable.weights.values() if is_mapped(it))
        if executable.weight_bytes > size_limit():
            return
        if self.recipe.mmap and mapped > MAX_MAPPED_BYTES:
            return
        with suppress(Error, OSError):
            digests = self.external.digests() if self.external else ()
            info = info_of(self.recipe)._replace(key=self.path.stem, external_files=digests)
            if info.compiler != self.compiler:
                return
            _make_folder(self.path.parent)
            with Draft(self.path.parent, _ENTRY_MODE) as draft:
                draft.chmod(_ENTRY_MODE)  # whatever the umask has taken
                write_program(draft.file, info, interface, compiled, model)
                draft.rename(self.path)
            self._mark_used()
            trim(size_limit())

    def _mark_used(self) -> None:
        """The file system's own clock is too coarse to order uses that follow closely."""
        with suppress(OSError):
            os.utime(self.path, ns=(time.time_ns(),) * 2)


def entries() -> dict[Path, os.stat_result]:
    """The most recently used first. Other files in the folder are not this user's cache."""
    found = {}
    for path in cache_folder().glob(_ENTRY_PATTERN):
        with suppress(FileNotFoundError):  # another process may be trimming too
            if _is_own(status := path.lstat()):
                found[path] = status
    return dict(sorted(found.items(), key=lambda entry: -entry[1].st_mtime_ns))


def trim(nbytes: int) -> None:
    """Remove the entries that do not fit or cannot be trusted, and make the others private."""
    from tensorkiln.formats.output_files import remove_abandoned_drafts

    for number, (path, status) in enumerate(entries().items()):
        if 0 < status.st_size <= nbytes and number < MAX_ENTRIES and _make_private(path, status):
            nbytes -= status.st_size
        else:
            path.unlink(missing_ok=True)
    remove_abandoned_drafts(cache_folder())


def _user() -> int:
    """Windows has no owners or modes to go by; the user's own folder is private there."""
    return 0 if sys.platform == "win32" else os.geteuid()


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == _user()


def _make_private(path: Path, status: os.stat_result) -> bool:
    """False if it is too late for that, as others could have written the entry."""
    others = 0 if sys.platform == "win32" else status.st_mode & 0o077
    if others & 0o022:
        return False
    if others:
        with suppress(OSError):  # a read-only file system
            path.chmod(_ENTRY_MODE)
    return True


def _open_plain_file(path: str, flags: int) -> int:
    """It follows no link, and waits for no pipe, that another user may have put there."""
    if sys.platform != "win32":
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags)


def _make_folder(folder: Path) -> None:
    """Those that are made are private. One that exists is the user's, and keeps its mode."""
    for missing in reversed([it for it in (folder, *folder.parents) if not it.exists()]):
        missing.mkdir(_FOLDER_MODE, exist_ok=True)
        missing.chmod(_FOLDER_MODE)
