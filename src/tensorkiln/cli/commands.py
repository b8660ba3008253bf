"""The commands and their options."""

from __future__ import annotations

import json
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.api.loading import Source
from tensorkiln.cli.arrays import read_inputs, replacing, write_outputs
from tensorkiln.cli.summary import show_summary, summarise
from tensorkiln.cli.terminal import duration, progress_bar, say, show_table
from tensorkiln.cli.timing import made_up_inputs, parse_sizes, time_runs
from tensorkiln.graph import TensorType
from tensorkiln.tensor.dtypes import Array

_DEMO_TOLERANCE = 1e-4
_DEMO_SECONDS = 0.3

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[Path, typer.Argument(help="An ONNX file.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="FILE", help="inputs.npz, or name=file.npy for each."),
]
Backend = Annotated[str, typer.Option(help="cpu or reference.")]
Threads = Annotated[int | None, typer.Option(help="By default, all that the process may use.")]
Precision = Annotated[str, typer.Option(help="fp32, or bf16 for matrix products.")]


def main() -> None:
    try:
        app(prog_name="tensorkiln")
    except tk.Error as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1)
    except MemoryError as error:
        say(f"error: there is not enough memory: {error}", stderr=True)
        sys.exit(1)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"tensorkiln {tk.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile ONNX models to native code, and run them."""


@app.command()
def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file.")] = None,
    backend: Backend = "cpu",
    threads: Threads = None,
    precision: Precision = "fp32",
    seed: Annotated[int | None, typer.Option(help="Makes random operators repeatable.")] = None,
) -> None:
    """Run a model once."""
    arrays = read_inputs(inputs or [])
    with replacing(output) if output else nullcontext() as draft:
        program, _ = _compile(model, backend, threads, precision, seed)
        outputs = program.run(arrays)
        if draft:
            write_outputs(draft, outputs)
    rows = [(name, TensorType.of(array), _preview(array)) for name, array in outputs.items()]
    show_table(("output", "type", "elements"), rows)


@app.command()
def inspect(
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print every node instead.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Print the kernels instead.")] = False,
) -> None:
    """Show a model's inputs, outputs and operators."""
    if as_json + graph + steps > 1:
        raise tk.OptionError("give only one of --json, --graph and --steps")
    if steps:
        say(str(_compile(model)[0].explain()))
    elif graph:
        say(str(tk.load(model)))
    elif as_json:
        typer.echo(json.dumps(summarise(tk.load(model)), indent=2))
    else:
        show_summary(tk.load(model))


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", metavar="NAME=N", help="A free size of made-up inputs; else 1."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep running.")] = 2.0,
    backend: Backend = "cpu",
    threads: Threads = None,
    precision: Precision = "fp32",
) -> None:
    """Time a model. Inputs that are not given are made up."""
    arrays, chosen = read_inputs(inputs or []), parse_sizes(sizes or [])
    program, compile_seconds = _compile(model, backend, threads, precision)
    missing = [declared for declared in program.interface.inputs if declared.name not in arrays]
    arrays |= made_up_inputs(missing, chosen)
    first, *times = time_runs(program, arrays, seconds)
    explanation = program.explain()
    rows = [
        *((f"input {name}", TensorType.of(array)) for name, array in arrays.items()),
        ("back end", f"{explanation.backend} ({explanation.target})"),
        ("steps", f"{len(explanation.steps)}, of which {len(explanation.fallbacks)} in NumPy"),
        ("compile", duration(compile_seconds)),
        ("first run", duration(first)),
        (f"median of {len(times)} runs", duration(statistics.median(times))),
        ("fastest run", duration(min(times))),
    ]
    show_table(("", ""), rows)


@app.command()
def demo(threads: Threads = None) -> None:
    """Compile a small built-in model, check it against the reference, and time both."""
    from tensorkiln.cli.demonstration import classifier  # onnx is slow to import

    model, inputs = classifier()
    native, compile_seconds = _compile(model, "cpu", threads)
    reference = tk.compile(model, "reference")
    (got,), (expected,) = native.run(inputs).values(), reference.run(inputs).values()
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= _DEMO_TOLERANCE:
        raise tk.RunError(f"the native code differs from the reference by {error:.1e}")
    fast, slow = (
        statistics.median(time_runs(program, inputs, _DEMO_SECONDS))
        for program in (native, reference)
    )
    say(f"A small image classifier of {len(model.graph.node)} ONNX nodes", style="bold")
    say(f"{native.explain()}\n")
    rows = [
        ("compile", duration(compile_seconds)),
        ("native code", duration(fast)),
        ("NumPy reference", f"{duration(slow)} ({slow / fast:.0f} times as long)"),
        ("difference", f"{error:.1e}, within {_DEMO_TOLERANCE:.0e}"),
    ]
    show_table(("", ""), rows)


def _compile(
    model: Source,
    backend: str = "cpu",
    threads: int | None = None,
    precision: str = "fp32",
    seed: int | None = None,
) -> tuple[tk.Program, float]:
    """The program, and the seconds that it took."""
    start = time.perf_counter()
    with progress_bar() as report:
        program = tk.compile(model, backend, threads, None, precision, seed=seed, progress=report)
    return program, time.perf_counter() - start


def _preview(array: Array, count: int = 4) -> str:
    shown = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in array.flat[:count].tolist()]
    return ", ".join(shown + ["..."] * (array.size > count))
