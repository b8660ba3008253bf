"""The graph store: NNC's four tables, and extra ones for what they cannot hold.

A file that tensorkiln wrote has one of three kinds of content:

- "nnc": the graph came from NNC's rows, which are kept, with its outputs and predicates added.
- "graph": the extra tables hold the graph, and NNC's hold as much of it as they can, for ccv.
- "onnx": the inputs of a run decide the model's form, so it is kept as ONNX.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import index
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.nnc import database, manifest
from tensorkiln.formats.nnc.checkpoints import has_tensors, is_checkpoint
from tensorkiln.formats.nnc.database import Table, as_blob, as_text, table_names
from tensorkiln.formats.nnc.descriptions import describe, description_of
from tensorkiln.formats.nnc.exporter.graphs import Export, export_graph, export_nothing
from tensorkiln.formats.nnc.graph_tables import GRAPH_TABLES, GraphReader, GraphWriter
from tensorkiln.formats.nnc.importer.execution import origin_of
from tensorkiln.formats.nnc.importer.graphs import OriginalRows, import_tables
from tensorkiln.formats.nnc.importer.names import tensors_called
from tensorkiln.formats.nnc.importer.predicates import PredicateFinder, Site
from tensorkiln.formats.nnc.rows import Tables
from tensorkiln.formats.nnc.tables import NNC_TABLES, read_binds, read_tables, write_tables
from tensorkiln.formats.nnc.transactions import replace_tables
from tensorkiln.formats.nnc.weights import PIECES, WEIGHTS, read_weights, weights_of, write_weights
from tensorkiln.formats.readers import well_formed
from tensorkiln.graph import Graph, Origin
from tensorkiln.graph.interface import Template
from tensorkiln.passes.pipeline import validate

MODEL = Table(
    "tensorkiln_model",
    {**dict.fromkeys(("content", "outputs", "predicates", "description"), "TEXT"), "onnx": "BLOB"},
    "content",
)
_CHECKED_TABLES = (*NNC_TABLES, MODEL, WEIGHTS, PIECES, *GRAPH_TABLES)
_EXTRA_TABLE_NAMES = [it.name for it in _CHECKED_TABLES if it not in NNC_TABLES]
_LISTED_OBSTACLES = 20


@dataclass(frozen=True)
class StoreInfo:
    """Metadata: the graph is from a store of this format `version`, or of none if ccv wrote it."""

    version: int | None
    content: str


class _Model(NamedTuple):
    """The one row of its table."""

    content: str
    outputs: str | None = None
    predicates: str | None = None
    description: str | None = None
    onnx: bytes | None = None


def write_store(graph: Graph, path: Path, strict: bool = False) -> None:
    """If `strict`, ccv must be able to run the file without its extra tables."""
    writer = GraphWriter()
    model, (tables, obstacles) = _planned(graph, writer)
    if strict and obstacles:
        raise UnsupportedError(_refusal(obstacles))
    rows = {MODEL.name: [model], **writer.rows()}
    weights = weights_of(writer.arrays, writer.names, tables)

    def fill(connection: sqlite3.Connection) -> None:
        write_tables(connection, tables)
        manifest.write_version(connection)
        write_weights(connection, weights)
        for table in (MODEL, *GRAPH_TABLES):
            table.create(connection)
            table.insert(connection, rows[table.name])
        sums = [(it.name, manifest.table_checksum(connection, it)) for it in _CHECKED_TABLES]
        manifest.write_checksums(connection, sums, lambda it: it not in manifest.GRAPH_TABLE_NAMES)

    replace_tables(path, _CHECKED_TABLES, fill, sum(it.array.nbytes for it in weights))


def _planned(graph: Graph, writer: GraphWriter) -> tuple[_Model, Export]:
    if original := OriginalRows.of(graph):
        outputs = json.dumps(dict(zip(graph.output_names, original.outputs, strict=True)))
        predicates = [[*site, writer.graph(it)] for site, it in original.predicates.items()]
        export = Export(original.tables, _predicates_as_obstacles(original))
        return _Model("nnc", outputs, json.dumps(predicates)), export
    template = Template.of(graph)
    if template and (template.guessed or not template.complete):
        source = template.importer
        writer.arrays += map(np.asarray, source.arrays)
        return _Model("onnx", onnx=source.text), export_nothing("its inputs decide its form")
    writer.graph(graph)
    return _Model("graph", description=description_of(graph)), export_graph(graph)


def _predicates_as_obstacles(original: OriginalRows) -> dict[Origin, str]:
    rows = (original.tables.graphs[graph].execs[id] for graph, id in original.predicates)
    return {origin_of(row): "NNC's tables hold no predicates" for row in rows}


def _refusal(obstacles: Mapping[Origin, str]) -> str:
    """Nodes are grouped by what NNC lacks, so that every cause is shown."""
    places: dict[str, list[Origin]] = {}
    for origin, fault in obstacles.items():
        places.setdefault(fault, []).append(origin)
    lines = ["ccv could not run this graph:"]
    for fault, origins in places.items():
        more = len(origins) - _LISTED_OBSTACLES
        listed = ", ".join(map(str, origins[:_LISTED_OBSTACLES]))
        lines.append(f"{fault}: {listed}, and {more} more" if more > 0 else f"{fault}: {listed}")
    return "\n  ".join(lines)


def read_store(
    source: InputFile,
    outputs: Sequence[str] | None = None,
    predicate_at: PredicateFinder = lambda site: None,
) -> Graph:
    """The options are for a graph that is read from NNC's rows, and win over what is stored.

    A loop or branch that is left without a predicate has an opaque node in its place.
    """
    with database.reading(source) as connection:
        if is_checkpoint(connection):
            raise FormatError("it is a checkpoint, which holds tensors but no graph")
        version = manifest.read_version(connection)
        if has_tensors(connection) and table_names(connection).isdisjoint(_EXTRA_TABLE_NAMES):
            version = None  # it is that of a checkpoint beside a graph of ccv's
        model = _Model("nnc") if version is None else _read_model(connection)
        if version is None:
            graph = _imported(read_tables(connection), outputs, None, predicate_at)
        elif model.content == "nnc":
            graph = _read_rows(connection, model, outputs, predicate_at)
        elif model.content == "graph":
            graph = _read_graph(connection, model)
        else:
            weights = read_weights(connection, read_binds(connection))
            from tensorkiln.formats.onnx.importer import OnnxModel  # onnx is slow to import

            graph = OnnxModel(model.onnx or b"", tuple(weights.values())).graph()
    graph.meta.set(StoreInfo(version, model.content))
    return graph


def _read_model(connection: sqlite3.Connection) -> _Model:
    _check_tables(connection)
    with well_formed():
        ((*texts, onnx),) = MODEL.select(connection)
        content, outputs, predicates, description = map(as_text, texts)
        if content not in ("nnc", "graph", "onnx"):
            raise FormatError(f"table {MODEL.name}: {content!r} is no kind of content")
        return _Model(content, outputs, predicates, description, as_blob(onnx or b""))


def _read_graph(connection: sqlite3.Connection, model: _Model) -> Graph:
    """A graph whose tables lack a checksum has been edited by hand, so it is validated now."""
    graph = GraphReader(connection, read_weights(connection, read_binds(connection))).graph(0)
    with well_formed():
        if not manifest.read_checksums(connection).keys() >= {it.name for it in GRAPH_TABLES}:
            validate(graph)
        describe(graph, model.description or "")
    return graph


def _read_rows(
    connection: sqlite3.Connection,
    model: _Model,
    names: Sequence[str] | None,
    predicate_at: PredicateFinder,
) -> Graph:
    """NNC's rows, with the outputs and predicates that are stored beside them."""
    tables = read_tables(connection)
    reader = GraphReader(connection, read_weights(connection, tables.binds))
    with well_formed():
        listed = json.loads(model.predicates or "")
        predicates = {(graph, id): reader.graph(number) for graph, id, number in listed}
        for predicate in predicates.values():
            validate(predicate)
        outputs = {name: index(id) for name, id in json.loads(model.outputs or "").items()}

    def given_or_stored(site: Site) -> Graph | None:
        return predicate_at(site) or predicates.get((site.row.graph, site.row.id))

    return _imported(tables, names, outputs, given_or_stored)


def _imported(
    tables: Tables,
    names: Sequence[str] | None,
    stored_outputs: dict[str, int] | None,
    predicate_at: PredicateFinder,
) -> Graph:
    outputs = stored_outputs if names is None else tensors_called(names, tables.graphs[0].tensors)
    return import_tables(tables, outputs, predicate_at)


def _check_tables(connection: sqlite3.Connection) -> None:
    checksums = manifest.read_checksums(connection)
    for table in _CHECKED_TABLES:
        expected = checksums.get(table.name)
        if expected not in (None, manifest.table_checksum(connection, table).encode()):
            read_tables(connection)  # which may tell the very row
            raise FormatError(
                f"table {table.name} is damaged, or was edited after tensorkiln wrote it\n  "
                f"hint: to accept an edit, delete its row from {manifest.CHECKSUMS.name}; "
                f"to read only NNC's tables, drop those that start with {manifest.PREFIX}"
            )
