"""Models, in an ONNX file or in a graph store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorkiln.api.storing import save
from tensorkiln.cli.kinds import checkpoints, stores
from tensorkiln.cli.kinds.base import Choices, Kind
from tensorkiln.cli.opening import GivenFile
from tensorkiln.cli.terminal import say, show_table
from tensorkiln.driver.sources import chosen_graph, graph_of, open_model
from tensorkiln.errors import ForeignFileError
from tensorkiln.formats.container.cursor import fault
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.nnc.database import check_integrity
from tensorkiln.formats.nnc.store import Stored
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Declaration, Interface, Template, interface_of
from tensorkiln.passes.pipeline import validate


def read_model(given: GivenFile) -> Graph:
    """It is only looked at, so an NNC file may lack its predicates.

    External weights are mapped, as hardly any are needed, and they may not fit in memory.
    """
    try:
        return graph_of(open_model(given.content, mmap=not given.is_program))
    except ForeignFileError as error:
        raise fault(0, f"no KILN, RITE or SQLite header, and {error}") from None


def summarise(graph: Graph) -> dict[str, Any]:
    """Operators and weights are None if the model's inputs decide its form."""
    interface, template = interface_of(graph), Template.of(graph)
    complete = template is None or template.complete
    origins = {node.origin for part in graph.walk() for node in part}
    operators = Counter(origin.operator for origin in origins)
    return {
        "name": graph.name,
        "producer": interface.facts.get("producer_name", ""),
        **summarise_interface(interface),
        "operators": dict(sorted(operators.items())) if complete else None,
        "weight_bytes": sum(array.nbytes for array in graph.constants()) if complete else None,
        "properties": dict(interface.properties),
        **({"store": stores.summarise(graph)} if Stored in graph.meta else {}),
    }


def summarise_interface(interface: Interface) -> dict[str, Any]:
    return {
        "inputs": _described(interface.inputs),
        "optional_inputs": _described(interface.optional),
        "outputs": _described(interface.outputs),
    }


def _described(declarations: Iterable[Declaration]) -> list[dict[str, Any]]:
    return [
        {"name": it.name, "dtype": it.dtype and it.dtype.name, "shape": it.shape}
        for it in declarations
    ]


def show(graph: Graph) -> None:
    summary = summarise(graph)
    maker = f", made by {summary['producer']}" if summary["producer"] else ""
    say(f"{summary['name'] or 'a model'}{maker}", style="bold")
    show_interface(interface_of(graph))
    if summary["operators"] is None:
        say("\nThe inputs of each run decide this model's ranks or axes.")
    else:
        say(f"\nweights: {summary['weight_bytes'] / 2**20:.2f} MiB\n")
        show_table(("operator", "nodes"), Counter(summary["operators"]).most_common())
    if Stored in graph.meta:
        stores.show(graph)


def show_interface(interface: Interface) -> None:
    roles = {"input": interface.inputs, "optional": interface.optional, "output": interface.outputs}
    rows = [(role, it.name, it) for role, declarations in roles.items() for it in declarations]
    show_table(("", "name", "type"), rows)


def verify(given: GivenFile) -> None:
    if checkpoints.is_in_store(given):
        checkpoints.verify(given)
    elif given.is_database:
        check_integrity(InputFile(given.content))
    validate(read_model(given))


def convert(given: GivenFile, destination: Path, choices: Choices) -> None:
    graph = chosen_graph(open_model(given.content), choices.keep)
    save(graph, destination, shapes=choices.shape, strict_nnc=bool(choices.strict_nnc))


KIND = Kind(
    "a model",
    recognises=lambda given: True,
    read=lambda given, _: read_model(given),
    summarise=summarise,
    show=show,
    verify=verify,
    convert=convert,
    takes=("shape", "keep", "strict_nnc"),
    has_graph=True,
)
