"""The C view of a tensor: Halide's `halide_buffer_t`, and its element type."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tensorkiln.errors import LimitError, OptionError
from tensorkiln.tensor.dtypes import DType

_DEVICE_DIRTY = 2  # the flag that says that the device has the elements


class TypeCode(IntEnum):
    INT = 0
    UINT = 1
    FLOAT = 2
    BFLOAT = 4


class ElementType(NamedTuple):
    code: TypeCode
    bits: int
    lanes: int = 1

    @staticmethod
    def of(dtype: DType) -> ElementType:
        if dtype is DType.bool:
            return ElementType(TypeCode.UINT, 1)
        if dtype is DType.bfloat16:
            return ElementType(TypeCode.BFLOAT, 16)
        codes = {"signed": TypeCode.INT, "unsigned": TypeCode.UINT, "float": TypeCode.FLOAT}
        return ElementType(codes[dtype.kind], dtype.bits)


class _Dimension(ctypes.Structure):
    _fields_ = (
        ("min", ctypes.c_int32),
        ("extent", ctypes.c_int32),
        ("stride", ctypes.c_int32),
        ("flags", ctypes.c_uint32),
    )


def _buffer_struct(code: type[ctypes.c_int32 | ctypes.c_uint8]) -> type[ctypes.Structure]:
    class HalideType(ctypes.Structure):
        _fields_ = (("code", code), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))

    class HalideBuffer(ctypes.Structure):
        _fields_ = (
            ("device", ctypes.c_uint64),
            ("device_interface", ctypes.c_void_p),
            ("host", ctypes.c_void_p),
            ("flags", ctypes.c_uint64),
            ("type", HalideType),
            ("dimensions", ctypes.c_int32),
            ("dim", ctypes.POINTER(_Dimension)),
            ("padding", ctypes.c_void_p),
        )

    return HalideBuffer


# MNN gives the type's code four bytes, except under MSVC, where it has Halide's one.
_STRUCTS = {"mnn": _buffer_struct(ctypes.c_int32), "halide": _buffer_struct(ctypes.c_uint8)}


def halide_buffer(
    abi: str,
    element_type: ElementType,
    shape: Sequence[int],
    strides: Sequence[int],
    *,
    address: int,
    on_device: bool,
    owner: object,
) -> ctypes.Structure:
    if not isinstance(abi, str) or abi not in _STRUCTS:
        raise OptionError(f"abi cannot be {abi!r}; it may be {', '.join(_STRUCTS)}")
    if any(abs(number) >= 2**31 for number in (*shape, *strides)):
        raise LimitError(
            f"a halide_buffer_t has 32 bits for each extent and stride, "
            f"too few for the shape {list(shape)} with strides {list(strides)}"
        )
    dimensions = [_Dimension(0, *pair) for pair in zip(shape, strides, strict=True)]
    buffer = _STRUCTS[abi](
        type=tuple(element_type),
        dimensions=len(shape),
        dim=(_Dimension * len(shape))(*dimensions),
    )
    if on_device:
        buffer.device, buffer.flags = address, _DEVICE_DIRTY
    else:
        buffer.host = address
    buffer.owner = owner
    return buffer
