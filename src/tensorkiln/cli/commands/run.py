"""`tensorkiln run`: run a model once."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from tensorkiln.cli import options
from tensorkiln.cli.arrays import as_arrays, as_inputs, read_arrays, write_arrays
from tensorkiln.cli.files import FileArgument, open_outputs, open_program
from tensorkiln.cli.terminal import echo_table
from tensorkiln.graph import TensorType
from tensorkiln.tensor.dtypes import Array


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, options.output_file("the outputs, as .npz", "--output", "-o")
    ] = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    seed: options.Seed = None,
    cache: options.Cache = True,
    machine_code: options.MachineCode = True,
) -> None:
    """Run a model once, and show the start of each output."""
    arrays = read_arrays(inputs)
    with open_outputs(output) as (output_file,):
        file = FileArgument.open(model)
        program = open_program(
            file, backend, threads, precision, seed=seed, cache=cache, machine_code=machine_code
        )
        outputs = as_arrays(program.run(as_inputs(arrays, program.interface)))
        if output_file:
            write_arrays(output_file, outputs)
    rows = [(name, TensorType.of_result(array), _preview(array)) for name, array in outputs.items()]
    echo_table(("output", "type", "elements"), rows)


def _preview(array: Array, count: int = 4) -> str:
    shown = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in array.flat[:count].tolist()]
    return ", ".join(shown + ["..."] * (array.size > count))
