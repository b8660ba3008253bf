"""The arguments and options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.driver.options import Shapes

Model = Annotated[
    Path,
    typer.Argument(
        help="An ONNX model, a graph store (.sqlite3) or a program (.kiln).", show_default=False
    ),
]
File = Annotated[
    Path,
    typer.Argument(
        help="An ONNX, .sqlite3, .kiln, .npz, .tns, .bin or .mrb file; - is standard input.",
        show_default=False,
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", "-i", metavar="FILE", help="The inputs: ALL.npz, or NAME=FILE.npy for each."
    ),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=N",
        help="Set a free size of the made-up inputs, as in batch=8, or by axis, as in image:2=640.",
    ),
]
Seconds = Annotated[float, typer.Option(metavar="S", help="How long to keep running.")]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="cpu, the default; cuda or opencl, perhaps with a device's number, as in cuda:1; "
        "or reference, which is NumPy.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="By default, one for each core that may be used.")
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="fp32|bf16|int8", help="bf16 and int8 make products faster, less exact."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Make random operators repeatable.")]
Cache = Annotated[
    bool, typer.Option(show_default=False, help="The compile cache is used by default.")
]
MachineCode = Annotated[
    bool,
    typer.Option(
        show_default=False,
        help="A file named .kiln has its own code run by default; else its model is compiled.",
    ),
]
PinnedShapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,?,3", help="Pins an input's sizes; ? stays free."),
]
Base = Annotated[
    str | None,
    typer.Option(
        metavar="0|1|per-mode",
        help="Where a text tensor's indices start. By default at 0 if it has a 0, and else at 1; "
        "per-mode decides that for each mode, as SPLATT does.",
    ),
]


def output_file(content: str, *flags: str) -> object:
    return typer.Option(*flags, metavar="FILE", help=f"Write {content}.")


def parse_base(argument: str | None) -> int | str | None:
    return int(argument) if argument in ("0", "1") else argument


def parse_sizes(arguments: list[str] | None) -> dict[str, int]:
    return dict(map(_parse_size, arguments or []))


def _parse_size(argument: str) -> tuple[str, int]:
    name, _, number = map(str.strip, argument.rpartition("="))
    if not name or not number.isdecimal():
        raise tk.OptionError(f"a size is given as NAME=NUMBER, not as {argument!r}")
    return name, int(number)


def parse_shapes(arguments: list[str] | None) -> Shapes | None:
    return dict(map(_parse_shape, arguments)) if arguments else None


def _parse_shape(argument: str) -> tuple[str, list[int | None]]:
    name, _, listed = argument.rpartition("=")
    sizes = [size.strip() for size in listed.split(",")] if listed else []
    if not name or not all(size == "?" or size.isdecimal() for size in sizes):
        raise tk.OptionError(f"a shape is given as NAME=1,?,3, not as {argument!r}")
    return name, [None if size == "?" else int(size) for size in sizes]
