"""The arguments that commands share, and the file or program that they stand for."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import tensorkiln as tk
from tensorkiln.api.recipe import Shapes
from tensorkiln.cli.terminal import progress_bar
from tensorkiln.formats.container import KILN_MAGIC, RITE_MAGICS
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.formats.sources import ModelSource

Model = Annotated[Path, typer.Argument(help="An ONNX or .kiln file.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="FILE", help="inputs.npz, or name=file.npy for each."),
]
Backend = Annotated[str | None, typer.Option(help="cpu, the default, or reference.")]
Threads = Annotated[int | None, typer.Option(help="By default, all that the process may use.")]
Precision = Annotated[str | None, typer.Option(help="fp32, or bf16 for matrix products.")]
Seed = Annotated[int | None, typer.Option(help="Makes random operators repeatable.")]
Cache = Annotated[bool, typer.Option(help="Whether to use the compile cache.")]
MachineCode = Annotated[
    bool, typer.Option(help="Whether to run a .kiln file's own code, or to compile its model.")
]


class GivenFile(NamedTuple):
    """The `content` of a pipe, or of standard input as "-", is its bytes."""

    content: Path | bytes
    magic: bytes

    @staticmethod
    def of(path: Path) -> GivenFile:
        source = ModelSource.of(sys.stdin.buffer.read() if str(path) == "-" else path)
        return GivenFile(source.path or source.read(), source.magic())

    @property
    def is_program(self) -> bool:
        return self.magic == KILN_MAGIC

    @property
    def is_bytecode(self) -> bool:
        return self.magic in RITE_MAGICS


def program_of(
    file: GivenFile,
    backend: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    seed: int | None = None,
    cache: bool = True,
    machine_code: bool = True,
) -> tk.Program:
    """A program file is compiled again if a back end or a precision is asked for."""
    if not file.is_program or backend or precision:
        return compiled(file, backend, Choices(precision, seed), cache, threads=threads)
    with progress_bar() as report:
        return tk.load_program(
            file.content,
            threads,
            machine_code=machine_code,
            cache=cache,
            seed=seed,
            progress=report,
        )


class Choices(NamedTuple):
    """Those that a program file keeps."""

    precision: str | None
    seed: int | None
    shapes: Shapes | None = None


def compiled(
    file: GivenFile,
    backend: str | None,
    choices: Choices,
    cache: bool,
    threads: int | None = None,
    cpu: str | None = None,
) -> tk.Program:
    """What is not chosen stays as a program file has it."""
    precision, seed, shapes = choices
    if file.is_program:
        stored = ProgramFile(file.content).info
        precision, shapes = precision or stored.precision, shapes or stored.shapes
        seed = stored.seed if seed is None else seed
    with progress_bar() as report:
        options = (backend or "cpu", threads, shapes, precision or "fp32", cache)
        return tk.compile(file.content, *options, cpu=cpu, seed=seed, progress=report)
