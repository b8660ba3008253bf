"""ONNX Runtime's own operators, which it calls contrib operators.

One that is only a variant of a standard operator is converted beside that, in the folder above.
"""

from tensorkiln.formats.onnx.converters.contrib import (  # noqa: F401
    block_weights,
    causal_convolution,
    embeddings,
    experts,
    fused_attention,
    fused_layers,
    grouped_attention,
    hashing,
    linalg,
    linear_attention,
    nchwc,
    qlinear,
)
