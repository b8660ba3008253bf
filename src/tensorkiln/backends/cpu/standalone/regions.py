"""The kernel of `RoiAlign` and `MaxRoiPool`, and of their gradients.

A bin is the sum or the maximum of weighted pixels, and both pixels and weights separate into a
*tap* down and a tap across. The kernel applies each to a few vectors of channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tensorkiln.backends.cpu.llvm import F32, F64, I64, Type, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.channels import MAX_VECTORS, Channels, Chunk
from tensorkiln.backends.cpu.standalone.pointers import Pointer, operands
from tensorkiln.operators.regions import MAX_SAMPLES_A_SIDE, RegionPool, RoiAlign
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel
from tensorkiln.schedule.standalone.regions import ChannelsLastBlend

_CYCLES_PER_VECTOR = 50  # of the result

# Loops over a bin's pixels and their weights.
Taps: TypeAlias = Callable[[Val], Iterator[tuple[Val, Val]]]


def write_blend(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, op, (values, x, boxes, images, result) = routine.f, kernel.op, operands(routine, kernel)
    assert isinstance(op, ChannelsLastBlend)
    (*shape, depth), count = kernel.inputs[1].type.shape, kernel.inputs[2].type.shape[0]
    (batch, height, width), (rows, columns) = map(routine.size, shape), op.pool.bins
    channels = Channels(routine, depth, x.element, 1 if op.transposed else MAX_VECTORS)
    work = count * rows * columns * (depth // routine.target.lanes + 1) * _CYCLES_PER_VECTOR
    is_pool = kernel.inputs[0].buffer is kernel.inputs[1].buffer
    if op.transposed:  # boxes overlap, so tasks divide the channels
        *own_chunks, tasks = routine.split_by_work(channels.chunks, work, per_thread=1)
        first, last = f.integer(0), routine.size(count)
        with f.loop(0, batch * height * width) as pixel:
            for chunk in channels.loop(*own_chunks):
                chunk.store(result, pixel * channels.count, channels.zeros)
    else:
        own_chunks, (first, last, tasks) = [], routine.split_by_work(count, work)
    with f.loop(first, last) as box:
        image = images[box]
        with f.when(~image.compare("ult", batch)):
            routine.report_bad_index(kernel.origins[0], image, batch)
            f.ret()
        left, top, right, bottom = (boxes[4 * box + it] * op.pool.scale for it in range(4))
        down = _taps(routine, op.pool, (top, bottom), rows, height, x.element)
        across = _taps(routine, op.pool, (left, right), columns, width, x.element)
        with f.loop(0, rows) as row, f.loop(0, columns) as column:
            for chunk in channels.loop(*own_chunks):
                terms = (
                    (((image * height + y) * width + at) * channels.count, weight * share)
                    for y, weight in down(row)
                    for at, share in across(column)
                )
                place = ((box * rows + row) * columns + column) * channels.count
                _blend(op, terms, chunk, place, None if is_pool else values, x, result)
    return routine.launch("regions", tasks, work)


def _blend(
    op: ChannelsLastBlend,
    terms: Iterator[tuple[Val, Val]],
    chunk: Chunk,
    place: Val,
    values: Pointer | None,
    x: Pointer,
    result: Pointer,
) -> None:
    """One bin, at `place` in the pooled tensor. Without `values`, they are `x` itself."""
    source, total = values or x, Variable(x.f.constant(x.element.times(chunk.lanes), 0))
    if not (isinstance(op.pool, RoiAlign) and op.pool.averages):
        greatest, offset, weight = _greatest(terms, chunk, x)
        if values is None and not op.transposed:
            chunk.store(result, place, greatest)
            return
        terms = iter([(offset, weight)])
    for offset, weight in terms:
        if op.transposed:
            share = weight.equals(0).select(0, chunk.load(source, place) * weight)
            chunk.store(result, offset, chunk.load(result, offset) + share)
        else:
            added = chunk.load(source, offset).multiply_add(weight, total.get())
            total.set(weight.equals(0).select(total.get(), added))
    if not op.transposed:
        chunk.store(result, place, total.get())


def _greatest(terms: Iterator[tuple[Val, Val]], chunk: Chunk, x: Pointer) -> Sequence[Val]:
    """Each channel's greatest term, with its offset and weight. NaN wins, and no terms give 0."""
    f, lanes = x.f, chunk.lanes
    zeros = f.constant(x.element.times(lanes), 0)
    numbers = f.numbers(I64, range(lanes)) if lanes > 1 else f.integer(0)
    state, is_first = [*map(Variable, (zeros, numbers, zeros))], Variable(f.integer(0).equals(0))
    for offset, weight in terms:
        term, best = weight.equals(0).select(0, chunk.load(x, offset) * weight), state[0].get()
        wins = (term.compare("ugt", best) & ~best.is_nan()) | is_first.get()
        for variable, new in zip(state, (term, numbers + offset, weight), strict=True):
            variable.set(wins.select(new, variable.get()))
        is_first.set(f.integer(0).equals(1))
    return [it.get() for it in state]


