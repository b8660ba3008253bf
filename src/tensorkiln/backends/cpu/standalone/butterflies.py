"""The passes of a Stockham FFT, each from one buffer to another, as functions that kernels share.

A buffer has a plane of real parts and a plane of imaginary parts. A few signals are interleaved in
it, and each pass interleaves `radix` times as many that are that much shorter. So vectors run
across signals, and all their lanes have the same twiddle factor.

Nothing is masked. With fewer signals than lanes, a store spills over into places that later stores
fill, so every pass writes in ascending order, and planes are padded.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.backends.cpu.llvm import PTR, Function, Operand, Val, Variable
from tensorkiln.backends.cpu.standalone.pointers import Pointer, lanes_of

RADICES = (4, 2, 3, 5)  # those that are written out; 4 comes first, since 2 takes what it leaves


@dataclass(frozen=True)
class Complex:
    real: Val
    imaginary: Val

    @staticmethod
    def at(table: Pointer, number: Val) -> Complex:
        return Complex(table[2 * number], table[2 * number + 1])

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real.multiply_add(other.real, -(self.imaginary * other.imaginary)),
            self.real.multiply_add(other.imaginary, self.imaginary * other.real),
        )

    def scaled(self, factor: float, addend: Complex | None = None) -> Complex:
        if addend is None:
            return Complex(self.real * factor, self.imaginary * factor)
        real = self.real.multiply_add(factor, addend.real)
        return Complex(real, self.imaginary.multiply_add(factor, addend.imaginary))

    def times_i(self) -> Complex:
        return Complex(-self.imaginary, self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)


@dataclass(frozen=True)
class Planes:
    """A buffer, whose elements are vectors that start at any offset."""

    real: Pointer
    distance: Val  # to the imaginary parts

    def __getitem__(self, offset: Val) -> Complex:
        lanes = lanes_of(self.real.f, self.real.element)
        return Complex(*(self.real.load(it, lanes) for it in (offset, offset + self.distance)))

    def __setitem__(self, offset: Val, value: Complex) -> None:
        self.real[offset], self.real[offset + self.distance] = value.real, value.imaginary


def run_pass(name: str, source: Planes, target: Planes, table: Pointer, *numbers: Operand) -> None:
    """Call the function in `_PASSES` of this name. Each has its own meaning for the `numbers`."""
    caller, element = table.f, table.element
    arguments = [source.distance, *map(caller.integer, numbers)]

    def function() -> Function:
        f = Function(caller.module, [PTR] * 3 + [it.type for it in arguments])
        first, second, third = (Pointer(it, element) for it in f.parameters[:3])
        distance, *others = f.parameters[3:]
        _PASSES[name](Planes(first, distance), Planes(second, distance), third, *others)
        return f

    helper = caller.module.helper(f"fourier_{name}_{element}", function)
    caller.invoke(helper, source.real.address, target.real.address, table.address, *arguments)


def _across(planes: Planes, signals: Val) -> Iterator[Val]:
    """Loop over the vectors of some signals. The last overlaps the one before it."""
    f = planes.real.f
    lanes = lanes_of(f, planes.real.element)
    with f.loop(0, signals, lanes) as start:
        yield start.min((signals - lanes).max(0))


def _small_radix(
    radix: int, source: Planes, target: Planes, roots: Pointer, signals: Val, length: Val, step: Val
) -> None:
    """`length` is the signals' afterwards, and `step` the distance of their roots in the table."""
    with roots.f.loop(0, length) as sample:
        twiddles = [Complex.at(roots, sample * step * it) for it in range(1, radix)]
        for at in _across(source, signals):
            inputs = [source[at + (sample + length * it) * signals] for it in range(radix)]
            first, *others = _transform(inputs)
            for number, value in enumerate([first, *map(Complex.__mul__, others, twiddles)]):
                target[at + (radix * sample + number) * signals] = value


def _transform(x: Sequence[Complex]) -> list[Complex]:
    count = len(x)
    if count == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if count == 4:
        (a, b), (c, d) = _transform(x[::2]), _transform(x[1::2])
        return [a + c, b - d.times_i(), a - c, b + d.times_i()]
    # An odd count: samples j and -j share a cosine and a sine, and so do results k and -k.
    pairs = range(1, count // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in pairs], [x[j] - x[-j] for j in pairs]
    results = [sum(sums, x[0])] * count
    for k in pairs:
        even, odd = x[0], None
        for j, total, difference in zip(pairs, sums, differences, strict=True):
            root = cmath.rect(1, -cmath.tau * j * k / count)
            even, odd = total.scaled(root.real, even), difference.scaled(root.imag, odd)
        assert odd is not None
        results[k], results[-k] = even + odd.times_i(), even - odd.times_i()
    return results


def _any_radix(
    source: Planes, target: Planes, roots: Pointer, signals: Val, length: Val, step: Val, radix: Val
) -> None:
    f = roots.f
    with f.loop(0, length) as sample, f.loop(0, radix) as result:
        twiddle = Complex.at(roots, sample * step * result)
        for at in _across(source, signals):
            first = source[at + sample * signals]
            real, imaginary, power = map(Variable, (first.real, first.imaginary, result))
            with f.loop(1, radix) as number:
                root = Complex.at(roots, power.get() * (length * step))
                term = source[at + (sample + length * number) * signals] * root
                real.set(real.get() + term.real)
                imaginary.set(imaginary.get() + term.imaginary)
                following = power.get() + result
                power.set((following < radix).select(following, following - radix))
            total = Complex(real.get(), imaginary.get())
            target[at + (radix * sample + result) * signals] = total * twiddle


def _untangle(source: Planes, target: Planes, roots: Pointer, signals: Val, length: Val) -> None:
    """From the spectrum of `even + i * odd` samples, twice the first half of a real signal's."""
    with roots.f.loop(0, length + 1) as bin:
        own, mirrored = (
            source[(it < length).select(it, 0) * signals] for it in (bin, length - bin)
        )
        even, odd = own + mirrored.conjugate(), (mirrored.conjugate() - own).times_i()
        target[bin * signals] = even + odd * Complex.at(roots, bin)


def _modulate(source: Planes, target: Planes, table: Pointer, signals: Val, length: Val) -> None:
    """Multiply the conjugate of each sample by its entry in the table."""
    with table.f.loop(0, length) as sample:
        target[sample * signals] = source[sample * signals].conjugate() * Complex.at(table, sample)


_PASSES: dict[str, Callable[..., None]] = {
    **{f"radix{it}": partial(_small_radix, it) for it in RADICES},
    "radix": _any_radix,
    "untangle": _untangle,
    "modulate": _modulate,
}
