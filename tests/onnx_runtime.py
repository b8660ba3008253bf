"""ONNX Runtime as an oracle: models of one node, and comparing our results with its own."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read as ONNX Runtime is imported

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import tensorkiln as tk

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


def node_model(op_type, inputs, outputs=1, *, domain="", opset=None, stored=(), **attributes):
    """A model of one node, and its feeds.

    `inputs` has an array by name, or None for an input that is left out. Those that are `stored`
    become initialisers. `outputs` is a count, or names. Every size of a fed input is free.
    """
    given = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
    feeds = {name: x for name, x in given.items() if name not in stored}
    results = [f"out{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    names = [name if name in given else "" for name in inputs]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [onnx.numpy_helper.from_array(x, name) for name, x in given.items() if name in stored],
    )
    versions = {"": 21} | {domain: opset or {"": 21, ML: 3}.get(domain, 1)}
    imports = [helper.make_opsetid(*it) for it in versions.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feeds


def oracle(source):
    """A session that runs the nodes as they are written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source.SerializeToString(), options)


def assert_same(got, expected, tolerance=2e-5):
    """Arrays, or lists and dicts of them. Floats may differ by a part of the largest magnitude."""
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = np.array([*got.values()]), np.array([*expected.values()])
    if isinstance(expected, list):
        for ours, theirs in zip(got, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    elif expected is not None:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, tolerance, tolerance * float(largest))
        else:
            np.testing.assert_array_equal(got, expected)


def assert_agrees(source, feeds, backend="cpu", tolerance=2e-5):
    """Gives the program, once its outputs have matched ONNX Runtime's."""
    program = tk.compile(source, backend, cache=False)
    assert_same(list(program.run(feeds).values()), oracle(source).run(None, feeds), tolerance)
    return program
