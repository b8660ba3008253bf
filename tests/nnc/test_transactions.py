"""Saving into a file that has other content, other users, or no room."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from nnc_files import DATA, golden, sql
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.formats.nnc import checkpoints, database, manifest, store


def constant_graph(value, size=2):
    return tk.load(model("() => (y) { y = Identity (w) }", w=np.full(size, value, np.float32)))


def value_in(path):
    return result(tk.compile(path, "reference"))[0]


def connection_to(path):
    return closing(sqlite3.connect(path, isolation_level=None))


@pytest.fixture
def path(tmp_path):
    tk.save(constant_graph(1), tmp_path / "model.sqlite3")
    return tmp_path / "model.sqlite3"


@pytest.mark.parametrize("mode", ["delete", "persist", "wal"])
def test_a_users_own_tables_and_settings_are_kept(path, mode):
    others = "SELECT sql FROM sqlite_master WHERE name GLOB 'my_*' ORDER BY name"
    tk.save_checkpoint({"w": floats(2)}, path)
    with connection_to(path) as editor:
        editor.executescript(f"""
            PRAGMA journal_mode = {mode}; PRAGMA user_version = 7;
            CREATE TABLE my_notes (tensor REFERENCES tensors ON DELETE CASCADE);
            INSERT INTO my_notes (rowid, tensor) VALUES (5, 'w');
            CREATE VIEW my_view AS SELECT name FROM tensorkiln_weight;
            CREATE INDEX my_index ON Tensor_Symbol (name);
            CREATE TRIGGER my_trigger AFTER INSERT ON tensors BEGIN DELETE FROM my_notes; END""")
        before = editor.execute(others).fetchall()
        tk.save(constant_graph(2), path)
        tk.save_checkpoint({"v": floats(2)}, path)
        assert editor.execute(others).fetchall() == before
        kept = editor.execute("SELECT my_notes.rowid, * FROM my_notes, my_view").fetchall()
        assert kept == [(5, "w", "w")]
        settings = "SELECT * FROM pragma_journal_mode, pragma_user_version, pragma_integrity_check"
        assert editor.execute(settings).fetchall() == [(mode, 7, "ok")]
        assert value_in(path) == 2
    assert list(tk.load_checkpoint(path)) == ["v"]


@pytest.mark.parametrize("first", [DATA / "1-checkpoint.sqlite3", golden("checkpoint")])
def test_a_graph_and_a_checkpoint_survive_each_other(first, tmp_path):
    path = shutil.copyfile(first, tmp_path / "both.sqlite3")
    tk.save(constant_graph(1), path)
    np.testing.assert_equal(tk.load_checkpoint(path), tk.load_checkpoint(first))
    tensors = {"w": floats(3), "graph": floats(4), "tensorkiln_node": floats(5)}
    tk.save_checkpoint(tensors, path)
    assert value_in(path) == 1
    tk.save(constant_graph(2), path)
    np.testing.assert_equal(tk.load_checkpoint(path), tensors)
    sql(path, "UPDATE tensors SET data = zeroblob(12) WHERE name = 'w'")
    sql(path, "UPDATE tensorkiln_value SET name = 'edited'")
    for load in tk.load, tk.load_checkpoint:
        with pytest.raises(tk.FormatError, match="is damaged"):
            load(path)


def test_a_checkpoint_may_join_a_graph_of_ccvs(tmp_path):
    path = shutil.copyfile(golden("mlp"), tmp_path / "both.sqlite3")
    tk.save_checkpoint({"graph": floats(2)}, path)
    assert str(tk.load(path)) == str(tk.load(golden("mlp")))
    np.testing.assert_equal(tk.load_checkpoint(path), {"graph": floats(2)})


def test_the_names_of_a_graphs_checksums_are_those_of_its_tables():
    assert {table.name for table in store._CHECKED_TABLES} == manifest.GRAPH_TABLE_NAMES


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("DROP TABLE graph; CREATE TABLE Graph (mine)", "table graph has other columns"),
        ("ALTER TABLE tensor_bind ADD COLUMN note", "table tensor_bind has other columns"),
        ("UPDATE tensorkiln_version SET format_version = 2", "needs a newer tensorkiln"),
        ("BEGIN IMMEDIATE", "database is locked"),
        ("BEGIN; SELECT * FROM graph", "database is locked"),
    ],
)
def test_a_save_that_would_lose_something_is_refused(path, script, message, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.01)
    with connection_to(path) as editor:
        editor.executescript(script)
        before = list(editor.iterdump())
        with pytest.raises(tk.Error, match=message):
            tk.save(constant_graph(2), path)
        editor.commit()
        assert list(editor.iterdump()) == before


@pytest.mark.parametrize("content", [b"x", b"my notes\n" * 200])
def test_a_file_that_is_no_database_is_not_replaced(tmp_path, content):
    (path := tmp_path / "notes").write_bytes(content)
    with pytest.raises(tk.OptionError, match="not a database"):
        tk.save_checkpoint({}, path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["notes"], content)


def test_links_and_permissions_stay(tmp_path):
    link, path = tmp_path / "link", tmp_path / "model.sqlite3"
    link.symlink_to(path)
    tk.save(constant_graph(1), link)
    path.chmod(0o640)
    tk.save(constant_graph(2), link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, value_in(path)) == (True, 0o640, 2)


def test_nothing_of_a_larger_graph_remains(path):
    size = path.stat().st_size
    tk.save(constant_graph(1234.5, 10**5), path)
    tk.save(constant_graph(2), path)
    assert np.float32([1234.5] * 2).tobytes() not in path.read_bytes()
    assert path.stat().st_size == size


def test_the_log_of_a_deleted_file_does_not_reach_a_new_one(path):
    with connection_to(path) as editor:
        editor.executescript("PRAGMA journal_mode = WAL; DROP TABLE tensorkiln_node")
        shutil.copyfile(f"{path}-wal", path.with_name("new-wal"))
    tk.save(constant_graph(2), path.with_name("new"))
    assert value_in(path.with_name("new")) == 2


def test_a_file_that_appears_during_a_first_save_is_updated(tmp_path):
    path = tmp_path / "both.sqlite3"

    def tensors():
        if not path.exists():
            tk.save(constant_graph(1), path)
        yield checkpoints.StoredTensor.of("w", floats(2))

    checkpoints.write_checkpoint(tensors, path, 8)
    assert (value_in(path), list(tk.load_checkpoint(path))) == (1, ["w"])
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_load_sees_what_is_committed_and_leaves_this_process_its_locks(path, mode):
    probe = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute(sys.argv[2])"
    with connection_to(path) as editor:
        editor.executescript(f"PRAGMA journal_mode = {mode}; BEGIN; DROP TABLE tensorkiln_node")
        assert result(tk.compile(path))[0] == 1
        taking = "BEGIN IMMEDIATE" if mode == "delete" else "PRAGMA journal_mode = DELETE"
        rival = subprocess.run([sys.executable, "-c", probe, path, taking], capture_output=True)
        assert b"database is locked" in rival.stderr


@pytest.mark.parametrize("mode", ["delete", "wal", "new"])
def test_a_full_disk_leaves_the_old_content(path, mode):
    graph, limits = constant_graph(2, 10**6), resource.getrlimit(resource.RLIMIT_FSIZE)
    sql(path, f"PRAGMA journal_mode = {mode}")
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(tk.OptionError, match="cannot write"):
            tk.save(graph, path.with_name("new") if mode == "new" else path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], before)


KILLED_SAVE = """
import os, sys, numpy as np, tensorkiln as tk
from tensorkiln.formats.nnc import manifest
manifest.write_checksums = lambda *_: os.kill(os.getpid(), 9)
tk.save_checkpoint({"w": np.zeros(2 * 10**6)}, sys.argv[1])
"""


@pytest.mark.parametrize("mode", ["delete", "wal", "new"])
def test_a_kill_leaves_the_old_content_and_the_next_save_tidies_up(path, mode):
    old = {"w": floats(10**6)}
    tk.save_checkpoint(old, path)
    sql(path, f"PRAGMA journal_mode = {mode}")
    target = path.with_name("new") if mode == "new" else path
    assert subprocess.call([sys.executable, "-c", KILLED_SAVE, target]) == -signal.SIGKILL
    assert len(os.listdir(path.parent)) > 1
    np.testing.assert_equal(tk.load_checkpoint(path), old)
    tk.save(constant_graph(2), path)
    np.testing.assert_equal(tk.load_checkpoint(path), old)
    assert os.listdir(path.parent) == [path.name]
