"""Commands never overwrite their inputs, and run only the code that their user expects."""

import io
import os
import shutil
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.formats.container.kiln.programs import ProgramFile


@pytest.fixture
def files(tensorkiln):
    """The content of the folder, which has more kinds of input, and other names for them."""
    layer = model("(float[n, 2] x) => (y) { y = MatMul (x, w) }", w=floats(2, 300))
    tk.save(tk.load(layer), "a.sqlite3")
    tk.compile(layer, "reference").save("a.kiln")
    onnx.save(layer, "a.onnx", save_as_external_data=True, location="a.bin")
    Path("mode2.mat").write_text("1 1 2.5\n2 2 1.5\n")
    os.symlink("a.bin", "soft.svg")
    os.link("a.bin", "hard.kiln")
    os.symlink("x.npy", "x.svg")
    os.symlink(".", "here")
    return lambda: {it: it.read_bytes() for it in Path().iterdir() if it.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run a.onnx -i x=x.npy -o a.bin",
        "run a.onnx -i x=x.npy -o here/a.onnx",
        "run a.onnx -i x=x.npy -o x.npy",
        "run a.sqlite3 -i x=x.npy -o a.sqlite3",
        "run - -i x=x.npy -o a.kiln",
        "compile a.onnx -o hard.kiln",
        "compile a.kiln -o a.kiln --strip",
        "convert a.onnx a.bin",
        "convert a.sqlite3 here/a.sqlite3",
        "convert in.npz in.npz",
        "profile a.onnx --html a.bin",
        "explain a.onnx --draw soft.svg",
        "explain a.onnx -i x=x.npy --draw x.svg",
        "cpd mode2.mat -r 1",
    ],
)
def test_no_command_writes_onto_a_file_that_it_reads(tensorkiln, files, line, monkeypatch):
    before = files()
    for _ in "cold", "warm":
        with open("a.kiln") as redirected:
            monkeypatch.setattr(sys, "stdin", redirected)
            status, _, err = tensorkiln(line)
        assert (status, "is already an input" in err) == (1, True), err
        assert files() == before
        tk.compile("a.onnx")


@pytest.mark.parametrize("line", ["inspect a.onnx", "inspect a.onnx --graph", "verify a.onnx"])
def test_looking_at_a_model_takes_no_memory_for_external_weights(tensorkiln, line):
    table = model("(int64[n] i) => (y) { y = Gather (w, i) }", w=floats(2**10, 2**12))
    onnx.save(table, "a.onnx", save_as_external_data=True, location="a.bin")
    tensorkiln(line)  # its imports do not count
    tracemalloc.start()
    try:
        assert tensorkiln(line).status == 0
        assert tracemalloc.get_traced_memory()[1] < os.path.getsize("a.bin") / 4
    finally:
        tracemalloc.stop()


def test_two_outputs_do_not_go_to_one_file(tensorkiln, files):
    before = files()
    assert "or an output" in tensorkiln("profile a.onnx --html out --json here/out").err
    assert files() == before


@pytest.mark.parametrize(
    "line",
    [
        "run {} -i in.npz",
        "bench {} --seconds 0",
        "check {}",
        "explain {}",
        "profile {} --seconds 0",
    ],
)
def test_code_is_run_only_from_a_file_that_is_named_kiln(tensorkiln, monkeypatch, line):
    tensorkiln("compile model.onnx -o model.kiln")
    shutil.copyfile("model.kiln", "looks.onnx")
    os.symlink("model.kiln", "link.sqlite3")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("model.kiln").read_bytes())))
    linked, compiled = [], ProgramFile.compiled
    monkeypatch.setattr(
        ProgramFile, "compiled", lambda file: linked.append(not file.info.key) or compiled(file)
    )
    for name in "looks.onnx", "link.sqlite3", "-", "model.kiln":
        assert not any(linked)
        assert tensorkiln(line.format(name)).status == 0
    assert any(linked)


def test_only_load_program_runs_a_files_code(tensorkiln, monkeypatch):
    tk.compile("model.onnx", cache=False).save("model.kiln")
    monkeypatch.delattr(ProgramFile, "compiled")
    monkeypatch.setenv("TENSORKILN_CACHE_MIB", "0")
    for source in "model.kiln", Path("model.kiln").read_bytes():
        (rows,) = tk.InferenceSession(source).run(None, dict(np.load("in.npz")))
        assert rows.tolist() == [[3, 4]]


def patched_zip(offset, value):
    """With one byte of its first entry in the central directory changed."""
    content = bytearray(Path("in.npz").read_bytes())
    content[content.index(b"PK\1\2") + offset] = value
    return content


def zip_of(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def npy_with(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode()


ODD_ARCHIVES = {
    "too new": lambda: patched_zip(6, 99),
    "encrypted": lambda: patched_zip(8, 1),
    "unknown compression": lambda: patched_zip(10, 9),
    "not bzip2": lambda: patched_zip(10, 12),
    "not lzma": lambda: patched_zip(10, 14),
    "no array": lambda: zip_of("notes.txt", "hello"),
    "bad key": lambda: zip_of("x.npy", npy_with("{[]: 1}")),
    "huge": lambda: zip_of(
        "x.npy", npy_with(f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({2**70},)}}")
    ),
}


@pytest.mark.parametrize("odd", ODD_ARCHIVES)
@pytest.mark.parametrize("line", ["run model.onnx -i odd.npz", "convert odd.npz out.sqlite3"])
def test_an_archive_that_cannot_be_read_gives_one_line(tensorkiln, odd, line):
    Path("odd.npz").write_bytes(ODD_ARCHIVES[odd]())
    status, _, err = tensorkiln(line)
    assert (status, err.count("\n"), "odd.npz" in err) == (1, 1, True)
