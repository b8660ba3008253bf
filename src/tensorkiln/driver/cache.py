"""The compile cache: a folder of program files, each named by a hash of all that went into it.

An entry is written whole and then renamed, and never changes, so processes need no locks and may
map it. It holds code and weights, so it is private to its user. Whatever goes wrong here costs
only a compile.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.driver.fingerprint import compiler_fingerprint, info_of
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.sources import Source, StoredModel, model_of
from tensorkiln.errors import Error, FormatError, OptionError
from tensorkiln.formats.container.content import WORTH_MAPPING
from tensorkiln.formats.container.kiln.programs import (
    Info,
    Portable,
    ProgramFile,
    StoredVariant,
    kernels_in,
    weights_of,
    write_program,
)
from tensorkiln.formats.readers import map_file, read_into
from tensorkiln.graph.interface import Interface, Undetermined
from tensorkiln.runtime.storage import aligned_bytes, is_mapped

DEFAULT_MEBIBYTES = 16384  # room for a language model of 8 billion weights, in 4 and in 8 bits
MAX_ENTRIES = 1000
MAX_MAPPED_BYTES = 2**28  # with `mmap=True`, a model that maps more weights is not cached

_SLOW_TO_DIGEST = 2**24  # bytes
_SEARCHED_ENTRIES = 32  # for object code that a compile can reuse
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


def is_cached(options: CompileOptions) -> bool:
    """No key could cover a user's passes."""
    return options.cache and options.backend == "cpu" and not options.engine and size_limit() > 0


def is_surely_new(source: Source) -> bool:
    """Whether its length shows that no entry is for it. A miss then need not read it twice."""
    with suppress(OSError):
        return bool(_prefix(source)) and not any(cache_folder().glob(f"{_prefix(source)}*"))
    return False


def _prefix(source: Source) -> str:
    return f"{source.length:08x}" if source.length >= _SLOW_TO_DIGEST else ""


class Hit(NamedTuple):
    """`digest` covers the external weights too. Without `compiled`, there may be `needs`."""

    interface: Interface
    compiled: StoredVariant | None
    model: Source
    digest: bytes
    needs: Undetermined | None


class Entry(NamedTuple):
    """The place of one compile's result. For a hit, the external weights must match too."""

    path: Path
    source: Source
    digest: bytes
    options: CompileOptions
    compiler: str

    @staticmethod
    def of(source: Source, options: CompileOptions) -> Entry | None:
        """None if this compile is not cached."""
        if not (is_cached(options) and (digest := source.digest())):
            return None
        target, compiler = chosen_target(options.cpu), compiler_fingerprint()
        machine = (target.triple, target.cpu, sorted(target.features))
        key = (
            digest,
            options.precision,
            options.shapes,
            options.aliases,
            machine,
            compiler,
            _user(),
        )
        name = (_prefix(source) + xxhash.xxh3_128_hexdigest(ascii(key).encode()))[:32]
        return Entry(cache_folder() / f"{name}.kiln", source, digest, options, compiler)

    def read(self) -> Hit | None:
        with suppress(Error, OSError):
            file = self._open()
            if self._matches(file):
                self._mark_used()
                model = self.source.retained or _CachedModel(self, file)
                info, compiled = file.info, file.compiled() if file.info.target else None
                needs = info.needs and Undetermined(frozenset(info.needs[0]), info.needs[1])
                return Hit(file.interface, compiled, model, self._whole_digest(info), needs)
        return None

    def _open(self) -> ProgramFile:
        content = _content_of(self.path)
        # The model's checksum can wait only if the user's file is there to fall back on.
        defer_model = len(content) >= WORTH_MAPPING and self.source.path is not None
        return ProgramFile(content, mmap=True, defer_model=defer_model)

    def _matches(self, file: ProgramFile) -> bool:
        if file.info.key != self.path.stem or not (file.has_model or self.source.retained):
            return False
        digests, external = file.info.external_files, self.source.external
        return not digests or (external is not None and external.match(digests))

    def write(
        self,
        interface: Interface,
        compiled: StoredVariant | None,
        model: Portable | None,
        needs: Undetermined | None = None,
    ) -> bytes | None:
        """Gives the digest that a hit will, if the entry was written."""
        from tensorkiln.formats.output_files import Draft  # a hit does not need it

        external = self.source.external
        uncompiled = model.document.arrays if model and not compiled else ()
        weights = [*weights_of(compiled), *map(np.asarray, uncompiled)]
        if sum(it.nbytes for it in weights) > size_limit():
            return None
        if (
            self.options.mmap
            and sum(it.nbytes for it in weights if is_mapped(it)) > MAX_MAPPED_BYTES
        ):
            return None
        with suppress(Error, OSError):
            info = info_of(self.options)._replace(
                key=self.path.stem,
                external_files=external.digests() if external else (),
                needs=needs and (tuple(needs.values), needs.shapes),
            )
            is_stale = self.source.path is not None and self.source.digest() != self.digest
            if is_stale or info.compiler != self.compiler:
                return None  # the model's file or the compiler's source was saved to meanwhile
            _make_folder(self.path.parent)
            with Draft(self.path.parent, _ENTRY_MODE) as draft:
                draft.chmod(_ENTRY_MODE)  # whatever the umask has taken
                write_program(draft.file, info, interface, compiled, model)
                draft.rename(self.path)
            self._mark_used()
            trim(size_limit())
            return self._whole_digest(info)
        return None

    def _whole_digest(self, info: Info) -> bytes:
        return xxhash.xxh3_128_digest(self.digest + ascii(info.external_files).encode())

    def _mark_used(self) -> None:
        """The file system's own clock is too coarse to order uses that follow closely."""
        with suppress(OSError):
            os.utime(self.path, ns=(time.time_ns(),) * 2)


