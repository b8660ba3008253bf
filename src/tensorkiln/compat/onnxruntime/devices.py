"""Execution providers, devices and allocators. Any may be named, but only the CPU is there."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.compat.onnxruntime.capi.build_and_package_info import __version__
from tensorkiln.compat.onnxruntime.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtHardwareDeviceType,
    OrtMemType,
)
from tensorkiln.compat.onnxruntime.exceptions import also
from tensorkiln.errors import Notice, OptionError

__all__ = [
    "OrtArenaCfg",
    "OrtDevice",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtMemoryInfo",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
]

Provider: TypeAlias = str | tuple[str, Mapping[str, object]]

CPU = "CPUExecutionProvider"

_PROVIDERS = (
    *("Tensorrt", "CUDA", "MIGraphX", "OpenVINO", "Dnnl", "VitisAI", "QNN", "Nnapi", "VSINPU"),
    *("Js", "CoreML", "Dml", "Rknpu", "WebNN", "WebGpu", "Xnnpack", "CANN", "Azure", "CPU"),
)
_DEVICE_TYPES = {"cpu": 0, "gpu": 1, "cuda": 1, "webgpu": 1, "npu": 3, "cann": 3, "dml": 4}
_VENDORS = {
    "cuda": OrtDeviceVendorId.NVIDIA,
    "dml": OrtDeviceVendorId.MICROSOFT,
    "cann": OrtDeviceVendorId.HUAWEI,
}


def get_all_providers() -> list[str]:
    return [f"{name}ExecutionProvider" for name in _PROVIDERS]


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice(CPU, "tensorkiln", {"version": __version__}, {}, OrtHardwareDevice({}))]


def warn_of_absent(providers: Sequence[Provider] | None) -> None:
    """The CPU takes the place of any other provider, and of one that is misspelt."""
    listed = providers if isinstance(providers, list | tuple) else [providers or CPU]
    names = [it[0] if isinstance(it, list | tuple) and it else it for it in listed]
    if absent := ", ".join(repr(name) for name in names if name != CPU):
        warnings.warn(f"{CPU!r} is used in place of {absent}", Notice, stacklevel=3)


def require_cpu(device_type: str) -> None:
    if get_ort_device_type(device_type) != OrtDevice.cpu():
        fault = f"the session runs on the CPU, so it has no memory on {device_type!r}"
        raise also(RuntimeError, OptionError(fault))


def get_ort_device_type(device_type: str) -> int:
    if device_type not in _DEVICE_TYPES:
        known = ", ".join(_DEVICE_TYPES)
        raise OptionError(f"the device type cannot be {device_type!r}; it may be {known}")
    return _DEVICE_TYPES[device_type]


class OrtDevice:
    """Both of ONNX Runtime's classes of this name. The constructor is the native one's."""

    def __init__(self, device_type: int, mem_type: int, *vendor_and_device_id: int) -> None:
        self._type, self._mem_type = device_type, mem_type
        *_, self._vendor, self._id = 0, *vendor_and_device_id

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        vendor = _VENDORS.get(ort_device_name, 0) if vendor_id < 0 else vendor_id
        return OrtDevice(get_ort_device_type(ort_device_name), 0, int(vendor), device_id)

    @staticmethod
    def cpu() -> int:
        return _DEVICE_TYPES["cpu"]

    @staticmethod
    def cuda() -> int:
        return _DEVICE_TYPES["cuda"]

    @staticmethod
    def default_memory() -> int:
        return 0

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return self._mem_type


class OrtMemoryInfo(NamedTuple):
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


class OrtArenaCfg:
    """Has no effect, since a program plans its own arena."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, first: int | Mapping[str, int], *others: int) -> None:
        names = "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk"
        given = first if isinstance(first, Mapping) else {"max_mem": first}
        vars(self).update(given, **dict(zip(names, others, strict=False)))


class OrtHardwareDevice(NamedTuple):
    metadata: dict[str, str]
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    device_id: int = 0
    vendor: str = ""
    vendor_id: int = 0


class OrtEpDevice(NamedTuple):
    ep_name: str
    ep_vendor: str
    ep_metadata: dict[str, str]
    ep_options: dict[str, str]
    device: OrtHardwareDevice

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        return OrtMemoryInfo()
