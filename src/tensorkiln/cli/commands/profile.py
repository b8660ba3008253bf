"""`tensorkiln profile`: time each kernel."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from tensorkiln.cli import options
from tensorkiln.cli.arrays import read_arrays
from tensorkiln.cli.files import FileArgument, open_outputs, open_program
from tensorkiln.cli.terminal import echo, echo_cropped, progress_bar

_ROWS_ON_SCREEN = 20


def profile(
    model: options.Model,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    html: Annotated[Path | None, options.output_file("a page with the graph and charts")] = None,
    json: Annotated[Path | None, options.output_file("the figures as JSON")] = None,
    trace: Annotated[Path | None, options.output_file("a trace for Chrome or Perfetto")] = None,
    seconds: options.Seconds = 1.0,
    backend: options.Backend = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    cache: options.Cache = True,
    machine_code: options.MachineCode = True,
) -> None:
    """Time each kernel, and hold it against this machine's peaks.

    Inputs that are not given are made up. A screen gets the 20 slowest kernels; a pipe, and
    the files, get them all.
    """
    arrays, free_sizes = read_arrays(inputs), options.parse_sizes(sizes)
    with open_outputs(html, json, trace) as outputs:
        file = FileArgument.open(model)
        program = open_program(
            file, backend, threads, precision, cache=cache, machine_code=machine_code
        )
        with progress_bar() as report:
            result = program.profile(arrays, sizes=free_sizes, seconds=seconds, progress=report)
        renderers = (result.to_html, result.to_json, result.to_trace)
        for output, render in zip(outputs, renderers, strict=True):
            if output:
                output.write(render().encode())
    if sys.stdout.isatty():
        echo_cropped(result.to_text(_ROWS_ON_SCREEN))
    else:
        echo(result.to_text())
    for path in filter(None, (html, json, trace)):
        echo(f"wrote {path}")
