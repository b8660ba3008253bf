"""A tensor's memory, on the host or on a device: making it, borrowing it, and copying it."""

from __future__ import annotations

import ctypes
import math
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import InputError, LimitError
from tensorkiln.tensor import layouts
from tensorkiln.tensor.devices import Device, DeviceArray, on_host
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.layouts import Form

Memory: TypeAlias = Array | DeviceArray

ALIGNMENT = 64  # bytes: a cache line, and the widest vector

# `DATA_POINTERS[id(array) >> 3]` is `array.ctypes.data`, some ten times faster. It reads what
# `PyArray_DATA` reads: NumPy's ABI keeps the data pointer just after Python's object header.
DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def raw_bytes(array: Array) -> memoryview:
    """The elements in order, little-endian."""
    dense = np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.name)
    return dense.reshape(-1).view(np.uint8).data


def device_of(memory: Memory) -> Device | None:
    return memory.device if isinstance(memory, DeviceArray) else None


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any], device: Device | None) -> Memory:
    if device is None:
        return host_zeros(shape, dtype)
    array = DeviceArray.empty(device, shape, dtype)
    device.clear(array.place, array.nbytes)
    return array


def host_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block.data, -block.ctypes.data % ALIGNMENT)
    except (MemoryError, ValueError) as error:
        raise LimitError(f"no tensor of shape {list(shape)} can be made: {error}") from None


def at_address(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device | None, owner: object
) -> Memory:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0:
        return zeros(shape, dtype, device)
    if address == 0 or address % dtype.itemsize:
        raise InputError(f"{dtype} elements cannot lie at the address {address:#x}")
    if device is not None:
        return DeviceArray(device, device.borrow(address, nbytes, owner), dtype, shape)
    block = (ctypes.c_char * nbytes).from_address(address)
    vars(block)["owner"] = owner
    return np.frombuffer(memoryview(block), np.uint8).view(dtype).reshape(shape)


def transfer(source: Memory, source_form: Form, target: Memory, target_form: Form) -> None:
    """Copy between forms and devices. Source and target may overlap only on the host."""
    is_verbatim = source_form.has_same_order(target_form) and not target_form.is_packed
    if not isinstance(target, DeviceArray):
        if isinstance(source, DeviceArray) and is_verbatim and target.flags.c_contiguous:
            source.device.download(target, source.place)
        else:
            layouts.convert(on_host(source), source_form, target, target_form)
    elif isinstance(source, DeviceArray) and source.device is target.device:
        if is_verbatim:
            target.device.copy(target.place, source.place, target.nbytes)
        else:
            target.device.convert(source, source_form, target, target_form)
    elif is_verbatim:
        target.device.upload(target.place, np.ascontiguousarray(on_host(source)))
    else:
        staged = host_zeros(target.shape, target.dtype)
        layouts.convert(on_host(source), source_form, staged, target_form)
        target.device.upload(target.place, staged)
