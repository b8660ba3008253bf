"""A compiled program, loaded onto a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.backends.gpu.commands import Limits
from tensorkiln.backends.gpu.drivers import find_gpu
from tensorkiln.backends.gpu.drivers.base import Gpu
from tensorkiln.backends.gpu.host import GpuFrame
from tensorkiln.backends.gpu.program import DeviceCode, LoadedProgram
from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.runtime.explanation import Explanation
from tensorkiln.runtime.frame_pool import FramePool
from tensorkiln.runtime.protocol import DeviceRunner, Options
from tensorkiln.tensor.memory import Memory


class GpuRunner(DeviceRunner):
    """When a run returns, the device is done with it."""

    device: Gpu

    def __init__(self, gpu: Gpu, code: DeviceCode, options: Options) -> None:
        self.device, self.code, self._options = gpu, code, options
        self._program = LoadedProgram(gpu, code, options.seed)
        self._frames = FramePool[GpuFrame]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.device.info.name, self.device.limits, self.code, self._options)

    def explain(self) -> Explanation:
        info, executable = self.device.info, self.code.executable
        arena_bytes = self._frames.arena_bytes
        target = f"{info.name}, {info.model}"
        return Explanation(
            self.device.dialect, target, self.code.steps, executable.weight_bytes, arena_bytes
        )

    def run_on_device(
        self, inputs: Sequence[Memory], cancellation: Cancellation, resident: bool
    ) -> list[Memory]:
        with self.device.current():
            frame = self._frames.take() or GpuFrame(self._program)
            try:
                results = frame.run(inputs, cancellation, resident)
            except BaseException:
                self.device.wait()  # the caller may free or change its tensors at once
                raise
            self._frames.put_back(frame)
            return results


def _unpickled(name: str, limits: Limits, code: DeviceCode, options: Options) -> GpuRunner:
    gpu = find_gpu(name)
    if gpu.limits._replace(units=limits.units) != limits:
        raise UnsupportedError(f"this program was compiled for another {name}; compile it again")
    return GpuRunner(gpu, code, options)
