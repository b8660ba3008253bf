"""The kernel of a small loop. Temporaries and small state are on the stack, and so in registers."""

from __future__ import annotations

import itertools
import math
from contextlib import nullcontext

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.llvm import I1, I8, I64, Val, Variable
from tensorkiln.backends.cpu.maps import MapWriter
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Map
from tensorkiln.schedule.rounds import Rounds, Skip
from tensorkiln.schedule.steps import Read, Transfer
from tensorkiln.schedule.workload import workload_of
from tensorkiln.tensor.dtypes import DType

_FEW_ELEMENTS = 4  # are written out one by one, which lets LLVM keep each in a register
_CYCLES_PER_OPERATION = 4  # they mostly wait for each other


def write_rounds(routine: Routine, kernel: Rounds) -> Launch:
    _RoundsWriter(routine, kernel).write()
    operations = workload_of(kernel).operations + len(kernel.stages)
    return routine.launch("loop", 1, kernel.limit * operations * _CYCLES_PER_OPERATION)


class _RoundsWriter:
    def __init__(self, routine: Routine, kernel: Rounds) -> None:
        self._routine, self._kernel, self._f = routine, kernel, routine.f
        routine.has_literal_sizes = True
        self._homes = {it: routine.address(it) for it in kernel.state if _is_few(it.type.size)}
        for buffer in (*self._homes, *kernel.temporaries):
            routine.thread_local[buffer] = self._on_stack(buffer.type)
        routine.mutable.update(kernel.state, kernel.temporaries)
        reads = (it for it in kernel.stages if isinstance(it, Read))
        self._symbols = {
            it: Variable(routine.f.integer(0)) for read in reads for it in read.symbols
        }

    def write(self) -> None:
        f, kernel, address = self._f, self._kernel, self._routine.address
        for buffer, home in self._homes.items():
            self._copy(home, address(buffer), buffer.type)
        count = Variable(f.integer(0))
        with f.repeat() as leave_if:
            self._round()
            for item, block in kernel.items:
                start = address(block) + count.get() * self._routine.size(item.type.nbytes)
                self._copy(address(item), start, item.type)
            count.set(count.get() + 1)
            leave_if(self._symbols[kernel.going].get().equals(0))
            leave_if(count.get() >= kernel.limit)
        for buffer, home in self._homes.items():
            self._copy(address(buffer), home, buffer.type)
        for place, value in enumerate([self._symbols[kernel.going], count]):
            f.store(value.get(), address(kernel.status).offset(I64, place))

    def _on_stack(self, type: TensorType) -> Val:
        """LLVM splits a vector of bytes into the values that are stored in it, but not an array."""
        room = max(sizes.bounds(type.nbytes)[1], 1)
        if _is_few(type.size):
            return self._f.stack(I8.times(room))
        return self._f.stack(I64, math.ceil(room / I64.nbytes))

    def _round(self) -> None:
        f, address = self._f, self._routine.address
        resume, furthest = Variable(f.integer(0)), 0
        for place, stage in enumerate(self._kernel.stages):
            with f.when(resume.get() <= place) if place < furthest else nullcontext():
                match stage:
                    case Map():
                        self._map(stage)
                    case Transfer():
                        self._copy(address(stage.source), address(stage.target), stage.target.type)
                    case Read():
                        self._read(stage.source, *stage.symbols)
                    case Skip():
                        values = {it: variable.get() for it, variable in self._symbols.items()}
                        is_taken = Point(self._routine, values).index(stage.margin) >= 0
                        resume.set(is_taken.select(stage.target, 0))
                        furthest = max(furthest, stage.target)

    def _map(self, stage: Map) -> None:
        f, limits = self._f, [it.limit for it in stage.loops]
        if not _is_few(sizes.product(limits)):
            writer = MapWriter(self._routine, stage)
            writer.write(f.integer(0), self._routine.size(writer.units))
            return
        for index in itertools.product(*map(range, sizes.fixed(limits))):
            point = dict(zip(stage.loops, map(f.integer, index), strict=True))
            evaluate(stage.body, Point(self._routine, point))

    def _read(self, source: Buffer, symbol: Symbol) -> None:
        number = self._f.load(casts.memory_type(source.type.dtype), self._routine.address(source))
        is_flag = source.type.dtype is DType.bool
        self._symbols[symbol].set(number.compare("ne", 0).select(1, 0) if is_flag else number)

    def _copy(self, source: Val, target: Val, type: TensorType) -> None:
        f, element = self._f, casts.memory_type(type.dtype)
        if not _is_few(type.size):
            nbytes = self._routine.size(type.nbytes)
            f.invoke("llvm.memmove.p0.p0.i64", target, source, nbytes, f.constant(I1, 0))
            return
        for place in range(*sizes.fixed([type.size])):
            f.store(f.load(element, source.offset(element, place)), target.offset(element, place))


def _is_few(count: Size) -> bool:
    return isinstance(count, int) and count <= _FEW_ELEMENTS
