import json
import sys
from pathlib import Path

import pytest
from explained_models import chain, hostile
from onnx_models import model

from tensorkiln.operators.indexing import Gather
from tensorkiln.passes.simplification import simplify


def test_profile_prints_a_table_and_writes_three_files(tensorkiln):
    files = "--html p.html --json p.json --trace t.json"
    status, out, err = tensorkiln(f"profile model.onnx --size n=9 --seconds 0 --threads 1 {files}")
    assert (status, err) == (0, "")
    for shown in "GFLOP/s", "Gather 'file'", "float32[9, 2], made up", "wrote p.html":
        assert shown in out
    assert json.loads(Path("p.json").read_text())["model"] == "model.onnx"
    assert len(json.loads(Path("t.json").read_text())["traceEvents"]) == 2
    assert "<h1>model.onnx</h1>" in Path("p.html").read_text(encoding="utf-8")


def test_check_exits_with_1_on_a_difference(tensorkiln, monkeypatch):
    def take_the_first(op, x, indices):
        return x.slice(0, 0, 1)

    status, out, _ = tensorkiln("check model.onnx -i in.npz")
    assert (status, "agrees with the reference" in out) == (0, True)
    monkeypatch.setitem(simplify._rules, Gather, [take_the_first])
    status, out, _ = tensorkiln("check model.onnx -i in.npz --no-cache")
    assert status == 1
    assert "differs is 'file', from Gather 'file': element [0, 0] is 1, not 3" in out
    assert "the rewrite 'take_the_first'" in out


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("", "Gather 'file'"),
        ("--passes", "optimise/simplify"),
        ("--after lower", "Gather(%x, %i, axis=0)"),
        ("--after 0", "Gather(%x, %i, axis=0)"),
        ("--declined", "step 0 ends with Gather 'file': it is an output"),
        ("--llvm-ir 0", "define void @kernel"),
        ("--assembly 0", "kernel_"),
    ],
)
def test_explain_shows_what_is_asked_of_a_program_file(tensorkiln, options, shown):
    tensorkiln("compile model.onnx -o model.kiln")
    status, out, err = tensorkiln(f"explain model.kiln {options}")
    assert (status, err) == (0, "")
    assert shown in out
    assert "\\t" not in out


def test_explain_draws(tensorkiln):
    tensorkiln("explain model.onnx --draw a.svg")
    tensorkiln("explain model.onnx --after lower --draw a.dot")
    assert Path("a.svg").read_text().startswith("<svg")
    assert Path("a.dot").read_text().startswith("digraph")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("profile model.onnx --html model.onnx", "is already an input or an output"),
        ("run model.onnx -i in.npz -o model.onnx", "is already an input or an output"),
        ("profile model.onnx --html a --json a", "is already an input or an output"),
        ("profile model.onnx -i in.npz --json in.npz", "is already an input or an output"),
        ("profile model.onnx --json absent/a.json", "cannot write absent/a.json"),
        ("profile model.onnx --json x.npy -i far.npz", "out of range"),
        ("profile model.onnx --json x.npy --backend reference", "needs the cpu back end"),
        ("profile model.onnx --size n", "a size is given as NAME=NUMBER"),
        ("profile short.onnx", "cut short"),
        ("check model.onnx -i far.npz", "out of range"),
        ("check model.onnx -i z=x.npy", "there is no input 'z'"),
        ("check model.onnx --tolerance nan", "tolerance must be"),
        ("bench model.onnx --seconds inf", "seconds must be"),
        ("explain model.onnx --after nothing", "there is no stage or pass 'nothing'"),
        ("explain model.onnx --assembly 5", "there is no step 5"),
        ("explain model.onnx --passes --declined", "give only one of"),
        ("explain model.onnx --draw a.png", "ends in .svg or .dot"),
    ],
)
def test_bad_input_gives_one_line_and_touches_no_file(tensorkiln, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = tensorkiln(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        *("profile {} --seconds 0 --threads 1", "check {}", "bench {} --seconds 0"),
        *("explain {}", "explain {} --declined", "explain {} --after lower"),
        *("inspect {}", "inspect {} --graph", "run {}", "check {} --size other=1"),
    ],
)
def test_names_from_a_model_stay_text(tensorkiln, monkeypatch, line):
    monkeypatch.setenv("COLUMNS", "1000")
    Path("odd.onnx").write_bytes(hostile().SerializeToString())
    _, out, err = tensorkiln(line.format("odd.onnx"))
    assert r"[bold]\x1b[2J" in out + err
    assert "\x1b" not in out + err
    assert "\nforged" not in out + err


def test_a_screen_gets_the_slowest_kernels_and_a_pipe_all(tensorkiln, monkeypatch):
    Path("long.onnx").write_bytes(chain(290).SerializeToString())
    line = "profile long.onnx --seconds 0 --threads 1"
    assert tensorkiln(line).out.count(" map ") == 30 + 1  # and the summary by kind
    monkeypatch.setenv("COLUMNS", "70")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    out = tensorkiln(line).out
    assert "and 10 more" in out
    assert max(map(len, out.splitlines())) == 70


def test_a_name_that_the_terminal_cannot_encode_is_spelled_out(tensorkiln):
    source = model("(float[2] x) => (y) { y = Neg (x) }")
    source.graph.node[0].name = "层"
    Path("wide.onnx").write_bytes(source.SerializeToString())
    sys.stdout.reconfigure(encoding="ascii")
    assert r"Neg '\u5c42'" in tensorkiln("explain wide.onnx").out


def test_a_model_that_must_be_specialised_is_drawn_for_given_inputs(tensorkiln):
    source = model("(float[2, 2] x, int64[1] i) => (y) { y = ReduceSum (x, i) }")
    Path("axes.onnx").write_bytes(source.SerializeToString())
    assert "give them with -i" in tensorkiln("explain axes.onnx --draw a.dot").err
    tensorkiln("explain axes.onnx --draw a.dot -i in.npz")
    assert "float32[2, 1]" in Path("a.dot").read_text()
