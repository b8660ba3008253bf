"""Converters for ONNX's operators, in a file for each family. Importing this registers them all."""

from tensorkiln.formats.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    detection,
    indexing,
    losses,
    ngrams,
    normalization,
    quantization,
    randomness,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    signal,
)
