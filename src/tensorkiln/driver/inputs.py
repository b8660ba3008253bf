"""Checking a run's inputs against the model's declarations, and making them dense and native."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.driver.containers import parts_of
from tensorkiln.errors import Error, InputError, LimitError
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.graph.interface import Declaration, Interface
from tensorkiln.graph.types import MAX_RANK, MAX_TENSOR_BYTES, format_shape
from tensorkiln.tensor import dlpack
from tensorkiln.tensor.arguments import host_array
from tensorkiln.tensor.devices import HOST, Device, DeviceArray, on_host
from tensorkiln.tensor.dtypes import ANY, Array, DType
from tensorkiln.tensor.layouts import Form, Layout
from tensorkiln.tensor.memory import Memory


def host_inputs(inputs: Mapping[str, object], interface: Interface) -> dict[str, Array]:
    return {name: on_host(array) for name, array in checked_inputs(inputs, interface).items()}


def checked_inputs(inputs: Mapping[str, object], interface: Interface) -> dict[str, Memory]:
    """The inputs, dense and native, each still on its own device. A container gives its parts."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be a dict of arrays by name, not {type(inputs).__name__}")
    declarations = {it.name: it for it in (*interface.inputs, *interface.optional)}
    faults = [f"there is no input {name!r}" for name in inputs if name not in declarations]
    faults += [
        f"input {it.name!r} is missing"
        for it in interface.inputs
        if it.name not in inputs and not it.nullable
    ]
    if faults:
        wanted = ", ".join(f"{it.name!r}: {it}" for it in interface.inputs) or "no inputs"
        raise InputError(f"{'; '.join(faults)}; the model takes {wanted}")
    arrays: dict[str, Memory] = {}
    for name, declared in declarations.items():
        if name in inputs and not (declared.nullable and inputs[name] is None):
            if declared.is_container:
                arrays |= parts_of(inputs[name], declared, lambda *it: on_host(_array(*it)))
            else:
                arrays[name] = _array(inputs[name], declared)
    return arrays


def _array(given: object, declared: Declaration) -> Memory:
    role, dtype = f"input {declared.name!r}", declared.dtype or DType.float32
    array = string_array(given, role) if dtype is DType.string else _elements(given, role)
    if isinstance(array, np.ndarray) and not _has_element_type(given) and dtype in ANY:
        array = _converted(array, dtype, role)
    if array.dtype != dtype.numpy and array.dtype.name != dtype.name:  # names are slow to get
        raise InputError(f"{role} must be {dtype}, not {array.dtype.name}")
    if not declared.admits(array.shape):
        found = f"{dtype}{format_shape(array.shape)}{_layout_hint(given, declared)}"
        raise InputError(f"{role} must be {declared}, not {found}")
    _check_limits(array, role)
    if isinstance(array, DeviceArray):
        return array
    # A type that is only equal, as after pickling, would give a view, which runs do not remember.
    wanted = None if array.dtype == dtype.numpy else dtype.numpy
    return np.require(array, wanted, ["C_CONTIGUOUS", "ALIGNED"])


def require_overwritable(
    names: list[str], given: Mapping[str, object], arrays: Mapping[str, Memory]
) -> None:
    """For aliased inputs: `arrays`, which the run writes to, must be the ones that were `given`."""
    for name in filter(arrays.__contains__, names):
        array = arrays[name]
        if array is not given[name] or (isinstance(array, np.ndarray) and not array.flags.carray):
            wanted = "a dense and writable array, where the program runs"
            raise InputError(f"input {name!r} is overwritten, so it must be {wanted}")


def with_strings(inputs: Mapping[str, Any], names: list[str]) -> Mapping[str, Any]:
    """These inputs as arrays of `str`. Unlike numbers, that takes a look at each element."""
    if not isinstance(inputs, Mapping):
        return inputs
    strings = {
        it: string_array(inputs[it], f"input {it!r}") for it in names if inputs.get(it) is not None
    }
    return {**inputs, **strings}


def string_array(given: object, role: str) -> Array:
    """An array of `str`. Other objects among them, such as a table's NaN, go through `str`."""
    if type(given) is np.ndarray and given.dtype == object and {*map(type, given.flat)} <= {str}:
        return given
    array = host_array(given, role) if _has_element_type(given) else np.array(given, object)
    if array.dtype.kind not in "OSTU":
        raise InputError(f"{role} must be string, not {array.dtype.name}")
    try:
        return np.array(list(map(_text, array.flat)), object).reshape(array.shape)
    except ValueError as error:
        raise InputError(f"{role} must be string: {error}") from None


def _text(element: object) -> str:
    if isinstance(element, list | tuple | np.ndarray):
        raise ValueError("its rows differ in length")
    return element.decode() if isinstance(element, bytes) else str(element)


def _check_limits(array: Memory, role: str) -> None:
    too_long = max(array.shape, default=0) > sizes.MAX_FREE_SIZE
    if too_long or array.ndim > MAX_RANK or array.nbytes > MAX_TENSOR_BYTES:
        raise LimitError(f"{role} is beyond the limits on tensors: {format_shape(array.shape)}")


def snapshot(given: object) -> Any:
    """A copy that later writes do not reach. A bad input is left for the run to refuse."""
    try:
        if not _has_element_type(given):
            return copy.deepcopy(given)
        _check_limits(array := _elements(given, ""), "")
    except (Error, TypeError):
        return given
    return array.copy()


def _elements(given: object, role: str) -> Memory:
    if isinstance(given, DeviceArray):
        return given
    if isinstance(given, np.ndarray):
        return host_array(given, role)
    from tensorkiln.tensor.dense import DenseTensor, unpacked  # most runs are given only arrays

    if isinstance(given, DenseTensor):
        return unpacked(given)
    if device := find_device(dlpack.device_name(given) or HOST):
        return device.from_dlpack(given, may_copy=True)
    return host_array(given, role)


def find_device(name: str) -> Device | None:
    """None for the host."""
    if name == HOST:
        return None
    from tensorkiln.backends.gpu.drivers import find_gpu  # most processes have no use for one

    return find_gpu(name)


def _has_element_type(given: object) -> bool:
    return hasattr(given, "__array__") or hasattr(given, "__dlpack__")


def _layout_hint(given: object, declared: Declaration) -> str:
    """Models do not say which layout they take, so a tensor's is never changed unasked."""
    from tensorkiln.tensor.dense import DenseTensor

    if isinstance(given, DenseTensor):
        form = Form(given.shape, Layout(given.layout))
        for layout in Layout:
            if declared.admits(form.to(layout).shape):
                return f'; to(layout="{layout}") would give this tensor that shape'
    return ""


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


def size_conflict(types: Mapping[str, TensorType], arrays: Mapping[str, Memory]) -> str | None:
    """A message, if sizes that the graph takes to be equal differ in these arrays."""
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
