"""Sums in registers: sliding a window over them, the loop over their terms, and the epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tensorkiln.backends.cpu import casts, summation
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.llvm import Val, Variable
from tensorkiln.backends.cpu.points import Point
from tensorkiln.operators.windows import Window
from tensorkiln.schedule.formulas import Accumulator, postorder
from tensorkiln.schedule.kernels import PlanarStencil, Stencil


def shifts(window: Window, length: int, taps: int) -> list[int]:
    """The places that the first taps of `length` adjacent outputs read."""
    starts = range(0, length * window.stride, window.stride)
    return sorted({at + tap * window.dilation for at in starts for tap in range(taps)})


def slide(
    window: Window, inputs: Iterable[Val], factors: Sequence[Val], sums: Sequence[Variable]
) -> None:
    """Add the products of the inputs at `shifts`. Each input serves all its taps at once."""
    totals = [it.get() for it in sums]
    for shift, x in zip(shifts(window, len(sums), len(factors)), inputs, strict=True):
        for tap, factor in enumerate(factors):
            output, remainder = divmod(shift - tap * window.dilation, window.stride)
            if remainder == 0 and 0 <= output < len(sums):
                totals[output] = x.multiply_add(factor, totals[output])
    for variable, total in zip(sums, totals, strict=True):
        variable.set(total)


def summing_loop(
    start: Val, stop: Val, step: int, sums: list[Variable], block: int | None
) -> Iterator[Val]:
    """Each iteration adds to `sums`, which are compensated after each `block` of iterations."""
    f = start.function
    if block is None:
        with f.loop(start, stop, step) as index:
            yield index
        return
    vector = sums[0].get().type
    totals = f.stack(vector, len(sums))
    addresses = [totals.offset(vector, number) for number in range(len(sums))]
    f.clear(totals, f.integer(len(sums) * vector.nbytes))
    with f.loop(start, stop, block * step) as first:
        with f.loop(first, (first + block * step).min(stop), step) as index:
            yield index
        for address, part in zip(addresses, sums, strict=True):
            total, error = summation.compensated_add(f.load(vector, address), part.get())
            f.store(total, address)
            part.set(error)
    for address, part in zip(addresses, sums, strict=True):
        part.set(f.load(vector, address) + part.get())


def finish_row(
    kernel: Stencil | PlanarStencil,
    point: Point,
    span: tuple[Val, Val],
    sums: Val,
    interleave: int = 1,
) -> None:
    """The epilogue, for a range of the kernel's last loop whose sums start at this address."""
    leaves = [part for part in postorder([kernel.body]) if isinstance(part, Accumulator)]
    dtype, loop = kernel.dtype, kernel.loops[-1]
    element, lanes = casts.register_type(dtype), point.routine.target.vector_bytes // dtype.itemsize
    origin = sums.offset(element, -span[0])
    for at in point.iterate(loop, *span, lanes, interleave):
        total = point.f.load(element.times(at.lanes), origin.offset(element, at.symbols[loop]))
        at.values.update(dict.fromkeys(leaves, total))
        evaluate(kernel.body, at)


def even_part(count: int, limit: int) -> int:
    """The size of the fewest nearly equal parts of at most `limit`."""
    return -(-count // -(-count // limit))
