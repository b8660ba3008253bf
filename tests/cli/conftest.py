import sys
from typing import NamedTuple

import numpy as np
import pytest
from onnx_models import model

from tensorkiln.cli import main

X = np.float32([[1, 2], [3, 4]])
LOOKUP = model("(float[n, 2] x, int64[1] i) => (file) { file = Gather (x, i) }")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tensorkiln(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds a model and inputs for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    (tmp_path / "model.onnx").write_bytes(LOOKUP.SerializeToString())
    (tmp_path / "short.onnx").write_bytes(LOOKUP.SerializeToString()[:30])
    np.savez("in.npz", x=X, i=[1])
    np.savez("far.npz", x=X, i=[10**9])
    np.savez("objects.npz", x=np.array([None]))
    np.save("x.npy", X)
    np.save("i.npy", [0])

    def command(line):
        monkeypatch.setattr(sys, "argv", ["tensorkiln", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code, *capsys.readouterr())

    return command
