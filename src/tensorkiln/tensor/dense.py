"""A dense tensor: elements in one of three layouts, on the host or on a device."""

from __future__ import annotations

import ctypes
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import DTypeError, InputError, OptionError, ShapeError, UnsupportedError
from tensorkiln.tensor import arguments, dlpack, halide, memory, strided_views
from tensorkiln.tensor.devices import HOST, Device, DeviceArray, DeviceInfo
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.layouts import Form, Layout, clear_padding
from tensorkiln.tensor.memory import Memory


class DenseTensor(ABC):
    """All of `tensorkiln.Tensor` except looking up devices, which needs the back ends."""

    _memory: Memory
    _form: Form

    @staticmethod
    @abstractmethod
    def _find_device(name: str) -> Device | None:
        """None for the host."""

    # Construction

    def __init__(self, array: Any, layout: str | None = None, device: str | None = None) -> None:
        """Borrow an array, whose axes are in the layout's order: by default NCHW.

        It is copied only to be packed as NC4HW4, or to go to another device.
        """
        if not isinstance(array, DenseTensor):
            elements = self._memory_of(array)
            is_nhwc = layout is not None and Layout.named(layout) is Layout.NHWC
            given = Form(elements.shape, Layout.NHWC if is_nhwc else Layout.NCHW)
            array = self._wrapping(elements, given)
        made = array.to(layout, device)
        self._memory, self._form = made._memory, made._form

    @classmethod
    def zeros(
        cls,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        layout: str = "NCHW",
        device: str = HOST,
    ) -> Self:
        """A tensor that owns its memory, which on the host is aligned to 64 bytes."""
        form = Form(arguments.checked_shape(shape), Layout.named(layout))
        dtype, found = DType.of(dtype).numpy, cls._find_device(device)
        return cls._wrapping(memory.zeros(form.memory_shape, dtype, found), form)

    @classmethod
    def from_address(
        cls,
        address: int,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        layout: str = "NCHW",
        device: str = HOST,
        owner: object = None,
    ) -> Self:
        """Borrow dense memory that is already in this layout: a pointer, or OpenCL's `cl_mem`.

        The tensor never frees it, and keeps `owner` alive for as long as it is used.
        """
        if not isinstance(address, Integral) or not 0 <= address < 2**63:
            raise InputError(f"{address!r} is not an address")
        form = Form(arguments.checked_shape(shape), Layout.named(layout))
        dtype, found = DType.of(dtype).numpy, cls._find_device(device)
        elements = memory.at_address(int(address), form.memory_shape, dtype, found, owner)
        return cls._wrapping(elements, form)

    @classmethod
    def _wrapping(cls, elements: Memory, form: Form) -> Self:
        tensor = cls.__new__(cls)
        tensor._memory, tensor._form = elements, form
        return tensor

    @classmethod
    def _memory_of(cls, array: Any) -> Memory:
        if isinstance(array, DeviceArray):
            return array
        if device := cls._find_device(dlpack.device_name(array) or HOST):
            return device.from_dlpack(array, may_copy=False)
        return arguments.in_native_form(arguments.host_array(array, "what a Tensor is made from"))

    # Properties

    @property
    def layout(self) -> str:
        return self._form.layout.value

    @property
    def shape(self) -> tuple[int, ...]:
        """In the layout's order, and without padding."""
        return self._form.shape

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """The shape, except that NC4HW4's is (blocks, N, H, W, 4)."""
        return self._form.memory_shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, for the axes of `memory_shape`."""
        if isinstance(self._memory, DeviceArray) or self._memory.flags.c_contiguous:
            return strided_views.dense_strides(self.memory_shape)
        return strided_views.strides_of(self._memory)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, without padding."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take, with padding."""
        return self._memory.nbytes

    @property
    def batch(self) -> int:
        return self._form.extent("N")

    @property
    def channel(self) -> int:
        return self._form.extent("C")

    @property
    def height(self) -> int:
        return self._form.extent("H")

    @property
    def width(self) -> int:
        return self._form.extent("W")

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._memory.dtype

    @property
    def element_type(self) -> halide.ElementType:
        """Halide's `code`, `bits` and `lanes`."""
        return halide.ElementType.of(DType.of(self.dtype))

    @property
    def device(self) -> str:
        info = self.device_info
        return info.name if info else HOST

    @property
    def device_info(self) -> DeviceInfo | None:
        device = memory.device_of(self._memory)
        return device.info if device else None

    @property
    def address(self) -> int:
        """The address of the first element; on OpenCL, the `cl_mem`."""
        if isinstance(self._memory, DeviceArray):
            return self._memory.device.address(self._memory.place)
        return self._memory.ctypes.data

    # Copies and views

    def to(self, layout: str | None = None, device: str | None = None) -> Self:
        """The same elements in another layout or device; this tensor if nothing is to change."""
        form, target = self._destination(layout, device)
        if form == self._form and target is memory.device_of(self._memory):
            return self
        return self._copied(form, target)

    def clone(self) -> Self:
        """A dense copy that shares nothing."""
        return self._copied(*self._destination(None, None))

    def zeros_like(self, layout: str | None = None, device: str | None = None) -> Self:
        """What `to` would give, but new and with no elements copied."""
        form, target = self._destination(layout, device)
        return self._wrapping(memory.zeros(form.memory_shape, self.dtype, target), form)

    def copy_from(self, source: Any) -> None:
        """Take the elements of a tensor in any layout and device, or of an array of this shape."""
        if not isinstance(source, DenseTensor):
            layout = Layout.NCHW if self._form.is_packed else self._form.layout
            source = type(self)(source, layout)
        if source.dtype != self.dtype:
            raise DTypeError(f"{source.dtype} elements cannot be copied to a {self.dtype} tensor")
        if source._form.to(self._form.layout) != self._form:
            raise ShapeError(f"a tensor {source._form} cannot be copied to one {self._form}")
        self._require_writable()
        if source.device == self.device != HOST:
            source = source.clone()  # borrowed memory may overlap in ways that cannot be seen
        memory.transfer(source._memory, source._form, self._memory, self._form)

    def restride(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
    ) -> Self:
        """A view that stays within this tensor's memory. Strides and offset count elements."""
        shape = arguments.checked_shape(shape)
        dense = strided_views.dense_strides(shape)
        form = Form(shape, self._form.layout)
        strides = dense if strides is None else arguments.whole_numbers(strides, "strides")
        (offset,) = arguments.whole_numbers([offset], "offsets")
        if self._form.is_packed or form.is_packed:
            raise UnsupportedError('strides cannot describe NC4HW4; use to("NCHW") first')
        if not isinstance(self._memory, DeviceArray):
            return self._wrapping(
                strided_views.restrided(self._memory, shape, strides, offset), form
            )
        if (strides, offset) != (dense, 0):
            raise UnsupportedError("a tensor on a device is dense, so only its shape can change")
        strided_views.require_within(shape, strides, offset, range(self.size))
        return self._wrapping(dataclasses.replace(self._memory, shape=shape), form)

    def _destination(self, layout: str | None, device: str | None) -> tuple[Form, Device | None]:
        form = self._form if layout is None else self._form.to(Layout.named(layout))
        return form, memory.device_of(self._memory) if device is None else self._find_device(device)

    def _copied(self, form: Form, device: Device | None) -> Self:
        elements = memory.zeros(form.memory_shape, self.dtype, device)
        memory.transfer(self._memory, self._form, elements, form)
        return self._wrapping(elements, form)

    # Access to the elements

    @contextmanager
    def map(self, mode: Literal["r", "w", "rw"], layout: str | None = None) -> Iterator[Array]:
        """An array over the memory, in `memory_shape`; or over a copy, for a device or a layout.

        What is written to a copy reaches the tensor when the block ends without an exception.
        """
        if mode not in ("r", "w", "rw"):
            raise OptionError(f"mode cannot be {mode!r}; it may be r, w, rw")
        if writes := mode != "r":
            self._require_writable()
        mapped = self.to(layout, HOST)
        assert not isinstance(mapped._memory, DeviceArray)
        array = mapped._memory.view()
        array.flags.writeable = writes
        try:
            yield array
        finally:
            array.flags.writeable = False  # a later write would be lost if this is a copy
            if writes:
                clear_padding(mapped._memory, mapped._form)
        if writes and mapped is not self:
            self.copy_from(mapped)

    def wait(self, finish: bool = True) -> None:
        """Block until the device has finished its queued work, or with False only flush it."""
        if device := memory.device_of(self._memory):
            device.wait(finish)

    def halide_buffer(self, abi: Literal["mnn", "halide"] = "mnn") -> ctypes.Structure:
        """A `halide_buffer_t` with the axes of `memory_shape`. It keeps the memory alive."""
        self.wait()
        described = (self.element_type, self.memory_shape, self.strides)
        on_device = self.device != HOST
        return halide.halide_buffer(
            abi, *described, address=self.address, on_device=on_device, owner=self
        )

    def _require_writable(self) -> None:
        if not isinstance(self._memory, DeviceArray) and not self._memory.flags.writeable:
            raise InputError("this tensor's memory is read-only; its clone() is not")

    # Python's and NumPy's protocols. They use `shape`, so packed elements are unpacked.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False and (self._form.is_packed or self.device != HOST):
            raise InputError(f"only a copy of {self!r} can be a NumPy array")
        elements = unpacked(self)
        if isinstance(elements, DeviceArray):
            return np.asarray(elements.to_host(), dtype)
        return np.array(elements.view(), dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Absent if it cannot describe the memory, so that NumPy falls back to `__array__`."""
        elements = self._memory
        if isinstance(elements, DeviceArray) or self._form.is_packed or self.dtype.kind == "V":
            raise AttributeError("__array_interface__")
        return elements.__array_interface__

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, number = self.device.partition(":")
        return dlpack.DeviceType[kind.upper()].value, int(number or 0)

    def __dlpack__(self, **options: Any) -> Any:
        to_host = options.get("dl_device") == (dlpack.DeviceType.CPU, 0)
        elements = unpacked(self.to(device=HOST) if to_host else self)
        if options.get("copy") is False and elements is not self._memory:
            raise BufferError(f"only a copy of {self!r} can be exported")
        if isinstance(elements, DeviceArray):
            source = elements.copy() if options.pop("copy", None) else elements  # CuPy would refuse
            return source.device.to_dlpack(source).__dlpack__(**options)
        return dlpack.exported(elements, **options)

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: object) -> Self:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (np.asarray(self), self.layout, self.device)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{self._form} on {self.device}>"

    def __str__(self) -> str:
        return f"{self.dtype}{self._form} on {self.device}\n{np.asarray(self)}"


def unpacked(tensor: DenseTensor) -> Memory:
    """The elements in the tensor's `shape`, on its device."""
    return tensor.to(Layout.NCHW)._memory if tensor._form.is_packed else tensor._memory
