"""NVIDIA's GPUs, through CuPy. All work goes to CUDA's default stream, as PyTorch's does."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, driver, runtime

from tensorkiln.backends.gpu.commands import LARGEST_GROUP, LibraryProduct, Limits
from tensorkiln.backends.gpu.drivers.base import Gpu, Launcher
from tensorkiln.backends.gpu.drivers.nvrtc import compile_cuda
from tensorkiln.errors import InputError, RunError, UnsupportedError
from tensorkiln.tensor.devices import DeviceArray, DeviceInfo, Place
from tensorkiln.tensor.dtypes import Array, DType

_PARAMETER_BYTES = 4096

# Each library's error, and the status by which it says that memory ran out.
_ERRORS = {runtime.CUDARuntimeError: 2, driver.CUDADriverError: 2, cublas.CUBLASError: 3}

# Each type's GEMM, and its alpha and beta.
_GEMMS: dict[DType, tuple[Any, Array]] = {
    DType.float32: (cublas.sgemm, np.array([1, 0], np.float32)),
    DType.float64: (cublas.dgemm, np.array([1, 0], np.float64)),
}


class CudaGpu(Gpu):
    """A block is a `cupy.cuda.MemoryPointer`, from CuPy's pool unless it is borrowed."""

    dialect = "cuda"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self._cublas_lock = threading.Lock()  # threads share cuBLAS's handle, and its workspace
        properties = runtime.getDeviceProperties(number)
        self._architecture = properties["major"] * 10 + properties["minor"]
        major, rest = divmod(runtime.driverGetVersion(), 1000)
        self.info = DeviceInfo(
            name=f"cuda:{number}",
            model=properties["name"].decode(),
            driver=f"CUDA {major}.{rest // 10}, sm_{self._architecture}",
            memory_bytes=properties["totalGlobalMem"],
            compute_units=properties["multiProcessorCount"],
            has_float64=True,
            is_gpu=True,
        )
        self.limits = Limits(
            group_size=LARGEST_GROUP,
            units=self.info.compute_units,
            has_float64=True,
            has_library=True,
            parameter_bytes=_PARAMETER_BYTES,
        )

    @staticmethod
    def count() -> int:
        try:
            return int(runtime.getDeviceCount())  # this raises if there is none
        except runtime.CUDARuntimeError as error:
            raise UnsupportedError(
                f"no CUDA device was found ({error}); it needs an NVIDIA GPU, and a driver that "
                "is as new as CuPy's CUDA, which nvidia-smi shows"
            ) from None

    @contextmanager
    def _activated(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._number), cupy.cuda.Stream.null:
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise self._out_of_memory(error) from None
        except tuple(_ERRORS) as error:
            if error.status == _ERRORS.get(type(error)):
                raise self._out_of_memory(error) from None
            raise RunError(f"{self.info.name} failed: {error}") from None

    # Memory

    def _allocate(self, nbytes: int) -> Place:
        return Place(cupy.cuda.alloc(nbytes))

    def borrow(self, address: int, nbytes: int, owner: object) -> Place:
        with self.current():
            found = runtime.pointerGetAttributes(address)
            if found.type == runtime.memoryTypeUnregistered or found.device != self._number:
                raise InputError(
                    f"the address {address:#x} is not in the memory of {self.info.name}"
                )
            memory = cupy.cuda.UnownedMemory(address, nbytes, owner, self._number)
        return Place(cupy.cuda.MemoryPointer(memory, 0))

    def address(self, place: Place) -> int:
        return int(place.block.ptr + place.offset)

    def upload(self, target: Place, source: Array) -> None:
        with self.current():
            _pointer(target).copy_from_host(source.ctypes.data, source.nbytes)

    def download(self, target: Array, source: Place) -> None:
        with self.current():
            _pointer(source).copy_to_host(target.ctypes.data, target.nbytes)

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        with self.current():
            _pointer(target).copy_from_device_async(_pointer(source), nbytes)

    def clear(self, target: Place, nbytes: int) -> None:
        with self.current():
            _pointer(target).memset_async(0, nbytes)

    def wait(self, finish: bool = True) -> None:
        """CUDA starts its work without being told to."""
        if finish:
            with self.current():
                cupy.cuda.Stream.null.synchronize()

    def from_dlpack(self, foreign: Any, may_copy: bool) -> DeviceArray:
        with self.current():
            try:
                array = cupy.from_dlpack(foreign)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise InputError(
                    f"an array on {self.info.name} cannot be shared: {error}"
                ) from None
            if not array.flags.c_contiguous:
                if not may_copy:
                    raise InputError("a tensor on a device is dense; make the array contiguous")
                array = array.copy(order="C")
        place = Place(array.data) if array.size else self.allocate(0)
        return DeviceArray(self, place, DType.of(array.dtype).numpy, array.shape)

    def to_dlpack(self, array: DeviceArray) -> Any:
        self.wait()  # CuPy makes the consumer wait for its current stream, which may not be ours
        return cupy.ndarray(array.shape, array.dtype, _pointer(array.place))

    # Kernels

    def _compile(self, source: str) -> Any:
        module = cupy.cuda.Module()
        module.load(compile_cuda(source, self._architecture))
        return module

    def _launcher(self, module: Any, name: str, groups: range, numbers: Sequence[int]) -> Launcher:
        function = module.get_function(name)
        grid = (len(groups),)
        block = (self.limits.group_size,)
        first, *last = map(np.int64, (groups.start, *numbers))
        return lambda places: partial(function, grid, block, (first, *map(_pointer, places), *last))

    def product_launcher(self, product: LibraryProduct, shape: Sequence[int]) -> Launcher:
        """cuBLAS is column-major, so it is asked for the transpose: right' x left'."""
        rows, depth, columns = shape
        multiply, scalars = _GEMMS[product.dtype]
        one, zero = scalars.ctypes.data, scalars[1:].ctypes.data
        plain, transposed = cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T
        right_op, pitch = (transposed, depth) if product.is_right_transposed else (plain, columns)
        problem = (self._cublas, right_op, plain, columns, rows, depth)

        def work(left: int, right: int, result: int) -> None:
            with self._cublas_lock:
                multiply(*problem, one, right, pitch, left, depth, zero, result, columns)

        return lambda places: partial(work, *map(self.address, places))

    @cached_property
    def _cublas(self) -> int:
        """CuPy would make a handle for each thread, and each `run_async` has a new thread.

        A handle's defaults are what is wanted: full precision, and scalars on the host.
        """
        return int(cublas.create())


def _pointer(place: Place) -> Any:
    return place.block + place.offset