# Taps. No coordinates, not even NaN, can take them outside the image.


def _taps(
    routine: Routine, pool: RegionPool, ends: tuple[Val, Val], bins: int, size: Val, weight: Type
) -> Taps:
    if isinstance(pool, RoiAlign):
        return _sampled_taps(routine, pool, ends, bins, size, weight)
    f = routine.f
    first, last = (
        _as(F64, (abs(it) + 0.5).intrinsic("floor").intrinsic("copysign", it)) for it in ends
    )
    step = _as(F32, (last - first + 1).max(1)) / bins

    def edge(number: Val, rounding: str) -> Val:
        offset = (number.convert("sitofp", F32) * step).intrinsic(rounding)
        return _clamped(first + _as(F64, offset), size).convert("fptosi", I64)

    def taps(bin: Val) -> Iterator[tuple[Val, Val]]:
        with f.loop(edge(bin, "floor"), edge(bin + 1, "ceil")) as pixel:
            yield pixel, f.constant(weight, 1)

    return taps


def _sampled_taps(
    routine: Routine, pool: RoiAlign, ends: tuple[Val, Val], bins: int, size: Val, weight: Type
) -> Taps:
    """The two pixels beside each sampled point, from a table that is filled for each box."""
    f, most = routine.f, MAX_SAMPLES_A_SIDE // max(bins, 1)
    length = ends[1] - ends[0]
    step = _as(F64, (length if pool.aligned else length.max(1)) / bins)
    start = _as(F64, ends[0] - 0.5 * pool.aligned)
    most = min(most, pool.ratio) if pool.ratio > 0 else most
    points = f.integer(most)
    if pool.ratio <= 0:
        points = _clamped(step.intrinsic("ceil"), points).convert("fptosi", I64)
    pixels, weights = (
        Pointer(routine.scratch(2 * most * bins * it.nbytes), it) for it in (I64, weight)
    )
    count = points.convert("sitofp", F64)
    with f.loop(0, bins) as bin, f.loop(0, points) as point:
        middle = (point.convert("sitofp", F64) + 0.5) / count
        at = start + (bin.convert("sitofp", F64) + middle) * step
        is_inside = (at >= -1) & (at <= size.convert("sitofp", F64))
        share = is_inside.select(step.like(1) / count if pool.averages else step.like(1), 0)
        at = _clamped(at, size - 1)
        below = at.convert("fptosi", I64)
        beyond, entry = at - below.convert("sitofp", F64), 2 * points * bin + point
        sides = (entry, below, 1 - beyond), (entry + points, (below + 1).min(size - 1), beyond)
        for place, pixel, nearness in sides:
            pixels[place], weights[place] = pixel, _as(weight, nearness * share)

    def taps(bin: Val) -> Iterator[tuple[Val, Val]]:
        with f.loop(2 * points * bin, 2 * points * (bin + 1)) as entry:
            yield pixels[entry], weights[entry]

    return taps


def _clamped(number: Val, highest: Val) -> Val:
    return (number > 0).select(number, 0).min(highest.convert("sitofp", F64))


def _as(type: Type, number: Val) -> Val:
    return number.convert("fpext" if type.bits > number.type.bits else "fptrunc", type)
