"""NNC's files, with their tensors marked as a GPU's memory."""

import pytest
from nnc_files import assert_as_ccv, edited, golden, golden_arrays, load_golden, sql

import tensorkiln as tk

SECOND_GPU = 258


@pytest.mark.parametrize("name", ["mlp", "convnet_nhwc", "minimize_sgd", "while_value"])
def test_a_file_for_a_gpu_loads_runs_and_saves(name, gpu, tmp_path):
    path = edited(golden(name), tmp_path, "UPDATE tensor_symbol SET type = ?", SECOND_GPU)
    sql(path, "UPDATE tensor_bind SET type = ?", SECOND_GPU)
    graph, inputs = load_golden(name, path), golden_arrays(name, "in")
    for backend in gpu, "cpu":
        assert_as_ccv(tk.compile(graph, backend).run(inputs), name)
    tk.save(graph, saved := tmp_path / "saved.sqlite3")
    for table in "tensor_symbol", "tensor_bind":
        assert sql(saved, f"SELECT DISTINCT type FROM {table}") == [{"type": SECOND_GPU}]
