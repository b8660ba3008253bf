"""Each operator, defined once, in a file for each family."""

from tensorkiln.operators import (
    activations,
    attention,
    caches,
    collectives,
    fourier,
    normalization,
    packed_codes,
    quantization,
    random_numbers,
    regions,
    sampling,
    scalars,
    selection,
    size_ops,
    strings,
    text,
    trees,
)
from tensorkiln.operators.base import OPERATORS, Op, Sample, op_of, operator
from tensorkiln.operators.terms import Term, Writer

__all__ = ["OPERATORS", "Op", "Sample", "Term", "Writer", "op_of", "operator"]

# Importing these, and the families that they import, registers every operator.
__all__ += ["activations", "collectives", "fourier", "normalization", "packed_codes"]
__all__ += ["quantization", "sampling"]
__all__ += ["random_numbers", "regions", "scalars", "selection", "size_ops", "strings", "text"]
__all__ += ["attention", "caches", "trees"]
