"""A store's weights and their checksums. The data is in `tensor_bind`, or else split in pieces."""

from __future__ import annotations

import json
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc import blobs
from tensorkiln.formats.nnc.database import Table, as_text
from tensorkiln.formats.nnc.rows import BindRow, Tables
from tensorkiln.formats.nnc.tables import BINDS
from tensorkiln.formats.readers import errors_at, well_formed
from tensorkiln.graph import TensorType, sizes
from tensorkiln.graph.types import check_limits
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import raw_bytes

PIECE_BYTES = 2**28

WEIGHTS = Table(
    "tensorkiln_weight",
    {
        "id": "INTEGER",
        "name": "TEXT",
        "dtype": "TEXT",
        "shape": "TEXT",
        "bind_graph": "INTEGER",
        "bind_id": "INTEGER",
        "checksum": "TEXT",
    },
    "id",
)
PIECES = Table(
    "tensorkiln_piece", {"weight": "INTEGER", "start": "INTEGER", "data": "BLOB"}, "weight, start"
)


class Weight(NamedTuple):
    """Its elements are in its `bind`, or else in pieces."""

    array: Array
    name: str
    bind: BindRow | None = None


def weights_of(arrays: Sequence[Array], names: Mapping[int, str], tables: Tables) -> list[Weight]:
    """The arrays in order, then the other binds. `names` is keyed by each array's `id()`."""
    weights = {id(array): Weight(array, names.get(id(array), "")) for array in arrays}
    for bind in tables.binds:
        if bind.data is not None:
            short_name = as_text(tables.graphs[bind.graph].tensors[bind.id].name)
            weights[id(bind.data)] = Weight(bind.data, names.get(id(bind.data), short_name), bind)
    return list(weights.values())


def write_weights(connection: sqlite3.Connection, weights: Sequence[Weight]) -> None:
    WEIGHTS.create(connection)
    PIECES.create(connection)
    rows = []
    for number, (array, name, bind) in enumerate(weights):
        type = (DType.of(array.dtype).name, json.dumps(array.shape))
        place = (bind.graph, bind.id) if bind else (None, None)
        rows.append((number, name, *type, *place, blobs.checksum(array)))
        if not bind:
            data = raw_bytes(array)
            for start in range(0, len(data), PIECE_BYTES):
                piece = data[start : start + PIECE_BYTES]
                blobs.insert_with_data(connection, PIECES, (number, start), piece)
    WEIGHTS.insert(connection, rows)


def read_weights(connection: sqlite3.Connection, binds: Sequence[BindRow] = ()) -> dict[int, Array]:
    """The weights by number, each verified. Those of `binds` are in memory, and are not read."""
    loaded = {(bind.graph, bind.id): bind.data for bind in binds}
    columns = ["graph", "id", "rowid", blobs.LENGTH_OF_DATA]
    on_disk = {row[:2]: row[2:] for row in BINDS.select(connection, columns)}
    pieces = defaultdict(list)
    columns = ["weight", "start", blobs.LENGTH_OF_DATA, "rowid"]
    for weight, *piece in PIECES.select(connection, columns):
        pieces[weight].append(piece)
    arrays = {}
    for number, name, dtype, shape, graph, id, checksum in WEIGHTS.select(connection):
        location = f"table {PIECES.name}" if id is None else str(BindRow(id, graph, 0, 0, 0, ()))
        with errors_at(f"weight {number} ({as_text(name)!r}) in {location}"):
            with well_formed():
                type = TensorType(DType[as_text(dtype)], tuple(json.loads(shape)))
                check_limits(type)
                if id is None:
                    array = _from_pieces(connection, type, sorted(pieces[number]))
                elif (graph, id) in loaded:
                    array = _from_bind(loaded[graph, id], type)
                else:
                    rowid, length = on_disk.pop((graph, id), (0, None))
                    if length is None:
                        raise FormatError(f"no {type} is bound there")
                    array, _ = blobs.read_array(connection, BINDS, rowid, length, type)
            if checksum not in (None, blobs.checksum(array).encode()):
                raise FormatError("it is damaged: its data does not match its checksum")
        array.flags.writeable = False
        arrays[number] = array
    return arrays


def _from_bind(data: Array | None, type: TensorType) -> Array:
    if data is None or (data.dtype, data.size) != (type.dtype.numpy, type.size):
        raise FormatError(f"no {type} is bound there")
    return data.reshape(sizes.fixed(type.shape))


def _from_pieces(
    connection: sqlite3.Connection, type: TensorType, pieces: Sequence[Sequence[int]]
) -> Array:
    reached, nbytes = 0, sizes.evaluate(type.nbytes, {})
    for start, length, _ in pieces:
        if start != reached:
            raise FormatError(f"its piece at byte {reached} is missing or cut short")
        reached += length or 0
    blobs.require_length(reached, nbytes, type)
    array = np.empty(sizes.fixed(type.shape), type.dtype.numpy)
    for start, length, rowid in pieces:
        blobs.read_into(connection, PIECES, rowid, raw_bytes(array)[start : start + length])
    return array
