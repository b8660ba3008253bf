"""Doing the same thing with ONNX Runtime and with its stand-in."""

import numpy as np
import pytest
from onnx_models import model
from onnx_runtime import onnxruntime

import tensorkiln as tk
import tensorkiln.compat.onnxruntime as stand_in

onnxruntime.set_default_logger_severity(4)

RUNTIMES = (onnxruntime, stand_in)
X = np.float32([1, -2])
NEG_AND_ABS = "(float[n] x) => (float[n] y, float[n] z) { y = Neg (x)  z = Abs (x) }"

on_both = pytest.mark.parametrize("ort", RUNTIMES, ids=["real", "stand-in"])


def session_of(ort, source=NEG_AND_ABS, options=None, **arguments):
    proto = model(source) if isinstance(source, str) else source
    return ort.InferenceSession(proto.SerializeToString(), options, **arguments)


def options_of(ort, **attributes):
    options = ort.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def listed(arrays):
    return [array.tolist() for array in arrays]


def assert_fails(ort, name, ours, act):
    """`name` is the class in ONNX Runtime. The stand-in's error is also of the class `ours`."""
    builtin = {it.__name__: it for it in (RuntimeError, TypeError, ValueError)}
    with pytest.raises(builtin.get(name) or getattr(ort.capi._pybind_state, name)) as caught:
        act()
    assert isinstance(caught.value, ours) == (ort is stand_in)
    assert issubclass(ours, tk.Error)
