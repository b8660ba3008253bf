"""DLPack for host memory. NumPy does the work, but lacks bfloat16, which is relabelled uint16."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import Any

import numpy as np

from tensorkiln.tensor.dtypes import Array, DType


class DeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    OPENCL = 4
    CUDA_MANAGED = 13


_UNSIGNED_16, _BFLOAT_16 = b"\x01\x10", b"\x04\x10"  # a DLDataType's code and bits
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # by the capsule's name
_TYPE_OFFSET = 20  # in a DLTensor

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_name(foreign: Any) -> str | None:
    """The device of an object's elements; None for the host, or if it does not say."""
    try:
        kind, number = foreign.__dlpack_device__()
    except (AttributeError, BufferError, ValueError):  # `imported` reports the error
        return None
    return f"cuda:{number}" if kind in (DeviceType.CUDA, DeviceType.CUDA_MANAGED) else None


def exported(array: Array, **options: Any) -> Any:
    if array.dtype.name != DType.bfloat16.name:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _element_type(capsule).raw = _BFLOAT_16
    return capsule


def imported(foreign: Any) -> Array:
    adapter = _BFloat16AsUint16(foreign)
    array = np.from_dlpack(adapter)
    return array.view(DType.bfloat16.numpy) if adapter.is_bfloat16 else array


class _BFloat16AsUint16:
    def __init__(self, foreign: Any) -> None:
        self._foreign = foreign
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._foreign.__dlpack__(**options)
        element_type = _element_type(capsule)
        if element_type.raw == _BFLOAT_16:
            element_type.raw, self.is_bfloat16 = _UNSIGNED_16, True
        return capsule


def _element_type(capsule: Any) -> ctypes.Array[ctypes.c_char]:
    name = _name_of(capsule)
    address = _pointer_of(capsule, name) + _TENSOR_OFFSETS[name] + _TYPE_OFFSET
    return (ctypes.c_char * 2).from_address(address)
