"""Measuring this machine's peak arithmetic rate and memory bandwidth, for the roofline."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Collection
from functools import cache, reduce

import numpy as np

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.backend import machine_code
from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.llvm import I32, Module, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.graph import Symbol, TensorType
from tensorkiln.runtime.measurements import Peaks
from tensorkiln.runtime.protocol import Options
from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.runtime.target import Target
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.tensor.dtypes import Array, DType

_BLOCKS = [2**power for power in range(16, 29, 2)]  # bytes: from L1 to main memory
_BYTES_READ = 2**26  # by each thread, at the least
_ITERATIONS = 2**18
_CHAINS = 12  # independent dependency chains, enough to fill the pipelines
_STREAMS = 4
_MIN_ATTEMPTS = 8
_SECONDS = 0.06  # for each peak; the best attempt counts
_NBYTES = Symbol("#nbytes")


class Gauge:
    """Keeps the best figures that it has seen, since other load can only lower them."""

    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._operations: dict[DType, float] = {}
        self._bandwidths: dict[int, float] = {}

    def peaks(self, dtypes: Collection[DType], again: bool = False) -> Peaks:
        """Earlier measurements are reused, unless `again` is set."""
        for dtype in dtypes:
            if again or dtype not in self._operations:
                counts = {1, self._threads}  # on a busy machine, one thread may outdo several
                speeds = [_operations(self._target, count, dtype) for count in counts]
                self._operations[dtype] = max(self._operations.get(dtype, 0), *speeds)
        if again or not self._bandwidths:
            measured = _bandwidths(self._target, self._threads).items()
            self._bandwidths = {n: max(it, self._bandwidths.get(n, 0)) for n, it in measured}
        operations = {it.name: self._operations[it] for it in sorted(dtypes, key=str)}
        return Peaks(operations, dict(self._bandwidths))


@cache
def gauge_for(target: Target, threads: int) -> Gauge:
    return Gauge(target, threads)


def _operations(target: Target, threads: int, dtype: DType) -> float:
    instruction = instructions.fastest_instruction(target, dtype)
    total = instruction.acc
    vector = casts.register_type(total).times(target.vector_bytes // total.itemsize)

    def write(routine: Routine, memory: Val) -> Val:
        f = routine.f
        factor, *starts = (f.load(vector, memory.offset(vector, n)) for n in range(_CHAINS + 1))
        chains = list(map(Variable, starts))
        with f.loop(0, _ITERATIONS):
            for chain in chains:
                chain.set(instruction.accumulate(chain.get(), chain.get(), factor))
        return reduce(Val.__add__, (chain.get() for chain in chains))

    zeros = _filled((_CHAINS + 1) * target.vector_bytes, 0)
    products = threads * _ITERATIONS * _CHAINS * target.vector_bytes // dtype.itemsize
    return 2 * products / _best_time(_runner(target, threads, write), zeros)


def _bandwidths(target: Target, threads: int) -> dict[int, float]:
    """For each working-set size. Each thread reads its part repeatedly, in several streams."""
    vector, stride = I32.times(target.lanes), _STREAMS * target.vector_bytes

    def write(routine: Routine, memory: Val) -> Val:
        f, part = routine.f, routine.size(_NBYTES // threads // stride * stride)
        sums = [Variable(f.constant(vector, 0)) for _ in range(_STREAMS)]
        start, length = routine.task * part, part // _STREAMS
        with f.loop(0, _BYTES_READ, part), f.loop(0, length, target.vector_bytes) as place:
            for number, total in enumerate(sums):
                total.set(total.get() + f.load(vector, memory + (start + length * number + place)))
        return reduce(Val.__add__, (total.get() for total in sums))

    runner = _runner(target, threads, write)
    memory = _filled(_BLOCKS[-1], 1)
    speeds = {}
    for nbytes in _BLOCKS:
        if part := nbytes // threads // stride * stride:
            read = threads * part * len(range(0, _BYTES_READ, part))
            speeds[nbytes] = read / _best_time(runner, memory[:nbytes])
    return speeds


def _runner(target: Target, threads: int, write: Callable[[Routine, Val], Val]) -> NativeRunner:
    """A program of one kernel, with a task for each thread. Its input is the kernel's memory."""
    memory = Buffer(TensorType(DType.uint8, (_NBYTES,)))
    kernel = Kernel()
    module = Module(target)
    routine = Routine(module)
    result = write(routine, routine.address(memory))
    routine.f.store(result, routine.scratch(target.vector_bytes))  # or LLVM would drop the work
    launch = routine.launch("peak", threads, _ITERATIONS * _CHAINS)
    code = machine_code(Schedule([memory], [], [kernel]), module, {kernel: launch})
    return NativeRunner(code, Options(threads))


def _best_time(runner: NativeRunner, memory: Array) -> float:
    times: list[float] = []
    while len(times) < _MIN_ATTEMPTS or sum(times) < _SECONDS:
        times.append(timeit.timeit(lambda: runner.run([memory]), number=1))
    return min(times)


def _filled(nbytes: int, byte: int) -> Array:
    memory = aligned_bytes(nbytes)
    memory[:] = np.uint8(byte)
    return memory
