"""What `inspect` says of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tensorkiln.cli.terminal import say, show_table
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Declaration, Interface, Template


def summarise(graph: Graph) -> dict[str, Any]:
    """Operators and weights are None if the model's inputs decide its form."""
    interface, complete = graph.meta[Interface], graph.meta[Template].complete
    origins = {node.origin for part in graph.walk() for node in part}
    operators = Counter(origin.operator for origin in origins)
    return {
        "name": graph.name,
        "producer": interface.facts["producer_name"],
        **summarise_interface(interface),
        "operators": dict(sorted(operators.items())) if complete else None,
        "weight_bytes": sum(array.nbytes for array in graph.constants()) if complete else None,
        "properties": dict(interface.properties),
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
    show_interface(graph.meta[Interface])
    if summary["operators"] is None:
        say("\nThe inputs of each run decide this model's ranks or axes.")
        return
    say(f"\nweights: {summary['weight_bytes'] / 2**20:.2f} MiB\n")
    show_table(("operator", "nodes"), Counter(summary["operators"]).most_common())


def show_interface(interface: Interface) -> None:
    roles = {"input": interface.inputs, "optional": interface.optional, "output": interface.outputs}
    rows = [(role, it.name, it) for role, declarations in roles.items() for it in declarations]
    show_table(("", "name", "type"), rows)
