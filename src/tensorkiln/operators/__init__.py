"""Each operator, defined once, in a file for each family. Importing this lists them all."""

from tensorkiln.operators import (
    absorbing_products,
    activations,
    collectives,
    convolution,
    detection,
    fourier,
    normalization,
    regions,
    scalars,
    selection,
)
from tensorkiln.operators.base import OPERATORS, Op, Sample, op_of, operator
from tensorkiln.operators.terms import Term, Writer

__all__ = [
    "OPERATORS",
    "Op",
    "Sample",
    "Term",
    "Writer",
    "absorbing_products",
    "activations",
    "collectives",
    "convolution",
    "detection",
    "fourier",
    "normalization",
    "op_of",
    "operator",
    "regions",
    "scalars",
    "selection",
]
