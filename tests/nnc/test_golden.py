"""Files that ccv wrote must give what ccv computed, and keep their rows when they are saved."""

import numpy as np
import pytest
from nnc_files import (
    CASES,
    GRAPH_CASES,
    NNC_TABLES,
    Sketch,
    assert_as_ccv,
    golden,
    golden_arrays,
    ints,
    load_golden,
    sql,
)

import tensorkiln as tk
from tensorkiln.graph.interface import Interface


@pytest.mark.parametrize("name", GRAPH_CASES)
def test_results_are_ccvs_also_after_saving(name, backend, tmp_path):
    graph, inputs = load_golden(name), golden_arrays(name, "in")
    assert_as_ccv(tk.compile(graph, backend).run(inputs), name)
    tk.save(graph, tmp_path / "saved.sqlite3")
    assert_as_ccv(tk.compile(tmp_path / "saved.sqlite3", backend).run(inputs), name)


@pytest.mark.parametrize("name", GRAPH_CASES)
def test_results_are_ccvs_after_an_edit(name, tmp_path):
    """An edited graph is written anew, not as its rows."""
    graph = load_golden(name)
    graph.add_output("again", graph.outputs[0])
    tk.save(graph, tmp_path / "saved.sqlite3")
    outputs = tk.compile(tmp_path / "saved.sqlite3", "reference").run(golden_arrays(name, "in"))
    np.testing.assert_array_equal(outputs.pop("again"), outputs[CASES[name]["outputs"][0]])
    assert_as_ccv(outputs, name)


def rows_of(path):
    tables = {table: sql(path, f"SELECT * FROM {table} ORDER BY rowid") for table in NNC_TABLES}
    for row in tables["tensor_symbol"]:
        row["flags"] = int(row["flags"])
    return tables


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"checkpoint", "stale_rows"}))
def test_saving_keeps_every_cell(name, tmp_path):
    tk.save(load_golden(name), tmp_path / "once.sqlite3")
    tk.save(tk.load(tmp_path / "once.sqlite3"), tmp_path / "twice.sqlite3")
    assert rows_of(tmp_path / "twice.sqlite3") == rows_of(golden(name))


def test_stale_rows_are_not_saved(tmp_path):
    tk.save(load_golden("stale_rows"), tmp_path / "saved.sqlite3")
    rows = rows_of(tmp_path / "saved.sqlite3")
    (graph,) = rows["graph"]
    assert len(rows["tensor_symbol"]) == graph["tensor_symbol_size"]
    assert len(rows["graph_exec_symbol"]) == graph["exec_symbol_size"]


def test_offsets_are_saved_so_that_ccv_reads_them_whole(tmp_path):
    tk.save(load_golden("alias_concat_slice"), tmp_path / "saved.sqlite3")
    shifted = "SELECT flags FROM tensor_symbol WHERE ofs != zeroblob(48)"
    assert {row["flags"] for row in sql(tmp_path / "saved.sqlite3", shifted)} == {b"0" * 48}


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("mlp", ["x"], ["probs"]),
        ("dead_symbols", ["x"], ["y"]),
        ("auto_shapes", ["image", "v"], ["pool", "act", "shifted"]),
        ("bind_no_data", ["x"], ["y"]),
    ],
)
def test_outputs_are_by_default_what_nothing_reads(name, inputs, outputs):
    graph = tk.load(golden(name))
    assert ([x.name for x in graph.inputs], graph.output_names) == (inputs, outputs)


@pytest.mark.parametrize(("name", "devices"), [("parallel_2", 2), ("parallel_3", 3)])
def test_replicas_run_side_by_side(name, devices, backend):
    graph = tk.load(golden(name), outputs=["new_w"])
    generator, rows = np.random.default_rng(0), sql(golden(name), "SELECT * FROM graph")
    inputs = {it.name: generator.random(it.shape, np.float32) for it in Interface.of(graph).inputs}
    assert rows[0]["parallel_count"] == devices
    batches = [x for x in inputs.values() if x.shape == (4, 3)]
    slopes = [x for x in inputs.values() if x.shape == (4, 2)]
    assert len(batches) == len(slopes) == devices
    program = tk.compile(graph, backend)
    still = program.run({key: x * (x.shape != (4, 2)) for key, x in inputs.items()})["new_w"]
    ratios = (still - program.run(inputs)["new_w"]) / sum(
        map(lambda g, x: g.T @ x, slopes, batches)
    )
    assert ratios.min() > 0
    np.testing.assert_allclose(ratios, ratios.mean(), 1e-3)


def test_inputs_that_no_output_needs_are_optional(backend):
    inputs, expected = (golden_arrays("backward_mlp", role) for role in ("in", "out"))
    program = tk.compile(tk.load(golden("backward_mlp"), outputs=["probs"]), backend)
    assert [it.name for it in program.interface.optional] == ["labels", "d_loss"]
    for given in inputs, {"x": inputs["x"]}, inputs:
        np.testing.assert_allclose(program.run(given)["probs"], expected["probs"], 1e-4, 1e-5)


def test_maps_may_name_rows_that_were_freed_since(tmp_path):
    """As when ccv's simplifier prunes a gradient: the tables get shorter, and the maps stay."""
    sketch = Sketch(tmp_path)
    sketch.command("TANH", [sketch.tensor("x", (2,))], [sketch.tensor("y", (2,))])
    sketch.graphs[0] |= {
        "backward_tensor_symbol_size": 2,
        "backward_tensor_symbol_idx": ints(3, 2),
        "backward_exec_symbol_size": 4,
        "backward_exec_symbol_idx": ints(-1, -1, -1, 1),
    }
    tk.save(tk.load(sketch.written()), tmp_path / "saved")
    query = "SELECT backward_tensor_symbol_idx, backward_exec_symbol_idx FROM graph"
    assert sql(tmp_path / "saved", query) == sql(sketch.path, query)
