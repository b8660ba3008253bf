"""The file that a command is given, and the program that it stands for."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tensorkiln as tk
from tensorkiln.cli.terminal import progress_bar
from tensorkiln.driver.options import Shapes
from tensorkiln.formats.container import KILN_MAGIC, RITE_MAGICS, is_named_as_program
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.overwrite_guard import note_input
from tensorkiln.formats.readers import file_errors
from tensorkiln.formats.sources import SQLITE_MAGIC, magic_of


def read_standard_input() -> bytes:
    if sys.stdin is None:
        raise tk.FormatError("cannot read standard input: it is closed")
    with suppress(OSError):
        note_input(os.fstat(sys.stdin.fileno()))  # the shell may have opened a file for it
    with file_errors("standard input"):
        return sys.stdin.buffer.read()


class GivenFile(NamedTuple):
    """A file from the command line, and its first bytes, which tell what kind it is.

    The `content` of a pipe, or of standard input as "-", is its bytes.
    """

    content: Path | bytes
    head: bytes
    name: str

    @staticmethod
    def of(path: Path) -> GivenFile:
        file = InputFile(read_standard_input() if str(path) == "-" else path)
        return GivenFile(file.content, magic_of(file), str(path))

    @property
    def is_program(self) -> bool:
        return self.head.startswith(KILN_MAGIC)

    @property
    def is_bytecode(self) -> bool:
        return self.head.startswith(RITE_MAGICS)

    @property
    def is_database(self) -> bool:
        return self.head.startswith(SQLITE_MAGIC)


def program_of(
    file: GivenFile,
    backend: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    *,
    seed: int | None = None,
    cache: bool = True,
    machine_code: bool = True,
) -> tk.Program:
    """A program file is loaded as it is, unless a back end or a precision is asked for.

    Its code is run only if the user has named it .kiln, since nobody expects code in a model.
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
    file: GivenFile,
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
