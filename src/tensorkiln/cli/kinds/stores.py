"""What `inspect` adds for a model that is in a graph store."""

from __future__ import annotations

from typing import Any

from tensorkiln.cli.terminal import say, show_table
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.importer.graphs import Original
from tensorkiln.formats.nnc.opaque import opaque_reasons
from tensorkiln.formats.nnc.rows import Tables
from tensorkiln.formats.nnc.store import Stored
from tensorkiln.graph import Graph


def summarise(graph: Graph) -> dict[str, Any]:
    """`nnc` describes the rows that the graph was read from, if it is from NNC's."""
    stored, original = graph.meta[Stored], Original.of(graph)
    return {
        "format_version": stored.version,
        "content": stored.content,
        "nnc": original and _rows(original.tables),
        "opaque": [
            {"command": origin.operator, "name": origin.name, "reason": reason}
            for origin, reason in opaque_reasons(graph).items()
        ],
    }


def _rows(tables: Tables) -> dict[str, Any]:
    parts, root = tables.parts.values(), tables.parts[0].row
    binds = [
        {
            "graph": bind.graph,
            "id": bind.id,
            "name": as_text(tables.parts[bind.graph].tensors[bind.id].name),
            "has_data": bind.data is not None,
        }
        for bind in tables.binds
    ]
    return {
        "graphs": len(parts),
        "tensors": sum(not row.is_dead for part in parts for row in part.tensors),
        "commands": sum(not row.is_dead for part in parts for row in part.execs),
        "gradients": sum(id >= 0 for id in root.backward_tensor_symbol_idx),
        "devices": max(root.parallel_count, 1),
        "binds": binds,
    }


def show(graph: Graph) -> None:
    summary = summarise(graph)
    version, rows = summary["format_version"], summary["nnc"]
    say(f"\na graph store of format version {version}" if version else "\nan NNC graph file")
    if rows:
        show_table(("", ""), {**rows, "binds": len(rows["binds"])}.items())
    if summary["opaque"]:
        say("")
        show_table(("cannot be run", "name", "why"), [[*it.values()] for it in summary["opaque"]])
