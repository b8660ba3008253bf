"""Rewrites that keep quantised data narrow, and that make requantising it cheap."""

from __future__ import annotations

from functools import partial

import numpy as np

from tensorkiln.graph import Graph, Value, sizes
from tensorkiln.operators import Op, Term, Writer, op_of
from tensorkiln.operators.elementwise import Add, Cast, Max, Min, Mul, Sub
from tensorkiln.operators.indexing import Gather
from tensorkiln.operators.movement import Concat, Movement, Pad, Reshape, Slice, Transpose
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import (
    BYTES,
    CODES,
    Dequantize,
    Quantize,
    RepeatBlocks,
    with_sign,
)
from tensorkiln.operators.reductions import MinMaxReduction
from tensorkiln.operators.terms import match_producer
from tensorkiln.operators.windows import MaxPool
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites, scalar_of
from tensorkiln.tensor.dtypes import DType

MAX_SCALE = 2.0**60  # with scales between its reciprocal and it, no product or ratio overflows
_MAX_DEPTH = 6  # of an expression that a scale is divided into

# Exact rules: codes are moved first and dequantised last, where a product can find them.
keep_narrow = Rewrites()


def _is_ordinary(scale: Term) -> bool:
    """Whether it is constant, positive, and far from overflow."""
    array = scale.value.array
    return array is not None and bool(((array > 1 / MAX_SCALE) & (array < MAX_SCALE)).all())


def _per_tensor(x: Term) -> list[Term] | None:
    """The codes, scale and zero point of a tensor that is dequantised with one scale."""
    found = match_producer(x, Dequantize)
    if not found or any(it.rank for it in found[1][1:]):
        return None
    return found[1] if found[1][0].dtype is found[1][2].dtype else None


@keep_narrow.on(Reshape, Slice)
def move_codes(op: Reshape | Slice, x: Term) -> Outcome:
    if not (parts := _per_tensor(x)):
        return None
    return Dequantize()(op(parts[0]), *parts[1:])


@keep_narrow.on(Transpose)
def transpose_codes(op: Transpose, x: Term) -> Outcome:
    found = match_producer(x, Dequantize)
    if not found or any(match_producer(it, RepeatBlocks) for it in found[1]):
        return None
    return Dequantize()(*(op(_at_rank(it, x.rank)) if it.rank else it for it in found[1]))


@keep_narrow.on(Pad)
def pad_codes(op: Pad, x: Term, fill: Term) -> Outcome:
    parts = _per_tensor(x)
    if not parts or scalar_of(fill) != 0 or not _is_ordinary(parts[1]):
        return None
    codes, scale, zero = parts
    return Dequantize()(op(codes, zero), scale, zero)


@keep_narrow.on(MaxPool)
def pool_codes(op: MaxPool, x: Term) -> Outcome:
    parts = _per_tensor(x)
    if not parts or parts[0].dtype not in CODES or not _is_ordinary(parts[1]):
        return None
    for window, size in zip(op.windows, x.shape[2:], strict=True):
        margin = sizes.maximum(window.before, window.after)
        is_dense = window.dilation == 1 or sizes.at_most(window.dilation, size)
        if not is_dense or not sizes.at_most(margin, window.span - 1):
            return Declined("a window may lie wholly in the padding, and no code means -inf")
    return Dequantize()(op(parts[0]), *parts[1:])


@keep_narrow.on(Reshape, Slice, Transpose, Gather)
def move_half_precision_weights(op: Op, x: Term, *indices: Term) -> Outcome:
    found = match_producer(x, Cast)
    if not found or not found[1][0].value.is_constant or not found[1][0].dtype.is_half:
        return None
    return op(found[1][0], *indices).astype(x.dtype)


@keep_narrow.on(Gather)
def gather_codes(op: Gather, x: Term, indices: Term) -> Term | None:
    """Only the rows of an embedding table that are looked up get decoded."""
    axis = x.type.axis(op.axis)

    def rows_of(whole: Term) -> Term:
        return gather_codes(op, whole, indices) or op(whole, indices)

    def gathered(part: Term) -> Term:
        """Of a parameter, which may be broadcast."""
        if part.rank == 0:
            return part
        part = _at_rank(part, x.rank)
        if part.shape[axis] == 1:
            return part.split_axis(axis, [1] * indices.rank)
        shape = part.type.with_size(axis, x.shape[axis]).shape  # a free size may turn out to be 1
        return rows_of(part.expand(shape))

    if found := match_producer(x, Dequantize):
        codes, *parameters = found[1]
        return Dequantize()(rows_of(codes), *map(gathered, parameters))
    if offset := less_minimums(x):
        return Sub()(*map(rows_of, offset))
    if (unpacked := match_producer(x, Unpack)) and axis < x.rank - 1:
        return unpacked[0](op(unpacked[1][0], indices))
    if not (repeated := match_producer(x, RepeatBlocks)):
        return None
    repeat, (blocks,) = repeated
    if (along := x.type.axis(repeat.axis)) == axis:
        return None
    along += indices.rank - 1 if along > axis else 0
    return RepeatBlocks(along, repeat.block, repeat.size)(rows_of(blocks))


