import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from splatt_cases import DAMAGED, FOLDER, write_damaged

import tensorkiln as tk


@pytest.fixture(autouse=True)
def tensors(tmp_path):
    for name in ("m3_i4_v4.bin", "m3_i4_v4.tns", "m4_i8_v4.bin", "mixed_base.tns"):
        shutil.copy(FOLDER / name, tmp_path)
    write_damaged(tmp_path)


def test_cpd_takes_splatts_flags_and_writes_its_files(tensorkiln):
    status, out, err = tensorkiln("cpd m3_i4_v4.tns -r 3 -i 5 --tol 0 -t 1 --seed 7 -s run -v")
    expected = tk.sparse.cpd(tk.sparse.load("m3_i4_v4.bin"), 3, max_iters=5, seed=7)
    assert (status, err) == (0, "")
    assert [line.split("fit = ")[1][:7] for line in out.splitlines() if "its =" in line] == [
        f"{fit:.5f}" for fit in expected.fits
    ]
    assert "factoring took" in out
    np.testing.assert_allclose(np.loadtxt("run.lambda.mat"), expected.weights, rtol=1e-6)
    for number, factor in enumerate(expected.factors, 1):
        np.testing.assert_allclose(np.loadtxt(f"run.mode{number}.mat"), factor, atol=1e-8)


def test_cpd_says_which_flags_do_nothing_and_can_write_nothing(tensorkiln):
    status, _, err = tensorkiln("cpd m3_i4_v4.bin --rank 3 --nowrite --csf all --precision fp32")
    assert (status, err) == (0, "notice: --reg, --csf and --tile have no effect\n")
    assert not list(Path().glob("*.mat"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cpd short.bin", "cut short"),
        ("cpd m3_i4_v4.bin -r 0", "rank must be"),
        ("cpd m3_i4_v4.bin -s absent/run", "absent is not a writable folder"),
        ("cpd m3_i4_v4.bin -d 2,2", "given as 2x2x1"),
        ("cpd m3_i4_v4.bin --precision bf16", "fp64, fp32"),
        ("cpd m4_i8_v4.bin -r 4096", "mode 2 has size 4,294,967,296"),
        ("convert m3_i4_v4.bin out.sqlite3", "goes to .bin, .tns or .tns.gz"),
        *((f"verify {name}", message) for name, (_, message) in DAMAGED.items()),
    ],
)
def test_bad_input_gets_one_message(tensorkiln, line, message):
    status, out, err = tensorkiln(line)
    assert (status, err.count("\n")) == (1, 1)
    assert message in err
    assert "its =" not in out


def test_a_launcher_of_another_mpi_is_noticed(tensorkiln, monkeypatch):
    class Alone:
        def Get_size(self):
            return 1

    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setattr("tensorkiln.distributed.communicator.world", Alone)
    status, _, err = tensorkiln("cpd m3_i4_v4.bin")
    assert status == 1
    assert "does not belong to the MPI library" in err


def test_inspect_and_verify_know_tensors_by_their_content(tensorkiln):
    summary = json.loads(tensorkiln("inspect m4_i8_v4.bin --json").out)
    assert (summary["shape"], summary["nnz"]) == ([4, 6, 2**32, 5], 19)
    assert (summary["index_width"], summary["value_width"]) == (8, 4)
    for name in ("m3_i4_v4.bin", "m3_i4_v4.tns"):
        shutil.copy(name, "ratings.dat")
        assert "203" in tensorkiln("inspect ratings.dat").out
        assert tensorkiln("verify ratings.dat") == (0, "ratings.dat: ok\n", "")
    shutil.copy("model.onnx", "model.bin")
    assert "Gather" in tensorkiln("inspect model.bin").out


def test_convert_round_trips_and_takes_a_base(tensorkiln):
    assert tensorkiln("convert m3_i4_v4.bin t.tns.gz").status == 0
    assert tensorkiln("convert t.tns.gz t.bin").status == 0
    assert Path("t.bin").read_bytes() == Path("m3_i4_v4.bin").read_bytes()
    shapes = {"": (3, 5, 7), "--base 0": (3, 5, 7), "--base per-mode": (3, 4, 6)}
    for flags, shape in shapes.items():
        assert tensorkiln(f"convert mixed_base.tns t.bin {flags}").err == ""
        assert tk.sparse.load("t.bin").shape == shape
        assert " x ".join(map(str, shape)) in tensorkiln(f"cpd mixed_base.tns -i 1 {flags}").out
    assert "base must be 0, 1 or 'per-mode'" in tensorkiln("verify mixed_base.tns --base 2").err
