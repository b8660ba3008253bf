"""The functions that transform one of Winograd's patches. All layers share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.gemm.transforms import IntegerTransform, Transform
from tensorkiln.backends.cpu.llvm import (
    F32,
    I1,
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Val,
    Variable,
)
from tensorkiln.tensor.dtypes import DType

# Products of inputs and weights below this stay far from overflow.
MAX_SAFE_MAGNITUDE = 2.0**40
_MAX_SAFE_RATIO = 64.0


def input_function(
    module: Module, transform: Transform, source: DType, wide: DType, has_tail: bool
) -> Function:
    """The input transform. It returns whether the patch is safe.

    It takes a pointer to each pixel, and the rows and columns of output that remain. Every
    output's window has one of the four central pixels, so only those are held to the ratio.
    """
    f = Function(module, [PTR, I64, PTR, I64, I64], I1)
    pointers, depth, target, *remaining = f.parameters
    vector = casts.register_type(wide).times(module.target.vector_bytes // wide.itemsize)
    side, is_exact = transform.inputs, isinstance(transform, IntegerTransform)
    stride = (depth + (vector.lanes - 1)) & -vector.lanes
    stored, temporary = casts.memory_type(source), f.stack(vector, side * side)
    ys, xs = ([count.min(side // 2 - 1), count.min(side // 2)] for count in remaining)
    middle = [] if is_exact else [y * side + x for y in ys for x in xs]
    largest, *peaks = (Variable(f.constant(I32.times(vector.lanes), 0)) for _ in range(5))
    with f.loop(0, depth, vector.lanes) as channel:
        left = (depth - channel).resized(I32)
        mask = f.numbers(I32, range(vector.lanes)) < left if has_tail else None

        def load(position: Val, peak: Variable = largest) -> Val:
            pixel = f.load(PTR, pointers.offset(PTR, position))
            value = f.load(stored.times(vector.lanes), pixel.offset(stored, channel), mask)
            if not is_exact:
                peak.set(peak.get().max(abs(value).viewed(I32)))  # as bits, NaN is the largest
            return casts.cast(value, source, wide)

        def store(position: Val, value: Val) -> None:
            f.store(value, target.offset(vector.scalar, position * stride + channel))

        _transform_2d(transform.transform_inputs, side, vector, load, store, temporary)
        for position, peak in zip(middle, peaks, strict=False):
            load(position, peak)
    f.ret(f.constant(I1, 1) if is_exact else _is_safe(largest, peaks))
    return f


def _is_safe(largest: Variable, peaks: Sequence[Variable]) -> Val:
    smallest_peak = reduce(Val.min, (peak.get().reduced("smax") for peak in peaks)).viewed(F32)
    bound = (smallest_peak * _MAX_SAFE_RATIO).min(MAX_SAFE_MAGNITUDE)
    return largest.get().reduced("smax").viewed(F32) <= bound


def output_function(module: Module, transform: Transform, vector: Type, vectors: int) -> Function:
    """The output transform, of accumulators that have this many vectors for each position."""
    f = Function(module, [PTR, I64, PTR])
    acc, stride, outputs = f.parameters
    temporary = f.stack(vector, transform.inputs**2)
    with f.loop(0, vectors) as number:

        def load(position: Val) -> Val:
            return f.load(vector, acc.offset(vector, number) + position * stride)

        def store(position: Val, value: Val) -> None:
            value = transform.unscaled(value) if isinstance(transform, IntegerTransform) else value
            f.store(value, outputs.offset(vector, number).offset(vector, position * vectors))

        _transform_2d(transform.transform_outputs, transform.inputs, vector, load, store, temporary)
    return f


def _transform_2d(
    transform: Callable[[Sequence[Val]], list[Val]],
    side: int,
    vector: Type,
    load: Callable[[Val], Val],
    store: Callable[[Val, Val], None],
    temporary: Val,
) -> None:
    """Apply a 1-D transform to the columns, then the rows. Positions are in row-major order."""
    f = temporary.function
    with f.loop(0, side) as x:
        column = transform([load(x + y * side) for y in range(side)])
        for y, value in enumerate(column):
            f.store(value, temporary.offset(vector, x + y * side))
    with f.loop(0, len(column)) as number:
        row = [f.load(vector, temporary.offset(vector, number * side + n)) for n in range(side)]
        for position, value in enumerate(transform(row)):
            store(number * len(column) + position, value)
