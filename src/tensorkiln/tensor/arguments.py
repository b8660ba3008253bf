"""Checking the arguments that users pass to a tensor."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, LimitError, ShapeError
from tensorkiln.tensor import dlpack
from tensorkiln.tensor.dtypes import Array, DType, plain_array

_MAX_RANK = 32
_MAX_ELEMENTS = 2**57  # 64 bits can then count the bytes, with any padding


def host_array(given: Any, role: str) -> Array:
    """A NumPy view of anything that has host memory; a new array for anything else."""
    has_dlpack = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    try:
        return dlpack.imported(given) if has_dlpack else plain_array(given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{role} is not an array: {error}") from None


def in_native_form(array: Array) -> Array:
    """Copies only if the array is byte-swapped or unaligned."""
    return np.require(array, DType.of(array.dtype).numpy, ["ALIGNED"])


def whole_numbers(given: Any, role: str) -> tuple[int, ...]:
    """One number stands for a tuple of one, as it does in NumPy."""
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise ShapeError(f"{role} must be whole numbers, not {given!r}") from None


def checked_shape(given: Any) -> tuple[int, ...]:
    shape = whole_numbers(given, "a shape")
    if len(shape) > _MAX_RANK:
        raise LimitError(f"rank {len(shape)} is beyond the limit of {_MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ShapeError(f"a shape has whole sizes, none negative, not {list(shape)}")
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise LimitError(f"no tensor of shape {list(shape)} can be made: it is too large")
    return shape
