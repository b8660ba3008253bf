"""Kernels that a device cannot run. The cpu back end writes them instead."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorkiln.backends.cpu.backend import machine_code
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.gemm.tasks import write_gemm
from tensorkiln.backends.cpu.llvm import Module
from tensorkiln.backends.cpu.maps import write_map
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.backends.cpu.target import chosen_target, with_cpu_name
from tensorkiln.backends.gpu.commands import Command, Plan
from tensorkiln.graph import Size, TensorType, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.protocol import Options
from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Contraction, Kernel, Map
from tensorkiln.schedule.steps import Read, Schedule
from tensorkiln.tensor.devices import Device, Place
from tensorkiln.tensor.dtypes import DType


def _run(
    runner: NativeRunner, device: Device, places: Sequence[Place], numbers: Sequence[int]
) -> None:
    """The first buffer is the output. `numbers` are the buffers' bytes, then symbols' values."""
    arrays = [aligned_bytes(nbytes) for nbytes in numbers[: len(places)]]
    for array, place in zip(arrays, places, strict=True):
        device.download(array, place)
    runner.run([np.array(numbers[len(places) :], np.int64), *arrays])
    device.upload(places[0], arrays[0])


def plan_on_cpu(kernel: Map | Contraction, missing: str, options: Options) -> Plan:
    """The kernel becomes a program of its own, whose inputs are all of its buffers and symbols."""
    module = Module(with_cpu_name(chosen_target()))
    if isinstance(kernel, Map):
        launch = write_map(Routine(module), kernel)
    else:
        launch = write_gemm(Routine(module), WeightPacker(), kernel)
    buffers = [it for it in dict.fromkeys([*kernel.writes, *kernel.reads]) if it.data is None]
    parameters = {buffer: Buffer(TensorType(DType.uint8, ())) for buffer in buffers}
    arguments = [
        parameters.get(it, it) if isinstance(it, Buffer) else it for it in launch.arguments
    ]

    symbols = tuple(sizes.symbols_in(_sizes_of(launch)) - {THREADS})
    values, step = Buffer(TensorType(DType.int64, (len(symbols),))), Kernel()
    schedule = Schedule([values, *parameters.values()], [], [Read(symbols, values), step])
    launch = dataclasses.replace(launch, arguments=tuple(arguments))
    code = machine_code(schedule, module, {step: launch})

    numbers = (*(buffer.type.nbytes for buffer in buffers), *symbols)
    command = Command(partial(_run, NativeRunner(code, options)), 1, 0, tuple(buffers), numbers)
    return Plan(f"{launch.kind} on cpu, as the device lacks {missing}", [command], 0)


def _sizes_of(launch: Launch) -> list[Size]:
    arguments = (it for it in launch.arguments if not isinstance(it, Buffer))
    return [launch.tasks, launch.work, launch.scratch, *arguments]
