"""The model that `demo` runs: a small image classifier with random weights."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx.parser

from tensorkiln.tensor.dtypes import Array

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


def classifier() -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, and a batch of images for it."""
    generator = np.random.default_rng(0)
    model = onnx.parser.parse_model(_CLASSIFIER)
    for name, shape in _WEIGHTS.items():
        weight = generator.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model, {"image": generator.random((4, 3, 64, 64), np.float32)}
