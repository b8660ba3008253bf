"""The interface to a device that holds tensors, and arrays on one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.layouts import Form

HOST = "cpu"


class DeviceInfo(NamedTuple):
    """`context` and `queue` are a `cl_context` and a `cl_command_queue`; CUDA's defaults are 0."""

    name: str
    model: str
    driver: str
    memory_bytes: int
    compute_units: int
    has_float64: bool
    is_gpu: bool
    context: int = 0
    queue: int = 0


class Place(NamedTuple):
    """A device address: an offset into a reference-counted block of memory."""

    block: Any
    offset: int = 0


class Device(Protocol):
    """An in-order queue of work. Only `upload`, `download` and `wait` block."""

    info: DeviceInfo

    def allocate(self, nbytes: int) -> Place: ...

    def borrow(self, address: int, nbytes: int, owner: object) -> Place:
        """Wrap foreign memory, which `owner` keeps alive."""

    def address(self, place: Place) -> int:
        """The raw pointer or handle, as `borrow` takes it."""

    def upload(self, target: Place, source: Array) -> None:
        """The array is dense, here and in `download`."""

    def download(self, target: Array, source: Place) -> None: ...

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        """The two do not overlap, here and in `convert`."""

    def convert(
        self, source: DeviceArray, source_form: Form, target: DeviceArray, target_form: Form
    ) -> None: ...

    def clear(self, target: Place, nbytes: int) -> None: ...

    def wait(self, finish: bool = True) -> None: ...

    def from_dlpack(self, foreign: Any, may_copy: bool) -> DeviceArray:
        """Another library's array on this device, through DLPack."""

    def to_dlpack(self, array: DeviceArray) -> Any:
        """An object with `__dlpack__` for the array. Raises BufferError if that is unsupported."""


@dataclass(frozen=True)
class DeviceArray:
    """Dense elements on a device."""

    device: Device
    place: Place
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @staticmethod
    def empty(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        return DeviceArray(device, device.allocate(math.prod(shape) * dtype.itemsize), dtype, shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def copy(self) -> DeviceArray:
        twin = DeviceArray.empty(self.device, self.shape, self.dtype)
        self.device.copy(twin.place, self.place, self.nbytes)
        return twin

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.device.download(array, self.place)
        return array


def on_host(elements: Array | DeviceArray) -> Array:
    return elements.to_host() if isinstance(elements, DeviceArray) else elements
