"""`tensorkiln explain`: show what the compiler did."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import options
from tensorkiln.cli.arrays import as_inputs, read_arrays
from tensorkiln.cli.files import FileArgument, open_program
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.driver.sources import open_source
from tensorkiln.formats.output_files import replacing
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Template


def explain(
    model: options.Model,
    passes: Annotated[bool, typer.Option("--passes", help="List each run of a pass.")] = False,
    after: Annotated[
        str | None,
        typer.Option(
            metavar="PASS", help="Show the graph after a stage or a pass that --passes lists."
        ),
    ] = None,
    draw: Annotated[
        Path | None, options.output_file("the graph, or that of --after, as .svg or .dot")
    ] = None,
    declined: Annotated[
        bool, typer.Option("--declined", help="Say what was not fused or rewritten, and why.")
    ] = False,
    llvm_ir: Annotated[
        int | None,
        typer.Option(metavar="STEP", help="Show the LLVM IR of the kernel with this number."),
    ] = None,
    assembly: Annotated[
        int | None, typer.Option(metavar="STEP", help="Show that kernel's assembly.")
    ] = None,
    inputs: options.Inputs = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    cache: options.Cache = True,
    machine_code: options.MachineCode = True,
) -> None:
    """Show a model's kernels, or how the compiler came to them.

    Inputs are needed only for a model whose ranks or axes depend on them.
    """
    shows_graph = after is not None or draw is not None
    if sum([passes, shows_graph, declined, llvm_ir is not None, assembly is not None]) > 1:
        raise tk.OptionError(
            "give only one of --passes, --after, --declined, --llvm-ir, --assembly"
        )
    file = FileArgument.open(model)
    if draw and after is None and not inputs:
        _draw(_imported_graph(file), draw)
        return
    program = open_program(
        file, backend, precision=precision, cache=cache, machine_code=machine_code
    )
    if inputs:
        program.run(as_inputs(read_arrays(inputs), program.interface))
    explanation = program.explain()
    if passes:
        rows = [
            (it.number, it, it.nodes, "edits" if it.edited else "") for it in explanation.passes()
        ]
        echo_table(("run", "stage/pass", "nodes", ""), rows)
    elif shows_graph:
        point = "0" if after is None else after
        graph = explanation.graph(int(point) if point.isdecimal() else point)
        if draw:
            _draw(graph, draw)
        else:
            echo(str(graph))
    elif declined:
        echo("\n".join(map(str, explanation.declined())) or "nothing was declined")
    elif llvm_ir is not None:
        echo(explanation.llvm_ir(llvm_ir))
    elif assembly is not None:
        echo(explanation.assembly(assembly).expandtabs())
    else:
        echo(str(explanation))


def _imported_graph(file: FileArgument) -> Graph:
    """The graph is not compiled, so an NNC file's predicates need not be supplied."""
    graph = open_source(file.content).graph()
    if (template := Template.of(graph)) and not template.complete:
        raise tk.UnsupportedError("this model's form depends on its inputs, so give them with -i")
    return graph


def _draw(graph: Graph, path: Path) -> None:
    writers = {".svg": Graph.to_svg, ".dot": Graph.to_dot, ".gv": Graph.to_dot}
    if path.suffix.lower() not in writers:
        raise tk.OptionError(f"the name of a drawing ends in .svg or .dot, which {path} does not")
    with replacing(path) as output:
        output.write(writers[path.suffix.lower()](graph).encode())
    echo(f"wrote {path}")
