"""Files that ccv wrote, and ways to write, edit and examine such files with plain SQL."""

import json
import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import numpy as np

import tensorkiln as tk
from tensorkiln.formats.nnc.codes import COMMANDS

DATA = Path(__file__).parent / "data" / "nnc"
MANIFEST = json.loads((DATA / "ccv" / "manifest.json").read_text())
CASES = {case["name"]: case for case in MANIFEST["cases"]}
GRAPH_CASES = [name for name, case in CASES.items() if case["kind"] == "graph"]
NNC_TABLES = ("graph", "tensor_symbol", "graph_exec_symbol", "tensor_bind")
DATATYPES = {"int32": 0x2000, "float32": 0x4000, "float64": 0x10000, "float16": 0x20000}
NCHW, NHWC, CHWN = 1, 2, 4


def golden(name):
    return DATA / "ccv" / f"{name}.sqlite3"


def golden_arrays(name, role):
    with np.load(DATA / "ccv" / f"{name}.npz") as arrays:
        return {key.split(":", 1)[1]: arrays[key] for key in arrays if key.startswith(role)}


def predicate_for(listed):
    match listed["kind"]:
        case "count_below":
            return lambda count: count < listed["limit"]
        case "value_below":
            return lambda value: value.reshape(-1)[0] < listed["limit"]
        case "count_at_most_outer":
            return lambda inner, outer: inner <= outer
    assert listed["branches"] == list(range(-1, len(listed["thresholds"])))
    return lambda x: sum((x >= it).astype(np.int64) for it in listed["thresholds"]) - 1


def load_golden(name, path=None):
    case = CASES[name]
    predicates = {it["exec_name"]: predicate_for(it) for it in case["predicates"]}
    return tk.load(path or golden(name), outputs=case["outputs"] or None, predicates=predicates)


def assert_as_ccv(outputs, name):
    expected = golden_arrays(name, "out")
    assert list(outputs) == CASES[name]["outputs"]
    for key, got in outputs.items():
        assert (got.dtype, got.shape) == (expected[key].dtype, expected[key].shape)
        np.testing.assert_allclose(got, expected[key], 1e-4, 1e-5, err_msg=key)


def sql(path, statement, *parameters):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.text_factory = lambda text: text.decode(errors="surrogateescape")
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(statement, parameters)]


def edited(source, folder, statement, *parameters):
    path = shutil.copyfile(source, folder / "edited.sqlite3")
    sql(path, statement, *parameters)
    return path


def as_ccv_sees(source):
    """A copy without the extra tables."""
    path = shutil.copyfile(source, source.with_suffix(".plain"))
    for row in sql(path, "SELECT name FROM sqlite_master WHERE name GLOB 'tensorkiln_*'"):
        sql(path, f"DROP TABLE {row['name']}")
    return path


def ints(*numbers, length=0):
    return struct.pack(f"<{len(numbers)}i", *numbers).ljust(4 * length, b"\0") or None


def numbers_in(blob):
    return np.frombuffer(blob or b"", "<i4").tolist()


def info(*fields, size=(1, 1, 1), **at):
    """Ints and floats from byte 48 on; `at96=2` puts one at another offset."""
    block = bytearray(ints(*size, length=30))
    placed = {int(name[2:]): field for name, field in at.items()}
    for offset, field in (dict(zip(range(48, 120, 4), fields, strict=False)) | placed).items():
        struct.pack_into("<f" if isinstance(field, float) else "<i", block, offset, field)
    return bytes(block)


def hint(stride, begin, end=(0, 0)):
    return b"".join(ints(*pair, length=12) for pair in (stride, begin, end))


class Sketch:
    """Writes rows without the code under test. A graph's commands run in the order given."""

    def __init__(self, folder):
        self.path = shutil.copyfile(golden("mlp"), folder / "sketch.sqlite3")
        self.rows = {table: [] for table in NNC_TABLES}
        self.graphs = {0: {"p": -1}}

    def tensor(self, name, shape=None, dtype="float32", format=NHWC, graph=0, **columns):
        id = len(self._of("tensor_symbol", graph))
        if shape:
            kind = {"type": 1, "format": format, "datatype": DATATYPES[dtype]}
            columns |= {"dim": ints(*shape, length=12), **kind}
        self.rows["tensor_symbol"].append({"id": id, "graph": graph, "name": name, **columns})
        return id

    def alias(self, base, shape, stride, ofs=(0,), **columns):
        view = {"stride": ints(*stride, length=12), "ofs": ints(*ofs, length=12)}
        return self.tensor(None, shape, alias_ref=base + 1, **view, **columns)

    def bind(self, id, array, graph=0):
        kind = {"datatype": DATATYPES[array.dtype.name], "dim": ints(*array.shape, length=12)}
        self.rows["tensor_bind"].append({"id": id, "graph": graph, "data": array.tobytes(), **kind})

    def command(self, name, inputs, outputs, graph=0, **columns):
        code = COMMANDS[name.removesuffix("_BACKWARD")] + name.endswith("_BACKWARD")
        earlier = self._of("graph_exec_symbol", graph)
        for row in earlier[-1:]:
            row["outgoings"] = ints(len(earlier))
        slots = {"inputs": ints(*inputs), "outputs": ints(*outputs), "cmd_cmd": code}
        sizes = {"input_size": len(inputs), "output_size": len(outputs)}
        row = {"id": len(earlier), "graph": graph, **slots, **sizes, **columns}
        self.rows["graph_exec_symbol"].append(row)
        return row

    def sub_graph(self, parent=0, **columns):
        self.graphs[len(self.graphs)] = {"p": parent, **columns}
        return len(self.graphs) - 1

    def written(self):
        self.rows["graph"] = [self._graph_row(number) for number in self.graphs]
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            for table, rows in self.rows.items():
                connection.execute(f"DELETE FROM {table}")
                for row in rows:
                    columns, marks = ", ".join(row), ", ".join("?" * len(row))
                    statement = f"INSERT INTO {table} ({columns}) VALUES ({marks})"
                    connection.execute(statement, list(row.values()))
        return self.path

    def _graph_row(self, number):
        execs = len(self._of("graph_exec_symbol", number))
        children = [child for child, row in self.graphs.items() if row["p"] == number]
        return self.graphs[number] | {
            "graph": number,
            "tensor_symbol_size": len(self._of("tensor_symbol", number)),
            "exec_symbol_size": execs,
            "sources": ints(0),
            "destinations": ints(execs - 1),
            "sub_graphs": ints(*children),
        }

    def _of(self, table, graph):
        return [row for row in self.rows[table] if row["graph"] == graph]
