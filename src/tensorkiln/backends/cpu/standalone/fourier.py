"""The kernel of the Fourier transform. A task takes a *group* of signals, one in each lane.

A group is transposed into scratch memory, goes through the passes of `butterflies`, and is
transposed back. Long signals come in smaller groups, so as to stay in the cache. A real signal is
transformed as a complex one of half its length, and an inverse as the conjugate's conjugate.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Operand, Val, Variable, transposed
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.butterflies import RADICES, Planes, run_pass
from tensorkiln.backends.cpu.standalone.pointers import Pointer, first_lanes, lanes_of, operands
from tensorkiln.graph import Size, sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel
from tensorkiln.schedule.standalone.fourier import FastFourier

_CYCLES_PER_SAMPLE = 30  # for a whole group


class _Group:
    """Some signals in one of two buffers. Each pass moves them to the other."""

    def __init__(self, memory: Pointer, plane: Val, signals: Val) -> None:
        self._f, self._element = memory.f, memory.element
        self._plane, self._signals = plane, signals
        self._buffers = [Variable(it.address) for it in (memory, memory + 2 * plane)]

    def load(self, rows: Pointer, samples: Val, is_conjugated: Val) -> None:
        one = self._f.constant(self._element, 1)
        self._transpose(_read_rows, rows, samples, one, is_conjugated)

    def store(self, rows: Pointer, samples: Val, scale: Val, is_conjugated: Val) -> None:
        self._transpose(_write_rows, rows, samples, scale, is_conjugated)

    def apply(self, name: str, table: Pointer, *numbers: Operand, split: Operand = 1) -> None:
        """Earlier passes have `split` each signal into that many."""
        source, target = self._planes(0), self._planes(1)
        run_pass(name, source, target, table, self._signals * split, *numbers)
        self._buffers[0].set(target.real.address)
        self._buffers[1].set(source.real.address)

    def pad(self, start: Val, end: Val) -> None:
        zeros = self._planes(0).real + start * self._signals
        for plane in (zeros, zeros + self._plane):
            self._f.clear(plane.address, (end - start) * self._signals * self._element.nbytes)

    def transform(self, roots: Pointer, length: Val, step: int, known: Size) -> None:
        """If the length is `known` to be a number, only the passes that it needs are written."""
        f, done = self._f, Variable(self._f.integer(1))

        def divide_by(radix: Operand, name: str, *more: Operand) -> None:
            with f.repeat() as leave_if:
                factor = done.get()
                leave_if(~(length // factor % radix).equals(0))
                shorter = length // factor // radix
                self.apply(name, roots, shorter, factor * step, *more, split=factor)
                done.set(factor * radix)

        for radix in RADICES:
            if not isinstance(known, int) or known % radix == 0:
                divide_by(radix, f"radix{radix}")
            while isinstance(known, int) and known > 0 and known % radix == 0:
                known //= radix
        if known != 1:
            trial = Variable(f.integer(max(RADICES)))
            with f.repeat() as finish_if:
                finish_if(done.get() >= length)
                trial.set(odd := trial.get() + 2)
                divide_by(odd, "radix", odd)

    def _planes(self, number: int) -> Planes:
        return Planes(Pointer(self._buffers[number].get(), self._element), self._plane)

    def _transpose(
        self,
        write: Callable[..., None],
        rows: Pointer,
        samples: Val,
        scale: Val,
        is_conjugated: Val,
    ) -> None:
        element, module = self._element, self._f.module

        def function() -> Function:
            f = Function(module, [PTR, PTR, I64, I64, I64, element, element])
            outside, inside, plane, signals, length, *scales = f.parameters
            planes = Planes(Pointer(inside, element), plane)
            write(Pointer(outside, element), planes, signals, 2 * length, scales)
            return f

        helper = module.helper(f"fourier{write.__name__}_{element}", function)
        addresses = rows.address, self._planes(0).real.address
        scales = scale, is_conjugated.select(-scale, scale)
        self._f.invoke(helper, *addresses, self._plane, self._signals, samples, *scales)


def write_fourier(routine: Routine, kernel: OperatorKernel) -> Launch:
    assert isinstance(kernel.op, FastFourier)
    f, (x, roots, *chirp, result) = routine.f, operands(routine, kernel)
    (*batch, samples, parts), bins = kernel.inputs[0].type.shape, kernel.result.type.shape[-2]
    is_real, lanes, itemsize = parts == 1, lanes_of(f, x.element), x.element.nbytes
    given, padded = (it // 2 if is_real else it for it in (samples, kernel.inputs[1].type.shape[0]))
    fitting = routine.target.cache_bytes // (8 * itemsize * sizes.maximum(padded, 1))
    rows = sizes.product(batch)
    per_group = sizes.clamp(sizes.minimum(fitting, rows), 1, lanes)
    groups = sizes.ceildiv(rows, per_group)
    plane = (padded * per_group // lanes + lanes + 1) * lanes  # with room for stores to spill over
    work = groups * padded * _CYCLES_PER_SAMPLE * (3 if chirp else 1)
    first, last, tasks = routine.split_by_work(groups, work)
    length, longer, most = map(routine.size, (given, padded, per_group))
    is_inverse, is_chirped = f.integer(int(kernel.op.inverse)).equals(1), longer > length
    with f.loop(first, last) as number:
        memory = Pointer(routine.scratch_of(number, groups, 4 * plane * itemsize), x.element)
        start = number * most
        group = _Group(memory, routine.size(plane), most.min(routine.size(rows) - start))
        transform = partial(group.transform, roots, longer, 2 if is_real else 1, padded)
        is_conjugated = is_chirped if is_real else is_inverse ^ is_chirped
        group.load(x + 2 * start * length, length, is_conjugated)
        if chirp:
            with f.when(is_chirped):
                group.apply("modulate", chirp[0], length)
                group.pad(length, longer)
                transform()
                group.apply("modulate", chirp[1], longer)
        transform()
        if chirp:
            with f.when(is_chirped):
                group.apply("modulate", chirp[0], length)
        if is_real:
            group.apply("untangle", roots, length)
        gain = is_chirped.select(longer, 2 if is_real else 1)
        divisor = is_inverse.select(gain * routine.size(samples), gain)
        scale = f.constant(x.element, 1) / divisor.convert("sitofp", x.element)
        group.store(result + 2 * start * routine.size(bins), routine.size(bins), scale, is_inverse)
    return routine.launch("fourier", tasks, work)


def _read_rows(rows: Pointer, planes: Planes, signals: Val, width: Val, scales: list[Val]) -> None:
    """The last signal stands in for those that are missing."""
    f, lanes = rows.f, lanes_of(rows.f, rows.element)
    with f.loop(0, width, lanes) as start:
        mask = first_lanes(width - start, lanes)
        starts = ((signals - 1).min(it) * width for it in range(lanes))
        columns = transposed([(rows + it).load(start, lanes, mask) for it in starts])
        for number, column in enumerate(columns):
            place = _place(planes, signals, start, number)
            place[0] = column * scales[1] if number % 2 else column


def _write_rows(rows: Pointer, planes: Planes, signals: Val, width: Val, scales: list[Val]) -> None:
    """The lanes beyond the last signal go to its row, before it does."""
    f, lanes = rows.f, lanes_of(rows.f, rows.element)
    with f.loop(0, width, lanes) as start:
        places = (_place(planes, signals, start, number) for number in range(lanes))
        columns = [it.load(0, lanes) * scales[number % 2] for number, it in enumerate(places)]
        mask = first_lanes(width - start, lanes)
        for number, row in reversed(list(enumerate(transposed(columns)))):
            (rows + (signals - 1).min(number) * width).store(start, row, mask)


def _place(planes: Planes, signals: Val, start: Val, number: int) -> Pointer:
    """Of the parts that are `number` after `start` in each row."""
    within_tile = signals * (number // 2) + planes.distance * (number % 2)
    return planes.real + (start >> 1) * signals + within_tile
