"""ONNX's own test cases of its operators."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases()}


def as_array(data):
    is_proto = isinstance(data, onnx.TensorProto)
    return onnx.numpy_helper.to_array(data) if is_proto else np.asarray(data)
