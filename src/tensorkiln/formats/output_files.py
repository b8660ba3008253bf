"""Writing a file whole or not at all.

The content goes into a draft beside the file, which is then renamed over it. A writer holds a lock
on its draft, so one without a lock was left by a killed process, and the next writer removes it.
"""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensorkiln.errors import OptionError
from tensorkiln.formats.overwrite_guard import note_output

if sys.platform != "win32":
    import fcntl

PRIVATE_MODE = 0o600

_DRAFT_NAME = re.compile(r"\.tensorkiln-[0-9a-f]{16}\.draft")
_DESCRIPTORS = "/proc/self/fd"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A user's output file. Links are followed, and an old file's permissions are kept."""
    with output_errors(path):
        target = output_target(path)
        old = target.stat() if target.exists() else None
        with Draft(target.parent, PRIVATE_MODE if old else 0o666) as draft:
            yield draft.file
            if old:
                draft.take_permissions(old)
            draft.sync()
            draft.rename(target)
        sync_folder(target.parent)


def output_target(path: Path) -> Path:
    """The regular file that an output's path leads to, which need not exist yet."""
    if "\0" in str(path):
        raise OptionError(f"cannot write {str(path)!r}: a path cannot hold a null character")
    if path.exists() and not path.is_file():
        raise OptionError(f"cannot write {path}: it is not a regular file")
    note_output(path)
    return Path(os.path.realpath(path))


@contextmanager
def output_errors(path: Path, *others: type[Exception]) -> Iterator[None]:
    """The system's errors, and these `others`, become "cannot write" with the file's name."""
    caught: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except caught as error:
        reason = getattr(error, "strerror", None) or error
        raise OptionError(f"cannot write {path}: {reason}") from None


class Draft:
    """A new file in a folder, which is gone at the end of its `with` unless it was renamed.

    On Linux it has no name until then, unless it is `named`, so even a kill leaves nothing.
    """

    def __init__(self, folder: Path, mode: int, named: bool = False) -> None:
        remove_abandoned_drafts(folder)
        self.path = folder / f".tensorkiln-{os.urandom(8).hex()}.draft"
        nameless = None if named else _open_nameless(folder, mode)
        self._is_named = nameless is None
        self.file = open(_create(self.path, mode) if nameless is None else nameless, "wb")  # noqa: SIM115

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # on a full disk, closing fails again to flush
            self.file.close()
        self.path.unlink(missing_ok=True)

    def chmod(self, mode: int) -> None:
        os.chmod(self.path if self._is_named else self.file.fileno(), mode)

    def take_permissions(self, old: os.stat_result) -> None:
        """Only root may give a file away, but a group's member may keep its group."""
        if sys.platform != "win32":
            for owner in (-1, old.st_uid):
                with suppress(OSError):
                    os.fchown(self.file.fileno(), owner, old.st_gid)
        self.chmod(stat.S_IMODE(old.st_mode))

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def rename(self, target: Path) -> None:
        self._finish()
        self.path.replace(target)

    def rename_unless_taken(self, target: Path) -> bool:
        """False if another process has made the target meanwhile."""
        self._finish()
        try:
            os.link(self.path, target)
        except OSError:  # also where the file system has no links
            if target.exists():
                return False
            self.path.replace(target)
        return True

    def _finish(self) -> None:
        self.file.flush()
        if not self._is_named:
            descriptor = self.file.fileno()  # with a `dir_fd`, Python has the link followed
            os.link(f"{_DESCRIPTORS}/{descriptor}", self.path, src_dir_fd=descriptor)
        if sys.platform == "win32":  # which cannot rename an open file
            self.file.close()


def _open_nameless(folder: Path, mode: int) -> int | None:
    """None where the system or the file system has no such files."""
    if sys.platform == "linux" and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
            _lock(descriptor)
            return descriptor
    return None


def _create(path: Path, mode: int) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    while True:
        descriptor = os.open(path, flags, mode)
        _lock(descriptor)
        if path.exists():  # until it was locked, another writer could take it for abandoned
            return descriptor
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    """Windows needs none, as it cannot remove an open file. Without locks, no draft is removed."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def remove_abandoned_drafts(folder: Path) -> None:
    with suppress(OSError):
        for name in filter(_DRAFT_NAME.fullmatch, os.listdir(folder)):
            with suppress(OSError):  # it is in use, or another user's
                _remove_unless_locked(folder / name)


def _remove_unless_locked(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Makes a new name last through a power cut, on the systems that let a folder be synced."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
