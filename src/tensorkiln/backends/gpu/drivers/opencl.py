"""Any vendor's device, through pyopencl. All work goes into one in-order queue."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from tensorkiln.backends.gpu.commands import LARGEST_GROUP, SMALLEST_GROUP, Limits
from tensorkiln.backends.gpu.drivers.base import Gpu, Launcher, Work
from tensorkiln.errors import InputError, RunError, UnsupportedError
from tensorkiln.runtime.text_format import format_bytes
from tensorkiln.tensor.devices import DeviceArray, DeviceInfo, Place
from tensorkiln.tensor.dtypes import Array

_INT64 = struct.Struct("=q")
_ZERO = np.zeros(1, np.uint8)


class OpenClGpu(Gpu):
    dialect = "opencl"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        name, self._device = f"opencl:{number}", _devices()[number]
        device = self._device
        try:
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        except cl.Error as error:
            raise UnsupportedError(f"{name} cannot be opened: {error}; check its driver") from None
        self.info = DeviceInfo(
            name=name,
            model=device.name.strip(),
            driver=f"{device.platform.name.strip()} {device.driver_version}",
            memory_bytes=device.global_mem_size,
            compute_units=device.max_compute_units,
            has_float64="cl_khr_fp64" in device.extensions.split(),
            is_gpu=not device.type & cl.device_type.CPU,
            context=self._context.int_ptr,
            queue=self._queue.int_ptr,
        )
        items = min(device.max_work_group_size, device.max_work_item_sizes[0], LARGEST_GROUP)
        if items < SMALLEST_GROUP or device.profile != "FULL_PROFILE":
            raise UnsupportedError(
                f"{name} ({self.info.model}) lacks the full profile or work-groups of "
                f"{SMALLEST_GROUP} items; `tensorkiln devices` lists the others"
            )
        self.limits = Limits(
            group_size=1 << (items.bit_length() - 1),
            units=self.info.compute_units,
            has_float64=self.info.has_float64,
            has_library=False,
            parameter_bytes=device.max_parameter_size,
        )

    @staticmethod
    def count() -> int:
        if not (devices := _devices()):
            raise UnsupportedError(
                "no OpenCL device was found; install your GPU's OpenCL driver, or PoCL "
                "(Debian's pocl-opencl-icd) to run on the processor"
            )
        return len(devices)

    @contextmanager
    def _activated(self) -> Iterator[None]:
        try:
            yield
        except cl.MemoryError as error:  # drivers may find that out only when a block is first used
            raise self._out_of_memory(error) from None
        except cl.Error as error:
            raise RunError(f"{self.info.name} failed: {error}") from None

    # Memory

    def _allocate(self, nbytes: int) -> Place:
        if nbytes > (largest := self._device.max_mem_alloc_size):
            needed = f"{format_bytes(nbytes)} are needed in one piece"
            raise self._out_of_memory(f"{needed}, and its driver allows {format_bytes(largest)}")
        return Place(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes))

    def borrow(self, address: int, nbytes: int, owner: object) -> Place:
        """OpenCL counts references, so the owner is not needed."""
        with self.current():
            block: Any = cl.Buffer.from_int_ptr(address, retain=True)
            if block.context != self._context:
                raise InputError(f"the cl_mem must be made in the context of {self.info.name}")
            if block.size < nbytes:
                raise InputError(f"the cl_mem has {block.size} bytes, and not the {nbytes} needed")
        return Place(block)

    def address(self, place: Place) -> int:
        return int(place.block.int_ptr)

    def upload(self, target: Place, source: Array) -> None:
        if source.size:
            with self.current():
                cl.enqueue_copy(self._queue, target.block, _bytes(source), dst_offset=target.offset)

    def download(self, target: Array, source: Place) -> None:
        if target.size:
            with self.current():
                cl.enqueue_copy(self._queue, _bytes(target), source.block, src_offset=source.offset)

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        if nbytes:
            with self.current():
                cl.enqueue_copy(
                    self._queue,
                    target.block,
                    source.block,
                    byte_count=nbytes,
                    src_offset=source.offset,
                    dst_offset=target.offset,
                )

    def clear(self, target: Place, nbytes: int) -> None:
        if nbytes:
            with self.current():
                cl.enqueue_fill_buffer(self._queue, target.block, _ZERO, target.offset, nbytes)

    def wait(self, finish: bool = True) -> None:
        with self.current():
            if finish:
                self._queue.finish()
            else:
                self._queue.flush()

    def from_dlpack(self, foreign: Any, may_copy: bool) -> DeviceArray:
        raise UnsupportedError("OpenCL memory is borrowed by its cl_mem, with Tensor.from_address")

    def to_dlpack(self, array: DeviceArray) -> Any:
        raise BufferError('DLPack cannot share OpenCL memory; use to(device="cpu") first')

    # Kernels

    def _compile(self, source: str) -> Any:
        exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        is_exact = self._device.single_fp_config & exact
        options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else ["-w"]
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(self._context, source).build(options)

    def _launcher(self, module: Any, name: str, groups: range, numbers: Sequence[int]) -> Launcher:
        """Arguments belong to the kernel object, so each launcher has its own."""
        kernel, size = cl.Kernel(module, name), self.limits.group_size
        kernel.set_arg(0, _INT64.pack(groups.start))
        for slot, number in enumerate(numbers, kernel.num_args - len(numbers)):
            kernel.set_arg(slot, _INT64.pack(number))
        items = len(groups) * size
        work = partial(cl.enqueue_nd_range_kernel, self._queue, kernel, (items,), (size,))

        def on_buffers(places: Sequence[Place]) -> Work:
            for number, (block, offset) in enumerate(places):
                kernel.set_arg(1 + 2 * number, block)
                kernel.set_arg(2 + 2 * number, _INT64.pack(offset))
            return work

        return on_buffers


def _devices() -> list[cl.Device]:
    """GPUs come first, and of those the ones with memory of their own."""
    devices: list[cl.Device] = []
    with suppress(cl.Error):  # raised when there is no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # raised when it has no device
                devices += platform.get_devices()
    return sorted(
        devices, key=lambda it: (not it.type & cl.device_type.GPU, it.host_unified_memory)
    )


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
