"""`tensorkiln bench`: time a model."""

from __future__ import annotations

import time
from functools import partial

from tensorkiln.cli import options
from tensorkiln.cli.arrays import read_arrays
from tensorkiln.cli.files import FileArgument, open_program
from tensorkiln.cli.terminal import echo_table
from tensorkiln.driver.options import require_amount
from tensorkiln.runtime.measurements import disturbance, time_once, time_repeatedly
from tensorkiln.runtime.text_format import format_seconds
from tensorkiln.tensor.dtypes import Array


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    seconds: options.Seconds = 2.0,
    backend: options.Backend = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    cache: options.Cache = True,
    machine_code: options.MachineCode = True,
) -> None:
    """Time a model.

    Inputs that are not given are made up.
    """
    from tensorkiln.diagnostics.example_inputs import run_on_example  # slow to import

    require_amount("seconds", seconds)
    arrays, free_sizes = read_arrays(inputs), options.parse_sizes(sizes)
    start, file = time.perf_counter(), FileArgument.open(model)
    program = open_program(
        file, backend, threads, precision, cache=cache, machine_code=machine_code
    )
    start_seconds = time.perf_counter() - start

    def time_first_run(inputs: dict[str, Array]) -> float:
        return time_once(partial(program.run, inputs))

    load = program._compiled.model.graph
    example = run_on_example(program.interface, load, arrays, free_sizes, time_first_run)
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
    echo_table(("", ""), rows)
