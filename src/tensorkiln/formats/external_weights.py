"""The files in which an ONNX model keeps weights outside itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import xxhash

from tensorkiln.errors import FormatError
from tensorkiln.formats.input_files import InputFile, digest_of
from tensorkiln.formats.readers import map_file, read_into
from tensorkiln.runtime.storage import allocate_block

Span: TypeAlias = tuple[int, int]  # an offset and a length, in bytes
Digest: TypeAlias = tuple[str, tuple[Span, ...], str]  # a location, spans of it, and their hash


class ExternalWeights:
    """Reads tensors into memory of their own, or with `mmap` leaves them in their files."""

    def __init__(self, model: Path | None, mmap: bool) -> None:
        self._model, self._mmap = model, mmap
        self._files: dict[str, InputFile] = {}
        self._contents: dict[str, memoryview] = {}  # of the files that are mapped or read whole
        self._bytes_copied: dict[str, int] = defaultdict(int)
        self._parts: dict[str, dict[Span, memoryview]] = defaultdict(dict)

    def read(self, location: str, offset: int, nbytes: int) -> memoryview:
        if offset + nbytes > self._file(location).nbytes:
            raise FormatError(f"its file of weights, {location!r}, is cut short")
        parts, span = self._parts[location], (offset, nbytes)
        if span not in parts:
            overlaps = self._bytes_copied[location] + nbytes > self._file(location).nbytes
            if nbytes and (self._mmap or overlaps):  # tensors that share bytes share memory too
                parts[span] = self._content(location)[offset : offset + nbytes]
            else:
                parts[span] = self._copied(location, offset, nbytes)
        return parts[span]

    def digests(self) -> tuple[Digest, ...]:
        """Of the very bytes that were read."""
        digests = []
        for location, parts in self._parts.items():
            hasher = xxhash.xxh3_128()
            for part in parts.values():
                hasher.update(part)
            digests.append((location, tuple(parts), hasher.hexdigest()))
        return tuple(digests)

    def match(self, digests: Iterable[Digest]) -> bool:
        """Whether the files still hold those bytes."""
        for location, spans, expected in digests:
            with self._file(location).opened() as file:
                if digest_of(file, spans).hex() != expected:
                    return False
        return True

    def require_unchanged(self) -> None:
        for file in self._files.values():
            file.require_unchanged()

    def _copied(self, location: str, offset: int, nbytes: int) -> memoryview:
        part = allocate_block(nbytes)
        with self._file(location).opened() as file:
            file.seek(offset)
            read_into(file, part.data)
        self._bytes_copied[location] += nbytes
        return part.data.toreadonly()

    def _content(self, location: str) -> memoryview:
        if location not in self._contents:
            if self._mmap:
                with self._file(location).opened() as file:
                    self._contents[location] = memoryview(map_file(file))
            else:
                self._contents[location] = self._copied(location, 0, self._file(location).nbytes)
        return self._contents[location]

    def _file(self, location: str) -> InputFile:
        if location not in self._files:
            self._files[location] = InputFile(self._path_of(location))
        return self._files[location]

    def _path_of(self, location: str) -> Path:
        """It must lie in the model's folder."""
        if self._model is None:
            raise FormatError(f"its elements are in {location!r}, so load the model by its path")
        try:
            path = (self._model.parent / location).resolve()
            is_file = path.is_file()
        except (OSError, RuntimeError, ValueError) as error:  # the second is for a loop of links
            raise FormatError(f"cannot read its file of weights, {location!r}: {error}") from None
        # Download caches link the model and its weights into one other folder.
        folders = (self._model.parent.resolve(), self._model.resolve().parent)
        if not any(map(path.is_relative_to, folders)):
            raise FormatError(f"its file of weights, {location!r}, is outside the model's folder")
        if not is_file:
            raise FormatError(f"its file of weights, {location!r}, is missing")
        return path
