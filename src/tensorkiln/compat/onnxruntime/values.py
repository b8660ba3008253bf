"""`OrtValue`: a NumPy array, or a sequence or map that a run gave, under ONNX Runtime's methods."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.compat.onnxruntime.devices import OrtMemoryInfo, require_cpu
from tensorkiln.compat.onnxruntime.element_types import CODES, TENSOR_TYPES, numeric_type
from tensorkiln.compat.onnxruntime.exceptions import also
from tensorkiln.compat.onnxruntime.unsupported import SPARSE, refusing
from tensorkiln.driver.donation import mark_refilled
from tensorkiln.errors import Error, InputError, translate_exhaustion
from tensorkiln.tensor import dlpack
from tensorkiln.tensor.arguments import checked_shape
from tensorkiln.tensor.dtypes import Array, DType

__all__ = ["OrtValue", "copy_tensors"]


class OrtValue:
    """It shares the memory of what it is made from, if that is contiguous."""

    def __init__(self, content: Any, onnx_type: str = "") -> None:
        """Internal. `onnx_type` is needed only for what is not a tensor."""
        self._content: Any = content._content if isinstance(content, OrtValue) else content
        self._onnx_type = onnx_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise misuse(f"an OrtValue is made from an array, not {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, numeric_type(numpy_obj.dtype).numpy, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits, read as another type of the same width."""
        dtype = numeric_type(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise misuse(f"{data.dtype} cannot be read as {dtype}, which has another width")
        return cls.ortvalue_from_numpy(data.view(dtype.numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(device_type)
        with translate_exhaustion():
            return cls(np.zeros(_shape(shape), numeric_type(element_type).numpy))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """From an object that has `__dlpack__`, or from the capsule that this gives."""
        if type(data).__name__ == "PyCapsule":
            data = SimpleNamespace(__dlpack__=lambda capsule=data, **_: capsule)
        if not hasattr(data, "__dlpack__"):
            raise also(TypeError, InputError(f"{type(data).__name__} does not support DLPack"))
        array = data if isinstance(data, np.ndarray) else dlpack.imported(data)
        if not array.flags.c_contiguous:
            raise misuse("an OrtValue can share only contiguous memory")
        if array is not data and not array.flags.writeable:  # NumPy's view of any older capsule
            array = array_at(array.ctypes.data, array.shape, array.dtype, owner=array)
        return cls.ortvalue_from_numpy(array)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and "seq(tensor" in self._onnx_type

    def is_sparse_tensor(self) -> bool:
        return False

    def numpy(self) -> Array:
        """Not a copy."""
        if not isinstance(self._content, np.ndarray):
            held = self._onnx_type if self.has_value() else "nothing"
            raise misuse(f"this OrtValue holds {held}, not a tensor")
        return self._content.view()

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return TENSOR_TYPES[DType.of(self._content.dtype)] if self.is_tensor() else self._onnx_type

    def element_type(self) -> int:
        return CODES[DType.of(self.numpy().dtype)]

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def data_ptr(self) -> int:
        array = self.numpy()
        return array.ctypes.data if array.size else 0

    def device_name(self) -> str:
        return "cpu"

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Takes as many elements as it has, of its own type and in any shape."""
        if not isinstance(data, np.ndarray | OrtValue):
            fault = f"the data must be an array or an OrtValue, not {type(data).__name__}"
            raise also(TypeError, InputError(fault))
        new, own = np.asarray(data), self.numpy()
        if new.size != own.size or new.dtype.name != own.dtype.name:
            raise misuse(f"{describe(own)} cannot be updated from {describe(new)}")
        own[...] = new.reshape(own.shape)
        mark_refilled([own])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.exported(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return int(dlpack.DeviceType.CPU), 0

    ort_value_from_sparse_tensor = as_sparse_tensor = refusing(SPARSE)

    # Packages reach through to ONNX Runtime's native value, for its `to_dlpack`.

    def _get_c_value(self) -> OrtValue:
        return self

    _ortvalue = property(_get_c_value)
    to_dlpack = __dlpack__


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise misuse(f"{len(src)} values cannot be copied to {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def array_at(
    address: int, shape: Sequence[int], element_type: DTypeLike | int, owner: object = None
) -> Array:
    """A view of memory that the caller keeps alive, unless its `owner` is given."""
    dtype, sizes = numeric_type(element_type), _shape(shape)
    if 0 in sizes:
        return np.empty(sizes, dtype.numpy)
    if address <= 0:
        raise misuse(f"{dtype}{list(sizes)} cannot be at the address {address}")
    layout = {"data": (int(address), False), "shape": sizes, "typestr": f"=u{dtype.itemsize}"}
    memory = SimpleNamespace(__array_interface__={"version": 3, **layout}, owner=owner)
    return np.asarray(memory).view(dtype.numpy)


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def misuse(fault: str) -> Error:
    """Where values and bindings fail, ONNX Runtime raises `RuntimeError`."""
    return also(RuntimeError, InputError(fault))


def _shape(given: Sequence[int]) -> tuple[int, ...]:
    try:
        return checked_shape(given)
    except Error as error:
        raise also(RuntimeError, error) from None
