"""The C structs of a command's parameters (`cmd_info`) and of its strides and padding (`hint`)."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.formats.nnc.codes import MAX_AXES

INFO_BYTES = 120
_HINT = struct.Struct("<" + "2i40x" * 3)  # three lists of 12 sizes, of which two are used

_INT, _FLOAT, _PAIR, _LIST = "<i4", "<f4", "(2,)<i4", f"({MAX_AXES},)<i4"
_BLAS = {"transpose_a": _PAIR, "transpose_b": _PAIR, "a0": _FLOAT, "a1": _FLOAT}
_AXES = {"axes": _LIST, "axis_count": _INT}
_NORM = {**_AXES, "epsilon": _FLOAT}
_REDUCTIONS = ("REDUCE_SUM", "REDUCE_MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_NORM2")


def _floats(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), _FLOAT)


# The fields after `size`, which is the first of every struct.
_FIELDS: dict[str, dict[str, str]] = {
    **dict.fromkeys(("GEMM", "ADD", "MUL", "SCALAR_MUL", "SET", "MASKED_FILL"), _BLAS),
    **dict.fromkeys((*_REDUCTIONS, "ARGMAX", "ARGMIN"), _AXES),
    **dict.fromkeys(("SOFTMAX_CROSSENTROPY", "CATEGORICAL_CROSSENTROPY"), _floats("trim0 trim1")),
    "CONVOLUTION": {"count": _INT, "groups": _INT, "dilation": _LIST},
    "BATCH_NORM": {**_NORM, "is_test": _INT, "momentum": _FLOAT},
    "LAYER_NORM": {**_NORM, "affine": _INT},
    "RMSNORM": _NORM,
    "TRANSPOSE": {"axes": _PAIR},
    "CLAMP": _floats("min max"),
    "LEAKY_RELU": _floats("slope"),
    "GELU": {"use_tanh": _INT},
    "MSE": {"sums": _INT},
    "SCALED_DOT_PRODUCT_ATTENTION": {"scale": _FLOAT, "is_causal": _INT},
    "SGD": {"nesterov": _INT, **_floats("rate scale decay momentum dampening")},
    "ADAM": {"step": _INT, **_floats("rate scale beta1 beta2 decay epsilon"), "amsgrad": _INT},
}


@cache
def _layout(command: str) -> np.dtype[np.void]:
    """A backward command has the same struct as its forward command."""
    fields = {"size": _LIST, **_FIELDS.get(command.removesuffix("_BACKWARD"), {})}
    return np.dtype(list(fields.items()))


def unpack_parameters(command: str, info: bytes) -> dict[str, Any]:
    layout = _layout(command)
    record = np.frombuffer(info.ljust(INFO_BYTES, b"\0"), layout, 1)[0]
    parameters = {name: record[name].tolist() for name in layout.names or ()}
    if "axis_count" in parameters:
        parameters["axes"] = parameters["axes"][: max(parameters.pop("axis_count"), 0)]
    return parameters


def pack_parameters(command: str, **parameters: Any) -> bytes:
    record = np.zeros((), _layout(command))
    if "axis_count" in _FIELDS.get(command, {}):
        parameters["axis_count"] = len(parameters["axes"])
    with np.errstate(over="ignore"):
        for name, given in {"size": (1, 1, 1), **parameters}.items():
            record[name].flat[: np.size(given)] = given
    return record.tobytes().ljust(INFO_BYTES, b"\0")


class Hint(NamedTuple):
    """The strides and padding of a sliding window. Each is a pair: height, width."""

    stride: tuple[int, ...] = (0, 0)
    begin: tuple[int, ...] = (0, 0)
    end: tuple[int, ...] = (0, 0)

    @staticmethod
    def unpack(block: bytes) -> Hint:
        numbers = _HINT.unpack_from(block.ljust(_HINT.size, b"\0"))
        return Hint(numbers[:2], numbers[2:4], numbers[4:])

    def pack(self) -> bytes:
        return _HINT.pack(*self.stride, *self.begin, *self.end)
