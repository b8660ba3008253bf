"""Runs that skip the checks of their inputs must be those that would pass them."""

import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.driver import compiled_model


def test_only_new_free_sizes_skip_the_checks(monkeypatch):
    program = tk.compile(
        model("(float[n, 2] a, float[n, m] b) => (y) { y = Concat <axis = 1> (a, b) }")
    )
    program.run({"a": floats(3, 2), "b": floats(3, 4)})
    for a, b, message in [
        ((3, 3), (3, 4), "'a' must be"),
        ((3, 2, 3), (4, 2, 2), "'a' must be"),
        ((3, 2), (4, 4), "the size n is 3 in input 'a', but 4 in input 'b'"),
    ]:
        with pytest.raises(tk.InputError, match=message):
            program.run({"a": floats(*a), "b": floats(*b)})
    monkeypatch.setattr(compiled_model, "checked_inputs", None)
    a, b = floats(5, 2), floats(5, 7)
    y = program.run({"a": a, "b": b})["y"]
    assert (y[:, :2].tolist(), y[:, 2:].tolist()) == (a.tolist(), b.tolist())
