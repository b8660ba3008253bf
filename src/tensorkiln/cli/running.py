"""The commands that run a model: `run`, `bench` and `demo`."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.cli.arguments import (
    Backend,
    Cache,
    Inputs,
    MachineCode,
    Model,
    Precision,
    Seconds,
    Seed,
    Sizes,
    Threads,
    parse_sizes,
)
from tensorkiln.cli.arrays import read_inputs, write_outputs
from tensorkiln.cli.drafts import drafts_of
from tensorkiln.cli.opening import GivenFile, program_of
from tensorkiln.cli.terminal import progress_bar, say, show_table
from tensorkiln.driver.options import require_amount
from tensorkiln.driver.sources import graph_of
from tensorkiln.graph import TensorType
from tensorkiln.runtime.measurements import disturbance, time_once, time_repeatedly
from tensorkiln.runtime.text_format import format_seconds
from tensorkiln.tensor.dtypes import Array

_DEMO_TOLERANCE = 1e-4
_DEMO_SECONDS = 0.3


def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the outputs, as .npz."),
    ] = None,
    backend: Backend = None,
    threads: Threads = None,
    precision: Precision = None,
    seed: Seed = None,
    cache: Cache = True,
    machine_code: MachineCode = True,
) -> None:
    """Run a model once, and show the start of each output."""
    arrays = read_inputs(inputs or [])
    with drafts_of(output) as (draft,):
        file = GivenFile.of(model)
        program = program_of(
            file, backend, threads, precision, seed=seed, cache=cache, machine_code=machine_code
        )
        outputs = program.run(arrays)
        if draft:
            write_outputs(draft, outputs)
    rows = [(name, TensorType.of(array), _preview(array)) for name, array in outputs.items()]
    show_table(("output", "type", "elements"), rows)


def bench(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    seconds: Seconds = 2.0,
    backend: Backend = None,
    threads: Threads = None,
    precision: Precision = None,
    cache: Cache = True,
    machine_code: MachineCode = True,
) -> None:
    """Time a model.

    Inputs that are not given are made up.
    """
    from tensorkiln.diagnostics.example_inputs import (
        run_on_example,  # the operators are slow to import
    )

    require_amount("seconds", seconds)
    arrays, chosen = read_inputs(inputs or []), parse_sizes(sizes)
    start, file = time.perf_counter(), GivenFile.of(model)
    program = program_of(file, backend, threads, precision, cache=cache, machine_code=machine_code)
    start_seconds = time.perf_counter() - start

    def time_first_run(inputs: dict[str, Array]) -> float:
        return time_once(partial(program.run, inputs))

    load = partial(graph_of, program._variants.model)
    example = run_on_example(program.interface, load, arrays, chosen, time_first_run)
    timing = time_repeatedly(partial(program.run, example.inputs), seconds)
    explanation = program.explain()
    rows = [
        *((f"input {name}", type) for name, type in example.describe().items()),
        ("back end", f"{explanation.backend} ({explanation.target})"),
        ("steps", f"{len(explanation.steps)}, of which {len(explanation.fallbacks)} fall back"),
        ("compile or load", format_seconds(start_seconds)),
        ("first run", format_seconds(example.result)),
        (f"median of {timing.runs} runs", format_seconds(timing.median)),
        ("fastest run", format_seconds(timing.fastest)),
    ]
    waits_for_a_device = explanation.backend != "cpu"
    if (warning := disturbance(timing.on_core)) and not waits_for_a_device:
        rows.append(("warning", warning))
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
    (got,) = native.run(inputs).values()
    (expected,) = reference.run(inputs).values()
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= _DEMO_TOLERANCE:
        raise tk.RunError(f"the native code differs from the reference by {error:.1e}")
    fast, slow = (
        time_repeatedly(partial(program.run, inputs), _DEMO_SECONDS).median
        for program in (native, reference)
    )
    say(f"A small image classifier of {len(model.graph.node)} ONNX nodes", style="bold")
    say(f"{native.explain()}\n")
    rows = [
        ("compile", format_seconds(compile_seconds)),
        ("native code", format_seconds(fast)),
        ("NumPy reference", f"{format_seconds(slow)} ({slow / fast:.0f} times as long)"),
        ("difference", f"{error:.1e}, within {_DEMO_TOLERANCE:.0e}"),
    ]
    show_table(("", ""), rows)


def _preview(array: Array, count: int = 4) -> str:
    shown = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in array.flat[:count].tolist()]
    return ", ".join(shown + ["..."] * (array.size > count))
