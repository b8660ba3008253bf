"""The commands that run a model: `run`, `bench` and `demo`."""

from __future__ import annotations

import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.cli.arguments import (
    Backend,
    Cache,
    GivenFile,
    Inputs,
    MachineCode,
    Model,
    Precision,
    Seed,
    Threads,
    program_of,
)
from tensorkiln.cli.arrays import read_inputs, write_outputs
from tensorkiln.cli.terminal import duration, progress_bar, say, show_table
from tensorkiln.cli.timing import made_up_inputs, parse_sizes, time_runs
from tensorkiln.formats.writing import replacing
from tensorkiln.graph import TensorType
from tensorkiln.tensor.dtypes import Array

_DEMO_TOLERANCE = 1e-4
_DEMO_SECONDS = 0.3


def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file.")] = None,
    backend: Backend = None,
    threads: Threads = None,
    precision: Precision = None,
    seed: Seed = None,
    cache: Cache = True,
    machine_code: MachineCode = True,
) -> None:
    """Run a model once."""
    arrays = read_inputs(inputs or [])
    with replacing(output) if output else nullcontext() as draft:
        program = program_of(
            GivenFile.of(model), backend, threads, precision, seed, cache, machine_code
        )
        outputs = program.run(arrays)
        if draft:
            write_outputs(draft, outputs)
    rows = [(name, TensorType.of(array), _preview(array)) for name, array in outputs.items()]
    show_table(("output", "type", "elements"), rows)


def bench(
    model: Model,
    inputs: Inputs = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", metavar="NAME=N", help="A free size of made-up inputs; else 1."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep running.")] = 2.0,
    backend: Backend = None,
    threads: Threads = None,
    precision: Precision = None,
    cache: Cache = True,
    machine_code: MachineCode = True,
) -> None:
    """Time a model. Inputs that are not given are made up."""
    arrays, chosen = read_inputs(inputs or []), parse_sizes(sizes or [])
    start = time.perf_counter()
    program = program_of(
        GivenFile.of(model), backend, threads, precision, None, cache, machine_code
    )
    start_seconds = time.perf_counter() - start
    missing = [declared for declared in program.interface.inputs if declared.name not in arrays]
    arrays |= made_up_inputs(missing, chosen)
    try:
        first, *times = time_runs(program, arrays, seconds)
    except tk.ShapeError as error:
        if not missing:
            raise
        made_up = ", ".join(f"{it.name!r}: {it}" for it in missing)
        hint = f"free sizes are 1 in {made_up}; give others with --size, or the inputs with -i"
        raise tk.ShapeError(f"{error}\n  hint: {hint}") from None
    explanation = program.explain()
    rows = [
        *((f"input {name}", TensorType.of(array)) for name, array in arrays.items()),
        ("back end", f"{explanation.backend} ({explanation.target})"),
        ("steps", f"{len(explanation.steps)}, of which {len(explanation.fallbacks)} in NumPy"),
        ("compile or load", duration(start_seconds)),
        ("first run", duration(first)),
        (f"median of {len(times)} runs", duration(statistics.median(times))),
        ("fastest run", duration(min(times))),
    ]
    show_table(("", ""), rows)


def demo(threads: Threads = None) -> None:
    """Compile a small built-in model, check it against the reference, and time both."""
    from tensorkiln.cli.demonstration import classifier  # onnx is slow to import

    model, inputs = classifier()
    start = time.perf_counter()
    with progress_bar() as report:
        native = tk.compile(model, threads=threads, cache=False, progress=report)
    compile_seconds = time.perf_counter() - start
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


def _preview(array: Array, count: int = 4) -> str:
    shown = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in array.flat[:count].tolist()]
    return ", ".join(shown + ["..."] * (array.size > count))
