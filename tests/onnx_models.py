"""Small ONNX models for tests, written in ONNX's text form."""

import numpy as np
import onnx
import onnx.parser

import tensorkiln as tk
from tensorkiln.passes.pipeline import add_lowering, add_optimisation


def model(text, opset=18, **initialisers):
    """`text` is a graph without its name, and then any functions of the domain "local"."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    parsed = onnx.parser.parse_model(f"{header} test {text}")
    for name, array in initialisers.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return parsed


def compile_on(source, backend, **options):
    """Knows one more back end: "lowered" is the reference, on what native back ends are given."""
    if backend != "lowered":
        return tk.compile(source, backend, **options)
    engine = tk.Engine()
    add_optimisation(engine, "optimise anyway")
    add_lowering(engine)
    return tk.compile(source, "reference", engine=engine, **options)


def result(program, **inputs):
    (output,) = program.run(inputs).values()
    return output


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
