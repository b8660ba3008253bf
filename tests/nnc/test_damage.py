"""Damage gives an error that says where it is, and no failure costs the old file."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from nnc_files import NNC_TABLES, as_ccv_sees, edited, golden, golden_arrays, ints, load_golden, sql
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.formats.nnc.codes import COMMANDS

EXECS, TENSORS = "UPDATE graph_exec_symbol SET", "UPDATE tensor_symbol SET"
LAYER = model("(float[2, 3] x) => (y) { a = MatMul (x, w) \n y = Relu (a) }", w=floats(3, 4))


@pytest.fixture
def saved(tmp_path):
    tk.save(tk.load(LAYER), tmp_path / "model.sqlite3")
    return tmp_path / "model.sqlite3"


def blob(*numbers):
    return f"x'{ints(*numbers).hex()}'"


@pytest.mark.parametrize(
    ("name", "statement", "message"),
    [
        ("mlp", "UPDATE tensor_bind SET data = substr(data, 1, 8)", "tensor_bind, id .*cut short"),
        ("mlp", "UPDATE tensor_bind SET data = x''", "tensor_bind.*cut short"),
        ("mlp", f"UPDATE tensor_bind SET dim = {blob(2**30, 2**8)}", "tensor_bind.*cut short"),
        ("mlp", f"UPDATE tensor_bind SET dim = {blob(1)}", r"tensor_symbol.*is given float32\[1\]"),
        ("mlp", "UPDATE tensor_bind SET datatype = 8192", "tensor_symbol.*is given int32"),
        ("mlp", "UPDATE tensor_bind SET datatype = 263172", "tensor_bind.*palettised"),
        ("mlp", "UPDATE tensor_bind SET id = id + 90", "tensor_bind.*out of range"),
        ("mlp", "UPDATE tensor_bind SET graph = 3", "tensor_bind.*no such graph"),
        ("mlp", f"{EXECS} inputs = substr(inputs, 1, 4) WHERE id = 0", "id 0.*inputs should have"),
        ("mlp", f"{EXECS} outputs = x'0100' WHERE id = 1", "id 1 of graph 0.*outputs: it is cut"),
        ("mlp", f"{EXECS} outputs = {blob(99)} WHERE id = 1", "id 1.*outputs holds 99"),
        ("mlp", f"{EXECS} inputs = {blob(-7)} WHERE id = 1", "id 1.*inputs holds -7"),
        ("mlp", f"{EXECS} inputs = {blob(-2)} WHERE id = 1", "id 1.*loop that is not there"),
        ("mlp", f"{EXECS} inputs = {blob(-1)} WHERE id = 1", "id 1.*needs a tensor in input 0"),
        ("mlp", f"{EXECS} outgoings = {blob(99)} WHERE id = 1", "id 1.*outgoings holds 99"),
        ("mlp", f"{EXECS} outgoings = {blob(0, 2)} WHERE id = 1", "form a cycle"),
        ("mlp", f"{EXECS} outgoings = NULL WHERE id = 1", "no command lies on a path"),
        ("mlp", f"{EXECS} flags = 'soon' WHERE id = 1", "id 1.*flags: it is not an integer"),
        ("mlp", f"{EXECS} cmd_info = substr(cmd_info, 1, 50)", "GEMM.*cmd_info has 50 bytes"),
        ("mlp", f"{TENSORS} alias_ref = 99 WHERE id = 0", r"id 0 of graph 0 \('x'\): alias_ref"),
        ("mlp", f"{TENSORS} alias_ref = 1 WHERE id = 0", "names an alias"),
        ("mlp", f"{TENSORS} p_ref = 1 WHERE id = 0", "p_ref holds 1"),
        ("mlp", f"{TENSORS} flags = -2147483648 WHERE id = 0", "'x'.*marked as dead"),
        ("mlp", f"{TENSORS} dim = NULL WHERE id = 0", "'x'.*has no shape"),
        ("mlp", f"{TENSORS} dim = {blob(-3)} WHERE id = 0", "'x'.*negative size"),
        ("mlp", f"{TENSORS} datatype = 7 WHERE id = 0", "'x'.*datatype 0x7"),
        ("mlp", "DELETE FROM tensor_symbol WHERE id = 2", "tensor_symbol lacks id 2 of graph 0"),
        ("mlp", "UPDATE graph SET exec_symbol_size = 2000000000", "graph_exec_symbol lacks id"),
        ("mlp", f"UPDATE graph SET sources = {blob(99)}", "graph, row 0: sources holds 99"),
        ("mlp", f"UPDATE graph SET sub_graphs = {blob(0)}", "graph, row 0.*cycle"),
        ("mlp", "DELETE FROM graph", "no row 0"),
        ("mlp", "ALTER TABLE graph DROP COLUMN sources", "table graph: no such column: sources"),
        *(("mlp", f"DROP TABLE {table}", f"table {table} is missing") for table in NNC_TABLES),
        ("alias_reshape", f"{TENSORS} ofs = {blob(50)} WHERE alias_ref", "views elements"),
        ("while_nested", f"UPDATE graph SET sub_graphs = {blob(1)} WHERE graph = 2", "2.*cycle"),
        ("while_nested", "DELETE FROM graph WHERE graph = 2", "names graph 2, which is missing"),
        ("while_count", f"{EXECS} graph_ref = {blob(2)} WHERE flags = 16", "graph_ref holds 2"),
        ("while_count", f"{TENSORS} assign_ref = 99 WHERE assign_ref", "assign_ref holds 99"),
        ("while_count", f"{EXECS} p_while_inputs = {blob(99)}", "p_while_inputs holds 99"),
        ("backward_mlp", f"UPDATE graph SET backward_tensor_symbol_idx = {blob(1)}", "should have"),
        ("mlp", "UPDATE graph SET backward_tensor_symbol_size = 1, "
         f"backward_tensor_symbol_idx = {blob(99)}", "backward_tensor_symbol_idx holds 99"),
    ],
)  # fmt: skip
def test_damage_to_ccvs_rows_is_located(tmp_path, name, statement, message):
    with pytest.raises(tk.Error, match=f"(?s){message}"):
        tk.compile(edited(golden(name), tmp_path, statement), "reference")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE tensor_bind SET data = zeroblob(48) WHERE data NOTNULL", r"\('w'\).*checksum"),
        ("UPDATE tensor_bind SET data = x'00' WHERE data NOTNULL", "tensor_bind.*cut short"),
        ("UPDATE tensor_bind SET data = NULL", r"\('w'\).*no float32\[3, 4\] is bound"),
        ("DELETE FROM tensor_bind", "table tensor_bind is damaged"),
        (f"{EXECS} outputs = {blob(99)}", "graph_exec_symbol, id 0.*outputs holds 99"),
        (f"{EXECS} cmd_cmd = {COMMANDS['TANH']}", "table graph_exec_symbol is damaged"),
        ("UPDATE tensorkiln_node SET operator = 'Tanh' WHERE position", "table tensorkiln_node is"),
        ("DROP TABLE tensorkiln_value", "tensorkiln_value is missing"),
        ("DROP TABLE tensorkiln_version", "tensorkiln_version is missing"),
        ("DROP TABLE tensorkiln_checksum", "tensorkiln_checksum is missing"),
        ("DROP TABLE graph", "table graph is missing"),
        ("UPDATE tensorkiln_version SET format_version = 2", "version 2, and needs a newer"),
        ("DELETE FROM tensorkiln_version", "must have one row"),
    ],
)  # fmt: skip
def test_damage_to_a_store_is_located(tmp_path, saved, statement, message):
    with pytest.raises(tk.Error, match=f"edited.sqlite3: .*{message}"):
        tk.load(edited(saved, tmp_path, statement))


def test_a_weight_of_ccvs_gets_a_checksum_when_it_is_saved(tmp_path):
    tk.save(load_golden("mlp"), tmp_path / "saved")
    zeroed = "UPDATE tensor_bind SET data = zeroblob(length(data))"
    with pytest.raises(tk.FormatError, match=r"tensor_bind.*does not match its checksum"):
        tk.load(edited(tmp_path / "saved", tmp_path, zeroed))


def test_an_edit_is_accepted_once_its_checksum_is_gone(saved):
    sql(saved, "UPDATE tensorkiln_node SET operator = 'Neg' WHERE operator = 'Relu'")
    sql(saved, "DELETE FROM tensorkiln_checksum WHERE name = 'tensorkiln_node'")
    sql(saved, "UPDATE tensor_bind SET data = ? WHERE data NOTNULL", np.ones(12, "f4").tobytes())
    sql(saved, "UPDATE tensorkiln_weight SET checksum = NULL")
    assert tk.compile(saved).run({"x": np.ones((2, 3), "f4")})["y"].tolist() == [[-3] * 4] * 2


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE tensorkiln_node SET inputs = '[-1]'",
        "UPDATE tensorkiln_node SET operator = 'eval'",
        "UPDATE tensorkiln_node SET attributes = '{\"colour\": 1}'",
        "UPDATE tensorkiln_node SET operator = 'Switch', attributes = "
        '\'{"branches": [{"graph": 0}], "types": []}\'',
        "UPDATE tensorkiln_node SET outputs = '[0]'",
        "UPDATE tensorkiln_graph SET guards = 'null'",
        "UPDATE tensorkiln_value SET weight = 7",
        "UPDATE tensorkiln_value SET shape = '[\"n\"]'",
        "UPDATE tensorkiln_weight SET shape = '[1.5]'",
        "UPDATE tensorkiln_model SET content = 'other'",
        "DELETE FROM tensorkiln_graph",
        "DELETE FROM tensorkiln_model",
    ],
)
def test_a_malformed_edit_is_refused_without_checksums(saved, statement):
    sql(saved, "DELETE FROM tensorkiln_checksum")
    sql(saved, statement)
    with pytest.raises(tk.Error, match=r"model\.sqlite3: "):
        tk.load(saved)


def test_no_changed_byte_gives_a_wrong_answer(saved):
    content, inputs = saved.read_bytes(), {"x": floats(2, 3)}
    expected, refused = tk.compile(content, "reference").run(inputs), 0
    for place in np.flatnonzero(np.frombuffer(content, np.uint8))[::13]:
        damaged = bytearray(content)
        damaged[place] ^= 1
        try:
            np.testing.assert_equal(tk.compile(damaged, "reference").run(inputs), expected)
        except tk.Error:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("length", [0, 10, 16, 100, 5000, -4096])
def test_a_file_that_is_cut_short_is_refused(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(tk.FormatError, match=r"model\.sqlite3"):
        tk.load(saved)


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "notes.sqlite3").write_text("These are my notes.\n" * 100)
    with pytest.raises(tk.FormatError, match=r"notes\.sqlite3 is not .* an SQLite database"):
        tk.load(tmp_path / "notes.sqlite3")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("cmd_cmd = 305419896", "command 0x12345678 'op_probs': tensorkiln does not know"),
        ("cmd_cmd = -976512628", "LSTM 'op_probs'"),
        ("cmd_info = substr(cmd_info, 1, 112)", "SOFTMAX 'op_probs': its cmd_info has 112 bytes"),
    ],
)
def test_an_opaque_command_is_loaded_and_saved_but_not_run(tmp_path, backend, change, message):
    path = edited(golden("mlp"), tmp_path, f"{EXECS} {change} WHERE name = 'op_probs'")
    graph, query = tk.load(path), "SELECT cmd_cmd, cmd_info FROM graph_exec_symbol WHERE name = ?"
    for name in "untouched", "changed":
        tk.save(graph, tmp_path / name)
        assert sql(tmp_path / name, query, "op_probs") == sql(path, query, "op_probs")
        for source in graph, tmp_path / name, as_ccv_sees(tmp_path / name):
            with pytest.raises(tk.UnsupportedError, match=message):
                tk.compile(source, backend)
        graph.add_output(name, graph.inputs[0])
    logits = tk.compile(tk.load(path, ["logits"]), backend).run(golden_arrays("mlp", "in"))
    np.testing.assert_allclose(logits["logits"], golden_arrays("mlp", "out")["logits"], 1e-4, 1e-5)


def test_loading_writes_nothing_even_with_a_write_ahead_log(tmp_path):
    folder = tmp_path / "odd? #1 %41"
    folder.mkdir()
    path = shutil.copyfile(golden("mlp"), folder / "model.sqlite3")
    sql(path, "PRAGMA journal_mode = WAL")
    before = (folder.stat().st_mtime_ns, path.stat().st_mtime_ns)
    assert len(tk.load(path)) == len(tk.load(path.read_bytes())) > 0
    assert (folder.stat().st_mtime_ns, path.stat().st_mtime_ns) == before


def test_changes_that_are_still_in_a_log_are_seen(tmp_path):
    path = shutil.copyfile(golden("mlp"), tmp_path / "model.sqlite3")
    with closing(sqlite3.connect(path, isolation_level=None)) as editor:
        editor.execute("PRAGMA journal_mode = WAL")
        assert tk.compile(path).interface.inputs[0].name == "x"
        editor.execute(f"{TENSORS} name = 'renamed' WHERE name = 'x'")
        assert tk.compile(path).interface.inputs[0].name == "renamed"


@pytest.mark.parametrize(
    ("script", "log", "name"),
    [
        (f"PRAGMA journal_mode = WAL; {TENSORS} name = 'new' WHERE name = 'x'", "-wal", "new"),
        (
            f"PRAGMA cache_size = 1; BEGIN; {TENSORS} name = 'new' WHERE name = 'x';"
            "UPDATE tensor_bind SET data = zeroblob(100000)",
            "-journal",
            "x",
        ),
    ],
)
def test_what_a_crashed_editor_left_is_read_and_not_touched(tmp_path, script, log, name):
    path, folder = shutil.copyfile(golden("mlp"), tmp_path / "open"), tmp_path / "left"
    folder.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as editor:
        editor.executescript(script)
        for suffix in "", log:
            shutil.copyfile(f"{path}{suffix}", folder / f"model{suffix}")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert tk.load(folder / "model").inputs[0].name == name
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: tk.save(LAYER, path), "takes a graph"),
        (lambda path: tk.save(tk.load(LAYER), 3), "to a path"),
        (lambda path: tk.save(tk.load(LAYER), path.parent), "not a regular file"),
        (lambda path: tk.save(tk.load(LAYER), path / "deeper"), "cannot write"),
        (lambda path: tk.save(tk.load(LAYER), path, shapes={"z": (1,)}), "shapes names 'z'"),
        (lambda path: tk.load(golden("mlp"), outputs="probs"), "list of names"),
        (lambda path: tk.load(golden("mlp"), outputs=[]), "at least one"),
        (lambda path: tk.load(golden("mlp"), outputs=["z"]), "no tensor 'z'; there are 'x'"),
        (lambda path: tk.load(golden("dead_symbols"), outputs=["beyond"]), "no command that runs"),
        (lambda path: tk.load(golden("checkpoint")), "is a checkpoint"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, call, message):
    with pytest.raises(tk.Error, match=message):
        call(tmp_path / "new.sqlite3")
    assert not (tmp_path / "new.sqlite3").exists()
