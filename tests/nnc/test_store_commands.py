"""`convert`, `inspect`, `verify` and `run` on graph stores and checkpoints."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nnc_files import CASES, DATA, edited, golden, golden_arrays, sql
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.cli import main

LAYER = model("(float[n, 3] x) => (y) { a = MatMul (x, w) \n y = Relu (a) }", w=floats(3, 4))


@pytest.fixture
def tensorkiln(tmp_path, monkeypatch, capsys):
    """Gives the standard output of a command that succeeds, or the error of one that `fails`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    Path("model.onnx").write_bytes(LAYER.SerializeToString())
    Path("tensor.tns").write_text("1 1 1 2.5\n2 2 2 1.5\n")
    np.savez("in.npz", x=floats(2, 3))
    for name in "checkpoint", "mlp", "while_count":
        shutil.copyfile(golden(name), f"{name}.sqlite3")

    def command(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["tensorkiln", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert exit.value.code == fails, err
        return err if fails else out

    return command


@pytest.mark.parametrize("options", ["", "--shape x=2,3 --strict-nnc"])
def test_a_converted_model_runs_and_compiles(tensorkiln, options):
    assert "wrote model.sqlite3" in tensorkiln(f"convert model.onnx model.sqlite3 {options}")
    tensorkiln("compile model.sqlite3 -o model.kiln")
    tensorkiln("convert model.kiln again.sqlite3")
    tensorkiln("run again.sqlite3 -i in.npz -o out.npz")
    expected = np.maximum(floats(2, 3) @ floats(3, 4), 0)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, 1e-5, 1e-6)
    summary = json.loads(tensorkiln("inspect model.sqlite3 --json"))
    assert summary["inputs"][0]["shape"] == [2 if options else "n", 3]
    assert (summary["operators"], summary["weight_bytes"]) == ({"MatMul": 1, "Relu": 1}, 48)
    assert summary["store"]["format_version"] == 1


def test_outputs_may_be_chosen(tensorkiln):
    np.savez("in.npz", **golden_arrays("mlp", "in"))
    tensorkiln("convert mlp.sqlite3 both.sqlite3 --keep logits --keep probs --strict-nnc")
    tensorkiln("run both.sqlite3 -i in.npz -o out.npz")
    assert list(np.load("out.npz")) == ["logits", "probs"]


@pytest.mark.parametrize(
    "path", [*map(golden, CASES), *sorted(DATA.glob("*.sqlite3"))], ids=lambda it: it.stem
)
def test_every_file_is_inspected_verified_and_converted(tensorkiln, path):
    shutil.copyfile(path, "given")
    assert tensorkiln("verify given") == "given: ok\n"
    tensorkiln("convert given copy")
    before, after = (json.loads(tensorkiln(f"inspect {it} --json")) for it in ("given", "copy"))
    for summary in before, after:
        summary.get("store", {}).pop("format_version", None)
    assert after == before


def test_inspect_says_what_cannot_be_run(tensorkiln):
    assert "cannot be run" in tensorkiln("inspect while_count.sqlite3")
    assert "Opaque" in tensorkiln("inspect while_count.sqlite3 --graph")
    (opaque,) = json.loads(tensorkiln("inspect while_count.sqlite3 --json"))["store"]["opaque"]
    assert (opaque["command"], opaque["name"]) == ("WHILE", "repeat")


def test_checkpoints_go_to_npz_and_back(tensorkiln):
    assert "5-bit palettes" in tensorkiln("inspect checkpoint.sqlite3")
    tensorkiln("convert checkpoint.sqlite3 arrays.npz")
    tensorkiln("convert arrays.npz back.sqlite3")
    for got in dict(np.load("arrays.npz")), tk.load_checkpoint("back.sqlite3"):
        np.testing.assert_equal(got, golden_arrays("checkpoint", "out"))
    tensorkiln("convert checkpoint.sqlite3 copy.sqlite3")
    assert sql("copy.sqlite3", "SELECT * FROM tensors") == sql(
        "checkpoint.sqlite3", "SELECT * FROM tensors"
    )
    np.savez("large.npz", w=floats(500))
    tensorkiln("convert large.npz small.sqlite3 --palette 6")
    (listed,) = json.loads(tensorkiln("inspect small.sqlite3 --json"))["tensors"]
    assert (listed["palette"]["bits"], listed["bytes"]) == (6, 64 * 4 + 375)


def test_a_graph_and_a_checkpoint_are_converted_into_one_file_and_out_of_it(tensorkiln, tmp_path):
    for source in "model.onnx", "in.npz", "model.onnx":
        tensorkiln(f"convert {source} both.sqlite3")
    tensorkiln("run both.sqlite3 -i in.npz")
    tensorkiln("convert both.sqlite3 out.npz")
    np.testing.assert_equal(dict(np.load("out.npz")), dict(np.load("in.npz")))
    assert tensorkiln("verify both.sqlite3") == "both.sqlite3: ok\n"
    edited("both.sqlite3", tmp_path, "UPDATE tensors SET data = zeroblob(length(data))")
    assert "does not match its checksum" in tensorkiln("verify edited.sqlite3", fails=True)


def test_sparse_tensors_are_a_kind_of_file_too(tensorkiln):
    tensorkiln("convert tensor.tns tensor.bin --base 0")
    assert json.loads(tensorkiln("inspect tensor.bin --json"))["shape"] == [3, 3, 3]
    assert tensorkiln("verify tensor.tns") == "tensor.tns: ok\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert model.onnx out.sqlite3 --strict-nnc", "no free sizes: input 'x', MatMul"),
        ("convert model.onnx out.onnx", "is saved as .sqlite3"),
        ("convert model.onnx out.sqlite3 --palette 4", "--palette means nothing for a model"),
        ("convert in.npz in.npz", "is already an input"),
        ("convert in.npz out.onnx", "a checkpoint goes to .npz or"),
        ("convert in.npz out.npz --palette 4", "cannot hold palettes"),
        ("convert absent.onnx out.sqlite3", "No such file"),
        ("inspect checkpoint.sqlite3 --graph", "a checkpoint, which has no graph"),
        ("run checkpoint.sqlite3", "is a checkpoint"),
        ("run while_count.sqlite3", "it needs predicates={'repeat' or (0, 1): function}"),
    ],
)
def test_mistakes_get_one_message(tensorkiln, line, message):
    assert message in tensorkiln(line, fails=True)
    assert not any(Path().glob("out.*"))


@pytest.mark.parametrize(("name", "table"), [("mlp", "tensor_bind"), ("checkpoint", "tensors")])
def test_verify_reads_every_weight(tensorkiln, tmp_path, name, table):
    tensorkiln(f"convert {name}.sqlite3 own")
    edited("own", tmp_path, f"UPDATE {table} SET data = zeroblob(length(data)) WHERE rowid = 2")
    assert "does not match its checksum" in tensorkiln("verify edited.sqlite3", fails=True)


def test_a_warm_start_does_not_open_the_database():
    tk.compile(golden("mlp"))
    script = "import sys, tensorkiln as tk; tk.compile(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, golden("mlp")], text=True)
    assert {"sqlite3", "onnx", "tensorkiln.operators"}.isdisjoint(modules.split())
