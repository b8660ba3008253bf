"""`tensorkiln demo`: compile, check and time a small image classifier with random weights."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

import tensorkiln as tk
from tensorkiln.cli import options
from tensorkiln.cli.terminal import echo, echo_table, progress_bar
from tensorkiln.runtime.measurements import time_repeatedly
from tensorkiln.runtime.text_format import format_seconds
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from onnx import ModelProto

_TOLERANCE = 1e-4
_SECONDS = 0.3
_CLASSIFIER = """
<ir_version: 9, opset_import: ["" : 20]>
classifier (float[batch, 3, 64, 64] image) => (float[batch, 10] probabilities) {
    stem = Conv <pads = [1, 1, 1, 1]> (image, stem_weight, stem_bias)
    active = Relu (stem)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    widened = Conv <pads = [1, 1, 1, 1]> (pooled, widen_weight, widen_bias)
    smooth = Gelu (widened)
    narrowed = Conv (smooth, narrow_weight)
    residual = Add (pooled, narrowed)
    averaged = GlobalAveragePool (residual)
    features = Flatten (averaged)
    normal = LayerNormalization (features, norm_scale, norm_bias)
    logits = Gemm <transB = 1> (normal, head_weight)
    probabilities = Softmax (logits)
}
"""
_WEIGHTS = {
    "stem_weight": (32, 3, 3, 3),
    "stem_bias": (32,),
    "widen_weight": (64, 32, 3, 3),
    "widen_bias": (64,),
    "narrow_weight": (32, 64, 1, 1),
    "norm_scale": (32,),
    "norm_bias": (32,),
    "head_weight": (10, 32),
}


def demo(threads: options.Threads = None) -> None:
    """Compile a small built-in model, check it against the reference, and time both."""
    model, inputs = _classifier()
    start = time.perf_counter()
    with progress_bar() as report:
        native = tk.compile(model, threads=threads, cache=False, progress=report)
    compile_seconds = time.perf_counter() - start
    reference = tk.compile(model, "reference")
    (got,) = native.run(inputs).values()
    (expected,) = reference.run(inputs).values()
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise tk.RunError(f"the native code differs from the reference by {error:.1e}")
    fast, slow = (
        time_repeatedly(partial(program.run, inputs), _SECONDS).median
        for program in (native, reference)
    )
    echo(f"A small image classifier of {len(model.graph.node)} ONNX nodes", style="bold")
    echo(f"{native.explain()}\n")
    rows = [
        ("compile", format_seconds(compile_seconds)),
        ("native code", format_seconds(fast)),
        ("NumPy reference", f"{format_seconds(slow)} ({slow / fast:.0f} times as long)"),
        ("difference", f"{error:.1e}, within {_TOLERANCE:.0e}"),
    ]
    echo_table(("", ""), rows)


def _classifier() -> tuple[ModelProto, dict[str, Array]]:
    """The model, and a batch of images for it."""
    import onnx.parser  # slow to import

    generator = np.random.default_rng(0)
    model = onnx.parser.parse_model(_CLASSIFIER)
    for name, shape in _WEIGHTS.items():
        weight = generator.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model, {"image": generator.random((4, 3, 64, 64), np.float32)}
