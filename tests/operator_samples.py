"""Inputs on which every native back end is checked against the reference."""

import numpy as np
from native import random

from tensorkiln.graph import Graph
from tensorkiln.operators import OPERATORS, Writer, elementwise, quantization
from tensorkiln.tensor.dtypes import DType

SAMPLED = [name for name, kind in OPERATORS.items() if kind.samples]
ELEMENTWISE = [  # those whose inputs all have one type
    name
    for name in SAMPLED
    if issubclass(OPERATORS[name], elementwise.Elementwise)
    and not issubclass(OPERATORS[name], quantization.Affine)
]
COMMON = [DType.float32, DType.float64, DType.float16, DType.int64, DType.uint8, DType.bool]


def all_samples(name, dtypes=COMMON):
    """One graph that applies the operator to each of its samples, and the arrays for it."""
    kind, graph, arrays = OPERATORS[name], Graph(), []
    writer = Writer(graph)
    for sample in kind.samples:
        first_is_free = bool(sample.inputs) and isinstance(sample.inputs[0], tuple)
        others_are_free = any(isinstance(given, tuple) for given in sample.inputs)
        usable = [it for it in dtypes if it in kind.accepts or not first_is_free]
        for dtype in (
            usable if others_are_free and not kind(**sample.attributes).defines else usable[:1]
        ):
            terms = []
            for given in sample.inputs:
                is_free = isinstance(given, tuple)
                arrays.append(random(given, dtype, len(arrays)) if is_free else given)
                array = arrays[-1]
                terms.append(
                    writer.input(f"x{len(arrays) - 1}", DType.of_result(array), array.shape)
                )
            for term in writer.apply(kind(**sample.attributes), *terms):
                graph.add_output(f"y{len(graph.outputs)}", term.value)
    return graph, arrays


def edge_values(dtype):
    if not dtype.is_float:
        ends = [dtype.lowest, dtype.lowest + 1, dtype.highest - 1, dtype.highest]
        small = [
            n for n in (-65, -7, -1, 0, 1, 2, 7, 8, 31, 64) if dtype.lowest <= n <= dtype.highest
        ]
        return np.array(ends + small, dtype.numpy)
    sizes = [
        0,
        1e-42,
        6e-8,
        1e-5,
        0.5,
        1,
        1.5,
        2.5,
        3,
        9.5,
        88.5,
        255.5,
        65519,
        65520,
        3e9,
        1e19,
        3e38,
    ]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-it for it in sizes), np.inf, -np.inf, np.nan]).astype(
            dtype.numpy
        )