def less_minimums(x: Term) -> list[Term] | None:
    """The operands, if `x` is dequantised codes less a minimum for each block."""
    found = match_producer(x, Sub)
    if not found or any(it.shape != x.shape for it in found[1]):
        return None
    return found[1] if all(map(match_producer, found[1], (Dequantize, RepeatBlocks))) else None


def _at_rank(x: Term, rank: int) -> Term:
    return x.unsqueeze(*range(rank - x.rank))


@keep_narrow.on(Quantize)
def skip_round_trip(op: Quantize, x: Term, scale: Term, zero: Term) -> Outcome:
    parts = _per_tensor(x)
    if not parts or op.bits or parts[0].dtype is not zero.dtype or not _is_ordinary(scale):
        return None
    old, new = list(map(scalar_of, parts[1:])), [scalar_of(scale), scalar_of(zero)]
    return parts[0] if old == new and None not in new else None


@keep_narrow.on(Quantize)
def concatenate_codes(op: Quantize, x: Term, scale: Term, zero: Term) -> Outcome:
    found = match_producer(x, Concat)
    if not found or scale.rank or zero.rank or len(x.value.uses) > 1:
        return None
    return found[0](*(op(piece, scale, zero) for piece in found[1]))


def choose_signs(graph: Graph, dtype: DType) -> None:
    """Quantise activations straight to the kind of byte that the target multiplies.

    Each tensor of the other kind gets a twin. Where only Dequantize reads it, it is then dead.
    """
    (other,) = BYTES - {dtype}
    twins: dict[Value, Value] = {}
    for node in graph:
        op = op_of(node)
        is_source = isinstance(op, Quantize) and not op.bits and node.output.dtype is other
        is_sink = isinstance(op, Dequantize) and node.inputs[2].dtype is other
        keeps_order = isinstance(op, Movement | Gather | MinMaxReduction)
        if not is_source and not ((is_sink or keeps_order) and node.inputs[0] in twins):
            continue
        inputs = (Writer.replacing(node).term(twins.get(it, it)) for it in node.inputs)
        result = op(*(with_sign(x, dtype) if x.dtype is other else x for x in inputs))
        if is_sink:
            graph.replace(node, [result.value])
        else:
            twins[node.output] = result.value


# Rules that merge scales, and so change results by rounding.
requantize = Rewrites()


@requantize.on(Dequantize)
def merge_zero_points(op: Dequantize, sums: Term, scale: Term, zero: Term) -> Outcome:
    found = match_producer(sums, Dequantize)
    if not found or sums.dtype is not DType.int32 or zero.dtype is not DType.int32:
        return None
    inner, factor, offset = found[1]
    return op(inner, scale, zero + offset.astype(DType.int32)) if scalar_of(factor) == 1 else None


@requantize.on(Quantize)
def divide_scales(op: Quantize, x: Term, scale: Term, zero: Term) -> Outcome:
    """Where `x` is made of dequantised terms, their scales can take over the division."""
    number, lone = scalar_of(scale), match_producer(x, Dequantize)
    if number in (None, 1) or not _is_ordinary(scale) or (lone and lone[1][0].dtype in CODES):
        return None
    if not _can_divide(x, _MAX_DEPTH):
        return None
    return op(_divided(x, scale.reshape(()), _MAX_DEPTH), scale.coerce(1), zero)


def _can_divide(x: Term, depth: int) -> bool:
    """Whether a quotient of `x` costs no more than `x` does.

    It adds no node: that would count as an edit, and the stage would never settle.
    """
    if (array := x.value.array) is not None:
        return bool(np.abs(array).max(initial=0) < MAX_SCALE)
    if found := match_producer(x, Dequantize):
        return _is_ordinary(found[1][1])
    node = x.value.producer
    if node is None or depth == 0 or len(x.value.uses) > 1:
        return False
    operands = map(x.writer.term, node.inputs)
    if isinstance(node.op, Mul):
        return any(_can_divide_factor(it, depth - 1) for it in operands)
    is_homogeneous = isinstance(node.op, Add | Sub | Max | Min)
    return is_homogeneous and all(_can_divide(it, depth - 1) for it in operands)


def _can_divide_factor(x: Term, depth: int) -> bool:
    return x.value.array is None and _can_divide(x, depth)


def _divided(x: Term, divisor: Term, depth: int) -> Term:
    """`x / divisor`, for an `x` that `_can_divide`."""
    node = x.value.producer
    if node is None or x.value.array is not None:
        return x / divisor
    op, (a, b, *rest) = op_of(node), map(x.writer.term, node.inputs)
    if isinstance(op, Dequantize):
        return op(a, b / divisor, *rest)
    divided = partial(_divided, divisor=divisor, depth=depth - 1)
    if not isinstance(op, Mul):
        return op(divided(a), divided(b))
    return divided(a) * b if _can_divide_factor(a, depth - 1) else a * divided(b)
