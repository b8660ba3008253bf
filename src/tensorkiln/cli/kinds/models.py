"""Models, in an ONNX file or in a graph store."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from tensorkiln.api.stores import save
from tensorkiln.cli.files import FileArgument, open_program
from tensorkiln.cli.kinds.base import FileKind
from tensorkiln.cli.kinds.checkpoints import Checkpoint, has_checkpoint
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.driver.loader import load_graph
from tensorkiln.driver.sources import open_source
from tensorkiln.errors import ForeignFileError
from tensorkiln.formats.container.cursor import fault
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.nnc.database import as_text, check_integrity
from tensorkiln.formats.nnc.importer.graphs import OriginalRows
from tensorkiln.formats.nnc.opaque import opaque_reasons
from tensorkiln.formats.nnc.rows import Tables
from tensorkiln.formats.nnc.store import StoreInfo
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Declaration, Interface, Template, interface_of
from tensorkiln.passes.pipeline import validate
from tensorkiln.runtime.explanation import Explanation


class Model(FileKind):
    name = "a model"
    accepted_options = ("shape", "keep", "strict_nnc")

    @staticmethod
    def recognises(file: FileArgument) -> bool:
        return True

    def graph(self) -> Graph:
        """The graph is not run, so an NNC file's predicates need not be supplied.

        External weights are mapped, since few are read and they may not fit in memory.
        """
        try:
            return open_source(self.file.content, mmap=not self.file.is_program).graph()
        except ForeignFileError as error:
            raise fault(0, f"no KILN, RITE or SQLite header, and {error}") from None

    def steps(self) -> Explanation:
        return open_program(self.file).explain()

    def summary(self) -> dict[str, Any]:
        return _summarise(self.graph())

    def show(self) -> None:
        graph = self.graph()
        summary = _summarise(graph)
        producer = f", made by {summary['producer']}" if summary["producer"] else ""
        echo(f"{summary['name'] or 'a model'}{producer}", style="bold")
        show_interface(interface_of(graph))
        if summary["operators"] is None:
            echo("\nThe inputs of each run decide this model's ranks or axes.")
        else:
            echo(f"\nweights: {summary['weight_bytes'] / 2**20:.2f} MiB\n")
            echo_table(("operator", "nodes"), Counter(summary["operators"]).most_common())
        if "store" in summary:
            _show_store(summary["store"])

    def verify(self) -> None:
        if has_checkpoint(self.file):
            Checkpoint(self.file, self.options).verify()
        elif self.file.is_database:
            check_integrity(InputFile(self.file.content))
        validate(self.graph())

    def convert(self, destination: Path) -> None:
        graph = load_graph(open_source(self.file.content), self.options.keep)
        strict_nnc = bool(self.options.strict_nnc)
        save(graph, destination, shapes=self.options.shape, strict_nnc=strict_nnc)


def _summarise(graph: Graph) -> dict[str, Any]:
    """Operators and weights are None if the graph must be specialised on input values."""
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
        **({"store": _summarise_store(graph)} if StoreInfo in graph.meta else {}),
    }


def summarise_interface(interface: Interface) -> dict[str, Any]:
    def describe(it: Declaration) -> dict[str, Any]:
        return {"name": it.name, "dtype": it.dtype and it.dtype.name, "shape": it.shape}

    return {
        "inputs": list(map(describe, interface.inputs)),
        "optional_inputs": list(map(describe, interface.optional)),
        "outputs": list(map(describe, interface.outputs)),
    }


def show_interface(interface: Interface) -> None:
    roles = {"input": interface.inputs, "optional": interface.optional, "output": interface.outputs}
    rows = [(role, it.name, it) for role, declarations in roles.items() for it in declarations]
    echo_table(("", "name", "type"), rows)


def _summarise_store(graph: Graph) -> dict[str, Any]:
    """`nnc` is None unless the graph was imported from NNC's own tables."""
    stored, original = graph.meta[StoreInfo], OriginalRows.of(graph)
    return {
        "format_version": stored.version,
        "content": stored.content,
        "nnc": original and _summarise_tables(original.tables),
        "opaque": [
            {"command": origin.operator, "name": origin.name, "reason": reason}
            for origin, reason in opaque_reasons(graph).items()
        ],
    }


def _summarise_tables(tables: Tables) -> dict[str, Any]:
    parts, root = tables.graphs.values(), tables.graphs[0].row
    binds = [
        {
            "graph": bind.graph,
            "id": bind.id,
            "name": as_text(tables.graphs[bind.graph].tensors[bind.id].name),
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


def _show_store(summary: dict[str, Any]) -> None:
    version, rows = summary["format_version"], summary["nnc"]
    echo(f"\na graph store of format version {version}" if version else "\nan NNC graph file")
    if rows:
        echo_table(("", ""), {**rows, "binds": len(rows["binds"])}.items())
    if summary["opaque"]:
        echo("")
        echo_table(("cannot be run", "name", "why"), [[*it.values()] for it in summary["opaque"]])
