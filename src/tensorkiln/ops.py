"""The functions of traced code, under NumPy's names. On plain arrays they give arrays at once."""

# isort: off
# fmt: off
from tensorkiln.frontend.graph_calls import apply
from tensorkiln.frontend.numpy.elementwise import clip, isclose, nan_to_num, round, where
from tensorkiln.frontend.numpy.creation import (
    arange, asarray, copy, full, full_like, one_hot, ones, ones_like, zeros, zeros_like,
)
from tensorkiln.frontend.layers import (
    avg_pool, conv, conv_transpose, erf, gelu, layer_norm, leaky_relu, log_softmax, max_pool, relu,
    rms_norm, sigmoid, silu, softmax, softplus, stop_gradient,
)
from tensorkiln.frontend.attention import attention
from tensorkiln.frontend.numpy.linalg import diag, diagonal, eye, trace, tril, triu
from tensorkiln.frontend.numpy.linalg import det, dot, einsum, outer, tensordot
from tensorkiln.frontend.numpy.reductions import (
    all, any, argmax, argmin, argsort, count_nonzero, cumprod, cumsum, logsumexp, max, mean, median,
    min, norm, prod, sort, std, sum, var,
)
from tensorkiln.frontend.numpy.indexing import nonzero, take, take_along_axis
from tensorkiln.frontend.numpy.manipulation import (
    broadcast_to, column_stack, concatenate, diff, expand_dims, flip, hstack, moveaxis, pad, ravel,
    repeat, reshape, roll, split, squeeze, stack, swapaxes, tile, transpose, vstack,
)
from tensorkiln.frontend.pytrees import tree_map
from tensorkiln.frontend.numpy.elementwise import (
    absolute, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, bitwise_and,
    bitwise_or, bitwise_xor, ceil, copysign, cos, cosh, deg2rad, divide, equal, exp, exp2, expm1,
    floor, floor_divide, fmax, fmin, fmod, greater, greater_equal, hypot, invert, isfinite, isinf,
    isnan, left_shift, less, less_equal, log, log10, log1p, log2, logaddexp, logical_and,
    logical_not, logical_or, logical_xor, matmul, maximum, minimum, multiply, negative, not_equal,
    positive, power, rad2deg, reciprocal, remainder, right_shift, rint, sign, sin, sinh, sqrt,
    square, subtract, tan, tanh, trunc,
)

abs = absolute

__all__ = [
    "abs", "absolute", "add", "all", "any", "apply", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "asarray",
    "attention", "avg_pool", "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_to", "ceil",
    "clip", "column_stack", "concatenate", "conv", "conv_transpose", "copy", "copysign", "cos",
    "cosh", "count_nonzero", "cumprod", "cumsum", "deg2rad", "det", "diag", "diagonal", "diff",
    "divide", "dot", "einsum", "equal", "erf", "exp", "exp2", "expand_dims", "expm1", "eye", "flip",
    "floor", "floor_divide", "fmax", "fmin", "fmod", "full", "full_like", "gelu", "greater",
    "greater_equal", "hstack", "hypot", "invert", "isclose", "isfinite", "isinf", "isnan",
    "layer_norm", "leaky_relu", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10",
    "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "matmul", "max", "max_pool", "maximum", "mean", "median", "min", "minimum",
    "moveaxis", "multiply", "nan_to_num", "negative", "nonzero", "norm", "not_equal", "one_hot",
    "ones", "ones_like", "outer", "pad", "positive", "power", "prod", "rad2deg", "ravel",
    "reciprocal", "relu", "remainder", "repeat", "reshape", "right_shift", "rint", "rms_norm",
    "roll", "round", "sigmoid", "sign", "silu", "sin", "sinh", "softmax", "softplus", "sort",
    "split", "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum",
    "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace", "transpose",
    "tree_map", "tril", "triu", "trunc", "var", "vstack", "where", "zeros", "zeros_like",
]
# fmt: on
