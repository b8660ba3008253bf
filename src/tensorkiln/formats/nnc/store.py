"""The graph store: NNC's four tables, and extra ones for what they cannot hold.

A file that tensorkiln wrote has one of three kinds of content:

- "nnc": the graph came from NNC's rows, which are kept, with its outputs and predicates added.
- "graph": the extra tables hold the graph, and NNC's hold as much of it as they can, for ccv.
- "onnx": the model must be specialised on the inputs of each run, so it is kept as ONNX.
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
from tensorkiln.formats.nnc.codes import NO_PREDICATES
from tensorkiln.formats.nnc.database import Table, as_blob, as_text, table_names
from tensorkiln.formats.nnc.exporter.graphs import Export, export_graph, export_nothing
from tensorkiln.formats.nnc.graph_tables import (
    GRAPH_TABLES,
    GraphTableReader,
    GraphTableWriter,
    apply_description,
    encode_description,
)
from tensorkiln.formats.nnc.importer.context import origin_of
from tensorkiln.formats.nnc.importer.graphs import OriginalRows, find_tensors, import_tables
from tensorkiln.formats.nnc.importer.predicates import PredicateFinder, Site
from tensorkiln.formats.nnc.rows import Tables
from tensorkiln.formats.nnc.tables import NNC_TABLES, read_tables, write_tables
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
_MAX_LISTED_NODES = 20


@dataclass(frozen=True)
class StoreInfo:
    """Metadata of a graph that was read from a store. `version` is None if ccv wrote the file."""

    version: int | None
    content: str


class _ModelRow(NamedTuple):
    """The only row of `tensorkiln_model`."""

    content: str
    outputs: str | None = None
    predicates: str | None = None
    description: str | None = None
    onnx: bytes | None = None


def write_store(graph: Graph, path: Path, strict: bool = False) -> None:
    """If `strict`, ccv must be able to run the file without its extra tables."""
    writer = GraphTableWriter()
    model, (tables, unsupported) = _plan(graph, writer)
    if strict and unsupported:
        raise UnsupportedError(_strict_error(unsupported))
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


def _plan(graph: Graph, writer: GraphTableWriter) -> tuple[_ModelRow, Export]:
    if original := OriginalRows.of(graph):
        outputs = json.dumps(dict(zip(graph.output_names, original.outputs, strict=True)))
        predicates = [[*site, writer.graph(it)] for site, it in original.predicates.items()]
        rows = (original.tables.graphs[number].execs[id] for number, id in original.predicates)
        export = Export(original.tables, dict.fromkeys(map(origin_of, rows), NO_PREDICATES))
        return _ModelRow("nnc", outputs, json.dumps(predicates)), export
    template = Template.of(graph)
    if template and (template.guessed or not template.complete):
        source = template.importer
        writer.arrays += map(np.asarray, source.arrays)
        return _ModelRow("onnx", onnx=source.text), export_nothing("it needs specialisation")
    writer.graph(graph)
    return _ModelRow("graph", description=encode_description(graph)), export_graph(graph)


def _strict_error(unsupported: Mapping[Origin, str]) -> str:
    """Nodes are grouped by reason, so that every reason is shown."""
    by_reason: dict[str, list[Origin]] = {}
    for origin, reason in unsupported.items():
        by_reason.setdefault(reason, []).append(origin)
    lines = ["ccv could not run this graph:"]
    for reason, origins in by_reason.items():
        more = len(origins) - _MAX_LISTED_NODES
        listed = ", ".join(map(str, origins[:_MAX_LISTED_NODES]))
        lines.append(f"{reason}: {listed}, and {more} more" if more > 0 else f"{reason}: {listed}")
    return "\n  ".join(lines)


def read_store(
    source: InputFile,
    outputs: Sequence[str] | None = None,
    predicate_at: PredicateFinder = lambda site: None,
) -> Graph:
    """The options apply to a graph that is read from NNC's rows, and override what is stored.

    A loop or branch without a predicate gets an opaque node in the predicate's place.
    """
    with database.reading(source) as connection:
        if is_checkpoint(connection):
            raise FormatError("it is a checkpoint, which holds tensors but no graph")
        version = manifest.read_version(connection)
        if has_tensors(connection) and table_names(connection).isdisjoint(_EXTRA_TABLE_NAMES):
            version = None  # the version belongs to a checkpoint that was added to ccv's file
        model = _ModelRow("nnc") if version is None else _read_model(connection)
        if version is None:
            graph = _import_rows(read_tables(connection), outputs, None, predicate_at)
        elif model.content == "nnc":
            graph = _read_rows(connection, model, outputs, predicate_at)
        elif model.content == "graph":
            graph = _read_graph(connection, model)
        else:
            from tensorkiln.formats.onnx.importer import OnnxModel  # onnx is slow to import

            graph = OnnxModel(model.onnx or b"", tuple(read_weights(connection).values())).graph()
    graph.meta.set(StoreInfo(version, model.content))
    return graph


def _read_model(connection: sqlite3.Connection) -> _ModelRow:
    _check_tables(connection)
    with well_formed():
        ((*texts, onnx),) = MODEL.select(connection)
        content, outputs, predicates, description = map(as_text, texts)
        if content not in ("nnc", "graph", "onnx"):
            raise FormatError(f"table {MODEL.name}: {content!r} is not a known kind of content")
        return _ModelRow(content, outputs, predicates, description, as_blob(onnx or b""))


def _read_graph(connection: sqlite3.Connection, model: _ModelRow) -> Graph:
    """A graph whose tables lack a checksum has been edited by hand, so it is validated now."""
    graph = GraphTableReader(connection, read_weights(connection)).graph(0)
    with well_formed():
        if not manifest.read_checksums(connection).keys() >= {it.name for it in GRAPH_TABLES}:
            validate(graph)
        apply_description(graph, model.description or "")
    return graph


def _read_rows(
    connection: sqlite3.Connection,
    model: _ModelRow,
    names: Sequence[str] | None,
    predicate_at: PredicateFinder,
) -> Graph:
    """NNC's rows, with the outputs and predicates that are stored beside them."""
    tables = read_tables(connection)
    reader = GraphTableReader(connection, read_weights(connection, tables.binds))
    with well_formed():
        listed = json.loads(model.predicates or "")
        predicates = {(graph, id): reader.graph(number) for graph, id, number in listed}
        for predicate in predicates.values():
            validate(predicate)
        outputs = {name: index(id) for name, id in json.loads(model.outputs or "").items()}

    def given_or_stored(site: Site) -> Graph | None:
        return predicate_at(site) or predicates.get((site.row.graph, site.row.id))

    return _import_rows(tables, names, outputs, given_or_stored)


def _import_rows(
    tables: Tables,
    names: Sequence[str] | None,
    stored_outputs: dict[str, int] | None,
    predicate_at: PredicateFinder,
) -> Graph:
    outputs = stored_outputs if names is None else find_tensors(names, tables.graphs[0].tensors)
    return import_tables(tables, outputs, predicate_at)


def _check_tables(connection: sqlite3.Connection) -> None:
    checksums = manifest.read_checksums(connection)
    for table in _CHECKED_TABLES:
        expected = checksums.get(table.name)
        if expected not in (None, manifest.table_checksum(connection, table).encode()):
            read_tables(connection)  # this may raise an error that names the row
            raise FormatError(
                f"table {table.name} is damaged, or was edited after tensorkiln wrote it\n  "
                f"hint: to accept an edit, delete its row from {manifest.CHECKSUMS.name}; "
                f"to read only NNC's tables, drop those that start with {manifest.PREFIX}"
            )
