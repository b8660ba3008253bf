"""Output files are written whole or not at all, with or without nameless drafts."""

import os
import signal
import subprocess
import sys

import pytest

import tensorkiln as tk
from tensorkiln.formats import output_files
from tensorkiln.formats.output_files import replacing

KILLED_WRITE = """
import os, pathlib, sys
from tensorkiln.formats import output_files
output_files._DESCRIPTORS = sys.argv[2]
with output_files.replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(10**5))
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(params=["nameless", "named"])
def path(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(output_files, "_DESCRIPTORS", "/absent")
    (tmp_path / "out").write_bytes(b"old")
    return tmp_path / "out"


def test_a_killed_writers_draft_goes_with_the_next_write_to_the_folder(path):
    command = [sys.executable, "-c", KILLED_WRITE, path, output_files._DESCRIPTORS]
    assert subprocess.call(command) == -signal.SIGKILL
    with replacing(path.with_name("other")):
        pass
    assert (sorted(os.listdir(path.parent)), path.read_bytes()) == (["other", "out"], b"old")


def test_writers_leave_each_others_drafts_alone(path):
    with replacing(path) as outer:
        outer.write(b"outer")
        with replacing(path) as inner:
            inner.write(b"inner")
    assert (os.listdir(path.parent), path.read_bytes()) == (["out"], b"outer")


def test_an_interrupt_leaves_nothing(path):
    with pytest.raises(KeyboardInterrupt), replacing(path):
        raise KeyboardInterrupt
    assert (os.listdir(path.parent), path.read_bytes()) == (["out"], b"old")


def test_a_draft_is_never_more_open_than_its_file(path):
    path.chmod(0o640)
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["a\0b", "n" * 300, "absent/out", "out/deeper"])
def test_an_impossible_name_is_refused(path, name):
    with pytest.raises(tk.OptionError, match="cannot write"), replacing(path.parent / name):
        pass
