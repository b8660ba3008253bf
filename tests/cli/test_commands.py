import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import model

from tensorkiln.formats.container.kiln.programs import ProgramFile


@pytest.mark.parametrize(
    ("inputs", "expected"), [("-i in.npz", [[3, 4]]), ("-i x=x.npy -i i=i.npy", [[1, 2]])]
)
def test_run_writes_the_outputs(tensorkiln, backend, inputs, expected):
    status, out, err = tensorkiln(f"run model.onnx {inputs} -o out.npz --backend {backend}")
    assert (status, err) == (0, "")
    assert "float32[1, 2]" in out
    with np.load("out.npz") as outputs:
        assert outputs["file"].tolist() == expected


def test_sequences_and_maps_go_in_as_they_come_out(tensorkiln):
    text = """(seq(float[]) s, map(int64, float) m) => (y, z) {
        y = SequenceErase(s) z = ai.onnx.ml.DictVectorizer <int64_vocabulary = [7, 3]> (m)
    }"""
    Path("parts.onnx").write_bytes(model(text).SerializeToString())
    items = {"s[0]": np.float32([1, 2]), "s[1]": np.float32([3])}
    np.savez("parts.npz", **items, **{"m[keys]": [3], "m[values]": [0.5]})
    assert tensorkiln("run parts.onnx -i parts.npz -o out.npz --backend reference").status == 0
    with np.load("out.npz") as outputs:
        assert {name: it.tolist() for name, it in outputs.items()} == {
            "y[0]": [1, 2],
            "z": [[0, 0.5]],
        }


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="a pipe has no path here")
@pytest.mark.parametrize(("file", "inputs"), [("in.npz", "-i {}"), ("x.npy", "-i x={} -i i=i.npy")])
def test_inputs_may_come_from_a_pipe(tensorkiln, file, inputs):
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(Path(file).read_bytes())
    command = f"run model.onnx --backend reference {inputs}"
    with open(reader):
        piped = tensorkiln(command.format(f"/dev/fd/{reader}"))
    assert piped.status == 0
    assert piped == tensorkiln(command.format(file))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx -i in.npz", "absent.onnx: No such file"),
        ("short.onnx -i in.npz", "short.onnx is not an ONNX model, or is cut short"),
        ("model.onnx -i x=x.npy", "input 'i' is missing"),
        ("model.onnx -i in.npz -i z=x.npy", "there is no input 'z'"),
        ("model.onnx -i in.npz -i x=x.npy", "input 'x' is given twice"),
        ("model.onnx -i x=i.npy -i i=i.npy", "input 'x' must be float32, not int64"),
        ("model.onnx -i x.npy", "name its input: -i NAME=x.npy"),
        ("model.onnx -i absent.npz", "cannot read absent.npz"),
        ("model.onnx -i model.onnx", "model.onnx is not a .npy or .npz file"),
        ("model.onnx -i objects.npz", "objects.npz is not a .npy or .npz file of numbers"),
        ("model.onnx -i far.npz", "index 1000000000 is out of range"),
        ("model.onnx -i in.npz --threads 0", "threads must be"),
        ("model.onnx -i in.npz -o absent/out.npz", "cannot write absent/out.npz"),
        ("model.onnx -i in.npz -o .", "not a regular file"),
    ],
)
def test_bad_input_gives_one_line_and_touches_no_file(tensorkiln, tmp_path, arguments, message):
    (tmp_path / "out.npz").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = tensorkiln(f"run -o out.npz --backend reference {arguments}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_inspect_describes_the_model(tensorkiln):
    summary = json.loads(tensorkiln("inspect model.onnx --json").out)
    assert summary["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["n", 2]}
    assert summary["operators"] == {"Gather": 1}
    assert "float32[n, 2]" in tensorkiln("inspect model.onnx").out
    assert "Gather(%x, %i, axis=0)" in tensorkiln("inspect model.onnx --graph").out


def test_inspect_lists_the_cpu_steps(tensorkiln):
    assert "Gather 'file'" in tensorkiln("inspect model.onnx --steps").out


@pytest.mark.parametrize("line", ["inspect {}", "inspect {} --graph", "run {} --backend reference"])
def test_names_from_a_model_stay_text(tensorkiln, tmp_path, line):
    source = model("(float[n] x) => (y) { y = Neg (x) }")
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "[bold]\x1b[2J"
    (tmp_path / "odd.onnx").write_bytes(source.SerializeToString())
    _, out, err = tensorkiln(line.format("odd.onnx"))
    assert r"[bold]\x1b[2J" in out + err
    assert "\x1b" not in out + err


def test_a_terminal_is_shown_progress(tensorkiln, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "validate" in tensorkiln("run model.onnx -i in.npz --backend reference").err


def test_bench_makes_up_the_inputs_that_are_not_given(tensorkiln, backend):
    out = tensorkiln(f"bench model.onnx -i i=i.npy --size n=7 --seconds 0 --backend {backend}").out
    assert "float32[7, 2]" in out
    assert "median of 3 runs" in out
    assert "has a size 'm'" in tensorkiln(f"bench model.onnx --size m=7 --backend {backend}").err


def test_the_demo_runs_wholly_on_the_cpu_back_end(tensorkiln):
    status, out, err = tensorkiln("demo")
    assert (status, err) == (0, "")
    assert "of which 0 fall back" in out
    assert "within 1e-04" in out


@pytest.mark.parametrize("command", ["run", "check", "explain"])
def test_a_files_own_code_can_be_left_unread(tensorkiln, monkeypatch, command):
    assert tensorkiln("compile model.onnx -o model.kiln").status == 0
    monkeypatch.delattr(ProgramFile, "compiled")
    assert tensorkiln(f"{command} model.kiln -i in.npz --no-machine-code --no-cache").status == 0


def test_a_compiled_file_is_run_inspected_and_verified(tensorkiln):
    assert tensorkiln("compile model.onnx -o first.kiln --shape x=2,?").status == 0
    assert tensorkiln("compile first.kiln -o model.kiln").status == 0
    for flags in "", "--no-machine-code --no-cache", "--backend reference":
        assert tensorkiln(f"run model.kiln -i in.npz -o out.npz {flags}")[::2] == (0, "")
        assert np.load("out.npz")["file"].tolist() == [[3, 4]]
    summary = json.loads(tensorkiln("inspect model.kiln --json").out)
    assert summary["inputs"][0]["shape"] == [2, 2]
    assert summary["steps"][0]["covers"][0]["operator"] == "Gather"
    for flags, shown in ("", "WGTS"), ("--steps", "Gather 'file'"), ("--graph", "Gather"):
        assert shown in tensorkiln(f"inspect model.kiln {flags}").out
    assert tensorkiln("verify model.kiln") == (0, "model.kiln: ok\n", "")


def test_a_file_for_another_processor_runs_with_a_notice(tensorkiln, monkeypatch):
    tensorkiln("compile model.onnx -o model.kiln --cpu skylake-avx512 --strip")
    monkeypatch.setenv("TENSORKILN_CPU", "x86-64")
    status, _, err = tensorkiln("run model.kiln -i in.npz")
    assert (status, err.count("\n")) == (0, 1)
    assert err.startswith("notice: the program was made for another processor (skylake-avx512")


@pytest.mark.parametrize("place", [0, 5, 12, 17, 300, -1])
def test_verify_gives_the_offset_of_damage(place, tensorkiln, tmp_path):
    tensorkiln("compile model.onnx -o model.kiln")
    data = bytearray((tmp_path / "model.kiln").read_bytes())
    data[place] ^= 1
    (tmp_path / "model.kiln").write_bytes(data)
    status, _, err = tensorkiln("verify model.kiln")
    assert (status, "at offset" in err) == (1, True)


def test_bytecode_is_inspected_but_not_run(tensorkiln, monkeypatch):
    golden = Path(__file__).parents[1] / "data" / "rite" / "3.4.0-nest_g.mrb"
    shutil.copy(golden, "a.mrb")
    assert "\n    irep at nest.rb:" in tensorkiln("inspect a.mrb").out
    assert tensorkiln("verify a.mrb").status == 0
    assert "can be inspected but not run" in tensorkiln("run a.mrb").err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(golden.read_bytes())))
    expected = json.loads(golden.with_suffix(".json").read_bytes())
    assert json.loads(tensorkiln("inspect - --json").out) == expected


def test_a_warm_run_imports_neither_onnx_nor_the_operators(tensorkiln):
    line = "run model.onnx -i in.npz"
    assert tensorkiln(line).status == 0
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln.cli", *line.split()]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "tensorkiln.cli.commands.run" in imported
    assert {"onnx", "tensorkiln.operators", "tensorkiln.cli.kinds"}.isdisjoint(imported)


def test_the_cache_is_shown_and_cleared(tensorkiln, cache_folder):
    tensorkiln("run model.onnx -i in.npz")
    assert tensorkiln("cache").out.split()[:3] == [str(cache_folder), "entries", "1"]
    assert tensorkiln("cache clear").out.split()[1:3] == ["entries", "0"]
    assert not list(cache_folder.iterdir())


def test_compile_copes_with_a_link_to_itself(tensorkiln, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert tensorkiln("compile model.onnx -o loop").status == 0
    assert tensorkiln("verify loop").status == 0