class _CachedModel(StoredModel):
    """The model in an entry, which is read when it is first needed. Most programs never need it."""

    def __init__(self, entry: Entry, file: ProgramFile) -> None:
        self._path, self._file, self._digest = entry.path, file, entry.digest
        self._original = entry.source if entry.source.path else None
        self._model: Portable | None = None

    def can_be_specialised(self) -> bool:
        return self._file.is_onnx

    def portable(self) -> Portable:
        self._model = self._model or self._read()
        return self._model

    def _read(self) -> Portable:
        try:
            return self._file.portable()
        except FormatError as error:
            with suppress(OSError):
                self._path.unlink()
            if portable := self._read_original():
                return portable
            place = f"the cache's entry {self._path}"
            raise error.at(place, "hint: compile the model again") from None

    def _read_original(self) -> Portable | None:
        """From the user's file, unless that has changed since the program started."""
        if self._original:
            with suppress(Error):
                model = model_of(self._original.graph())
                if self._original.digest() == self._digest:
                    return model.portable()
        return None


def entries() -> dict[Path, os.stat_result]:
    """The most recently used first. Other files in the folder are not this user's cache."""
    found = {}
    for path in cache_folder().glob(_ENTRY_PATTERN):
        with suppress(FileNotFoundError):  # another process may be trimming too
            if _is_own(status := path.lstat()):
                found[path] = status
    return dict(sorted(found.items(), key=lambda entry: -entry[1].st_mtime_ns))


def recent_kernels() -> Iterator[bytes]:
    """The object code of the latest entries. A changed model or another variant shares much."""
    with suppress(OSError):
        for path in list(entries())[:_SEARCHED_ENTRIES]:
            with suppress(Error, OSError):
                yield kernels_in(_content_of(path))


def _content_of(path: Path) -> memoryview:
    with open(path, "rb", opener=_open_plain_file) as opened:
        status = os.fstat(opened.fileno())  # of the very file that is read
        if not _is_own(status) or not _make_private(path, status):
            raise PermissionError(f"another user could have written {path}")
        if status.st_size >= WORTH_MAPPING:
            return memoryview(map_file(opened))
        read_into(opened, content := aligned_bytes(status.st_size).data)
        return content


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
    """False if other users could already have written the entry."""
    others = 0 if sys.platform == "win32" else status.st_mode & 0o077
    if others & 0o022:
        return False
    if others:
        with suppress(OSError):  # a read-only file system
            path.chmod(_ENTRY_MODE)
    return True


def _open_plain_file(path: str, flags: int) -> int:
    """Follow no link and wait for no pipe, since another user may have put one there."""
    if sys.platform != "win32":
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags)


def _make_folder(folder: Path) -> None:
    """New folders are private. One that exists is the user's, and keeps its mode."""
    for missing in reversed([it for it in (folder, *folder.parents) if not it.exists()]):
        missing.mkdir(_FOLDER_MODE, exist_ok=True)
        missing.chmod(_FOLDER_MODE)
