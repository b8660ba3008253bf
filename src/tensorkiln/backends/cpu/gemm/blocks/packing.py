"""Work that many tiles share: rounding rows of A to bytes, or decoding a panel of B to floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.gemm.blocks.layout import Layout, Panel
from tensorkiln.backends.cpu.gemm.microkernel import PREFETCH_DISTANCE
from tensorkiln.backends.cpu.llvm import F32, I16, I32, I64, PTR, Function, Module, Val
from tensorkiln.backends.cpu.quantization import ROUNDER
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.operators.packed_codes import WORD
from tensorkiln.operators.quantization import LARGEST_BYTE, SMALLEST_PEAK

_PACKED_AT_ONCE = 256  # elements
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def write_decoder(module: Module, layout: Layout) -> Function:
    """Part of a panel as floats, in the form that the ordinary microkernel reads."""
    f = Function(module, [I64, I64, PTR, PTR, *[PTR] * len(layout.parameter_types)])
    first, count, floats, codes, *parameters = f.parameters
    panel, micro = Panel(layout, codes, parameters), layout.micro
    encoding = layout.encoding
    with f.loop(first, first + count, encoding.run) as k:
        run = panel.run(k // encoding.run)
        for line in range(0, layout.run_bytes, CACHE_LINE):
            f.prefetch(run.address + (PREFETCH_DISTANCE + line), level=2)
        rows = floats + (k - first) * micro.step_bytes
        for n in range(micro.vectors):
            scale, zero = panel.parameter("scale", k, n), panel.parameter("zero", k, n)
            minimum = [panel.parameter("minimum", k, n)] if encoding.has_minimums else []
            for step in range(encoding.run):
                weights = reduce(Val.__sub__, minimum, run.float_of(step, n, zero) * scale)
                f.store(weights, rows.offset(micro.vector, step * micro.vectors + n))
    return f


def write_row_packer(module: Module, layout: Layout) -> Function:
    """`RoundToBytes` of one row of A, as records.

    Several blocks are done at once, to share the horizontal reductions. At the end of the row the
    last block stands in for the missing ones.
    """
    f = Function(module, [PTR, I64, PTR])
    source, depth, packed = f.parameters
    block, group, lanes = layout.activation_block, layout.group, module.target.lanes
    width, at_once = math.gcd(group, lanes), max(min(_PACKED_AT_ONCE // block, 4), 1)
    at_once = 1 << at_once.bit_length() - 1
    element = casts.memory_type(layout.micro.instruction.a)
    with f.loop(0, depth // block, at_once) as first:
        numbers = [(first + n).min(depth // block - 1) for n in range(at_once)]
        blocks = [f.load(F32.times(block), source.offset(F32, it * block)) for it in numbers]
        magnitudes = [abs(it).viewed(I32) for it in blocks]  # as bits, NaN is the largest
        peaks = _reduce_each(Val.max, magnitudes, width).viewed(F32)
        peaks = peaks.max(SMALLEST_PEAK) + (peaks - peaks)  # infinity becomes NaN
        factors, scales = peaks.like(LARGEST_BYTE) / peaks, peaks / LARGEST_BYTE
        rounded = [it * factors.lane(n * width // at_once) + ROUNDER for n, it in enumerate(blocks)]
        groups = [(it.viewed(I32) - _ROUNDER_BITS).pieces(group) for it in rounded]
        for part, codes in enumerate(zip(*groups, strict=True)):
            sums = _corrections(layout, codes, width)
            for n, number in enumerate(numbers):
                record = packed + (number * (block // group) + part) * layout.record_bytes
                narrow = codes[n].resized(element)
                f.store(narrow.shuffle(narrow, layout.code_order), record)
                f.store(scales.lane(n * width // at_once), record + layout.scale_offset)
                f.store(sums.lane(n * width // at_once), record + (layout.scale_offset + WORD))
    return f


def _corrections(layout: Layout, groups: Sequence[Val], width: int) -> Val:
    """For groups of A's codes, laid out as by `_reduce_each`.

    Each is what the sums start from, for a fixed zero point. Otherwise it is a float32, which
    is multiplied by the block's zero point or minimum.
    """
    zero = layout.encoding.zero or 0
    if layout.needs_float_sums:
        return (-_reduce_each(Val.__add__, groups, width)).convert("sitofp", F32)
    if not layout.micro.instruction.finish:
        return _reduce_each(Val.__add__, groups, width) * (layout.shift - zero)
    places = np.argsort(layout.code_order) // 2 % 2 * 16  # each code's half of the lane
    shifts = groups[0].function.numbers(I32, places.tolist())
    sums = _reduce_each(Val.__add__, [it << shifts for it in groups], width)
    halves = sums + ((sums & 0x8000) << 1)  # a negative lower half has borrowed from the upper
    return (halves.viewed(I16) * -zero).viewed(I32)


def _reduce_each(combine: Callable[[Val, Val], Val], vectors: Sequence[Val], width: int) -> Val:
    """A vector of `width` lanes, each equal part of which holds the reduction of one vector."""
    vectors, span = [reduce(combine, it.pieces(width)) for it in vectors], width
    while len(vectors) > 1:
        span //= 2
        lower = [lane for lane in range(2 * width) if not lane & span]
        upper = [lane + span for lane in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(b, lower), a.shuffle(b, upper)) for a, b in pairs]
    (result,) = vectors
    while span := span // 2:
        result = combine(result, result.shuffle(result, [lane ^ span for lane in range(width)]))
    return result
