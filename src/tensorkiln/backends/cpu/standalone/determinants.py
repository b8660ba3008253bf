"""Determinants, by Gaussian elimination with partial pivoting in float64."""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import F64, I32, I64, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.pointers import (
    Pointer,
    first_lanes,
    increment,
    lanes_of,
    operands,
)
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel

_SAFE = 2.0**500  # the product of two numbers within this factor of 1 is a normal number


class _Product:
    """Its exponent is kept apart, so that only a result that is out of range overflows."""

    def __init__(self, one: Val) -> None:
        self._f, self._fraction = one.function, Variable(one)
        self._exponent = Variable(self._f.constant(I32, 0))

    def multiply(self, factor: Val) -> None:
        self._fraction.set(self._tamed(self._fraction.get() * self._tamed(factor)))

    def value(self) -> Val:
        value, exponent = Variable(self._fraction.get()), self._exponent.get()
        with self._f.when(~exponent.equals(0)):
            value.set(self._f.call("ldexp", F64, value.get(), exponent))
        return value.get()

    def _tamed(self, number: Val) -> Val:
        f, fraction = self._f, Variable(number)
        with f.when((abs(number) > _SAFE) | (abs(number) < 1 / _SAFE)):
            exponent = Pointer(f.stack(I32), I32)
            fraction.set(f.call("frexp", F64, number, exponent.address))
            increment(self._exponent, exponent[0])
        return fraction.get()


def write_elimination(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (x, result) = routine.f, operands(routine, kernel)
    matrices, order = kernel.result.type.size, kernel.inputs[0].type.shape[-1]
    lanes = lanes_of(f, F64)
    work = matrices * (order * order * (order // lanes + 8) + 20)
    first, last, tasks = routine.split_by_work(matrices, work)
    padded = (order + lanes - 1) // lanes * lanes
    size, stride = routine.size(order), routine.size(padded)
    with f.loop(first, last) as number:
        a = Pointer(routine.scratch_of(number, matrices, order * padded * F64.nbytes), F64)
        with f.loop(0, size) as row, f.loop(0, size, lanes) as column:
            given = x + (number * size + row) * size
            elements = given.load(column, lanes, first_lanes(size - column, lanes))
            a[row * stride + column] = elements.convert("fpext", F64)
        result[number] = _Matrix(a, size, stride).determinant().convert("fptrunc", x.element)
    return routine.launch("elimination", tasks, work)


class _Matrix:
    """Rows are whole vectors. The columns before a pivot's are no longer needed, and hold anything.

    The rows of a panel are eliminated as far as the panel's own vector goes. Then the rest of each
    row gets all the panel's pivots at once, which is what keeps a large matrix from waiting on
    memory.
    """

    def __init__(self, elements: Pointer, size: Val, stride: Val) -> None:
        self._f, self._elements, self._size, self._stride = elements.f, elements, size, stride
        self._lanes = lanes_of(self._f, F64)

    def determinant(self) -> Val:
        f, product = self._f, _Product(self._f.constant(F64, 1))
        with f.loop(0, self._size, self._lanes) as start:
            with f.loop(start, self._size.min(start + self._lanes)) as step:
                product.multiply(self._raise_pivot(start, step))
                self._eliminate_in_panel(start, step)
            with f.when(start + self._lanes < self._size):
                self._eliminate_beyond_panel(start)
        return product.value()

    def _row(self, number: Val) -> Pointer:
        return self._elements + number * self._stride

    def _raise_pivot(self, start: Val, step: Val) -> Val:
        """Swap the row with the largest element into place. Returns that, negated by a swap."""
        f, lanes = self._f, self._lanes
        best, largest = Variable(step), Variable(f.integer(0))
        with f.loop(step, self._size) as number:
            magnitude = self._row(number).viewed(I64)[step] & 2**63 - 1  # as bits, NaN is largest
            best.set((magnitude > largest.get()).select(number, best.get()))
            largest.set(largest.get().max(magnitude))
        a, b = self._row(step), self._row(best.get())
        sign_bit = (best.get() > step).resized(I64) << 63
        pivot = b[step].viewed(I64) ^ sign_bit
        with f.loop(start, self._stride, lanes) as column:
            a[column], b[column] = b.load(column, lanes), a.load(column, lanes)
        return pivot.viewed(F64)

    def _eliminate_in_panel(self, start: Val, step: Val) -> None:
        """Each row's multiplier, negated, takes the place of the element that it cancels."""
        f, lanes = self._f, self._lanes
        pivots, pivot = self._row(step).load(start, lanes), self._row(step)[step]
        columns = f.numbers(I32, range(lanes)) - (step - start).resized(I32)
        divisor = pivot.equals(0).select(1, -pivot)  # a pivot of 0 has only zeros below it
        with f.loop(step + 1, self._size) as number:
            row = self._row(number)
            old, factor = row.load(start, lanes), row[step] / divisor
            kept = columns.equals(0).select(factor, old)
            row[start] = (columns > 0).select(pivots.multiply_add(factor, old), kept)

    def _eliminate_beyond_panel(self, start: Val) -> None:
        f, lanes = self._f, self._lanes
        beyond = start + lanes
        with f.loop(start + 1, beyond) as number, f.loop(start, number) as step:
            self._add_multiples(number, [step], beyond)
        with f.loop(beyond, self._size) as number:
            self._add_multiples(number, [start + it for it in range(lanes)], beyond)

    def _add_multiples(self, number: Val, steps: list[Val], start: Val) -> None:
        row, lanes = self._row(number), self._lanes
        factors = [row[step] for step in steps]
        with self._f.loop(start, self._stride, lanes) as column:
            total = row.load(column, lanes)
            for step, factor in zip(steps, factors, strict=True):
                total = self._row(step).load(column, lanes).multiply_add(factor, total)
            row[column] = total
