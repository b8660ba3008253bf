"""Holding the arrays of a run against what the model declares, and making them dense and native."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorkiln.errors import InputError, LimitError
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.graph.interface import Declaration, Interface
from tensorkiln.graph.types import MAX_RANK, MAX_TENSOR_BYTES, format_shape
from tensorkiln.tensor.dtypes import Array, DType


def normalised(inputs: Mapping[str, object], interface: Interface) -> dict[str, Array]:
    """The inputs as a back end takes them."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be a dict of arrays by name, not {type(inputs).__name__}")
    declarations = {it.name: it for it in (*interface.inputs, *interface.optional)}
    faults = [f"there is no input {name!r}" for name in inputs if name not in declarations]
    faults += [f"input {it.name!r} is missing" for it in interface.inputs if it.name not in inputs]
    if faults:
        wanted = ", ".join(f"{it.name!r}: {it}" for it in interface.inputs) or "no inputs"
        raise InputError(f"{'; '.join(faults)}; the model takes {wanted}")
    return {name: _array(inputs[name], it) for name, it in declarations.items() if name in inputs}


def _array(given: object, declared: Declaration) -> Array:
    role, dtype = f"input {declared.name!r}", declared.dtype or DType.float32
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{role} is not an array: {error}") from None
    if not hasattr(given, "__array__"):
        array = _converted(array, dtype, role)
    if array.dtype.name != dtype.name:
        raise InputError(f"{role} must be {dtype}, not {array.dtype.name}")
    if not declared.admits(array.shape):
        raise InputError(f"{role} must be {declared}, not {dtype}{format_shape(array.shape)}")
    too_long = max(array.shape, default=0) > sizes.MAX_FREE_SIZE
    if too_long or array.ndim > MAX_RANK or array.nbytes > MAX_TENSOR_BYTES:
        raise LimitError(f"{role} is beyond the limits on tensors: {format_shape(array.shape)}")
    return np.require(array, dtype.numpy, ["C_CONTIGUOUS", "ALIGNED"])


def _converted(array: Array, dtype: DType, role: str) -> Array:
    """Python's numbers have no width, so they take the declared type if that holds them."""
    if array.size == 0:
        return array.astype(dtype.numpy)
    kinds = "iuf" if dtype.is_float else "iu" if dtype.is_integer else "b"
    if array.dtype.kind not in kinds:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(dtype.numpy)
    lost = np.isinf(converted) & np.isfinite(array) if dtype.is_float else converted != array
    if lost.any():
        raise InputError(f"{role} must be {dtype}, which cannot hold {array[lost][0]}")
    return converted


def disagreement(types: Mapping[str, TensorType], arrays: Mapping[str, Array]) -> str | None:
    """What is wrong, if sizes that a graph ties together differ in these arrays."""
    found: list[tuple[str, Size, int]] = [
        (name, size, actual)
        for name, type in types.items()
        for size, actual in zip(type.shape, arrays[name].shape, strict=True)
    ]
    values: dict[Symbol, int] = {}
    sources: dict[Size, str] = {}
    for name, size, actual in found:
        if isinstance(size, Symbol) and size not in values:
            values[size], sources[size] = actual, name
    for name, size, actual in found:
        expected = sizes.substitute(size, values)
        if expected != actual:
            source = f" in input {sources[size]!r}" if size in sources else ""
            return f"the size {size} is {expected}{source}, but {actual} in input {name!r}"
    return None
