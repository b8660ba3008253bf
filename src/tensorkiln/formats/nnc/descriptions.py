"""What a model says of itself, as JSON: its maker, its properties and its names for sizes."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Declaration, Declared, Interface, interface_of


def description_of(graph: Graph) -> str:
    said = interface_of(graph)
    description = {
        "facts": dict(said.facts),
        "properties": dict(said.properties),
        "inputs": {it.name: it.shape for it in said.inputs},
        "outputs": {it.name: it.shape for it in said.outputs},
    }
    return json.dumps(description)


def describe(graph: Graph, text: str) -> None:
    """Give a graph the metadata that a description holds."""
    description, own = json.loads(text), Interface.of(graph)
    interface = Interface(
        tuple(_as_declared(it, description.get("inputs", {})) for it in own.inputs),
        tuple(_as_declared(it, description.get("outputs", {})) for it in own.outputs),
        facts=dict(description["facts"]),
        properties=dict(description["properties"]),
    )
    graph.meta.set(interface)
    graph.meta.set(Declared(graph.revision))


def _as_declared(own: Declaration, shapes: Mapping[str, Sequence[Any] | None]) -> Declaration:
    """Only free sizes take their declared names, since some may have been pinned."""
    declared = shapes.get(own.name)
    if own.shape is None or declared is None or len(declared) != len(own.shape):
        return own
    pairs = zip(own.shape, declared, strict=True)
    shape = (size if isinstance(size, int) else name for size, name in pairs)
    return dataclasses.replace(own, shape=tuple(shape))
