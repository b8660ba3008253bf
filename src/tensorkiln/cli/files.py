"""Opening the files that the command line names: inputs, outputs, and models as programs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import tensorkiln as tk
from tensorkiln.cli.terminal import progress_bar
from tensorkiln.driver.options import Shapes
from tensorkiln.formats.container import KILN_MAGIC, is_named_as_program
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.output_files import replacing
from tensorkiln.formats.overwrite_guard import note_input
from tensorkiln.formats.readers import file_errors
from tensorkiln.formats.sqlite_files import SQLITE_MAGIC, magic_of


def read_standard_input() -> bytes:
    if sys.stdin is None:
        raise tk.FormatError("cannot read standard input: it is closed")
    with suppress(OSError):
        note_input(os.fstat(sys.stdin.fileno()))  # it may be redirected from a file
    with file_errors("standard input"):
        return sys.stdin.buffer.read()


class FileArgument(NamedTuple):
    """A file from the command line, and its first bytes, which identify its format.

    `content` is its path, or its bytes if it is a pipe or standard input ("-").
    """

    content: Path | bytes
    head: bytes
    name: str

    @staticmethod
    def open(path: Path) -> FileArgument:
        file = InputFile(read_standard_input() if str(path) == "-" else path)
        return FileArgument(file.content, magic_of(file), str(path))

    @property
    def is_program(self) -> bool:
        return self.head.startswith(KILN_MAGIC)

    @property
    def is_database(self) -> bool:
        return self.head.startswith(SQLITE_MAGIC)


@contextmanager
def open_outputs(*paths: Path | None) -> Iterator[list[BinaryIO | None]]:
    """Open the outputs before the work, so that a bad path fails early. An error discards them."""
    with ExitStack() as stack:
        yield [stack.enter_context(replacing(path)) if path else None for path in paths]


def open_program(
    file: FileArgument,
    backend: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    *,
    seed: int | None = None,
    cache: bool = True,
    machine_code: bool = True,
) -> tk.Program:
    """Compile a model, or load a program file if no back end or precision is requested.

    A file's machine code runs only if its name ends in .kiln: nobody expects code in a model.
    """
    if not file.is_program or backend or precision:
        return compile_file(file, backend, threads, precision, seed=seed, cache=cache)
    with progress_bar() as report:
        return tk.load_program(
            file.content,
            threads,
            machine_code=machine_code and is_named_as_program(file.name),
            cache=cache,
            seed=seed,
            progress=report,
        )


def compile_file(
    file: FileArgument,
    backend: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    *,
    seed: int | None,
    cache: bool,
    shapes: Shapes | None = None,
    cpu: str | None = None,
) -> tk.Program:
    """A program file keeps its own precision, seed and shapes unless others are given."""
    source = ProgramFile(file.content) if file.is_program else file.content
    if isinstance(source, ProgramFile):
        precision = precision or source.info.precision
        shapes = shapes or source.info.shapes
        seed = source.info.seed if seed is None else seed
    with progress_bar() as report:
        return tk.compile(
            source,
            backend or "cpu",
            threads,
            shapes,
            precision or "fp32",
            cache,
            cpu=cpu,
            seed=seed,
            progress=report,
        )
