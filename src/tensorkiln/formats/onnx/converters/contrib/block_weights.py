"""ONNX Runtime's operators on packed weights that have a scale for each block."""

from __future__ import annotations

import numpy as np

from tensorkiln.errors import FormatError, ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.granularity import biased, per_block
from tensorkiln.formats.onnx.converters.quantization import check_zero_point
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.formats.onnx.tensors import CodeType
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Or, ShiftLeft, ShiftRight
from tensorkiln.operators.packed_codes import Unpack, packed
from tensorkiln.operators.quantization import Dequantize, RepeatBlocks, RoundToBytes
from tensorkiln.tensor.dtypes import Array, DType

_INT8_ACCURACY = 4  # the `accuracy_level` that lets activations be rounded to bytes
_LONGEST_ROUNDED_BLOCK = 128

# bitsandbytes' two codebooks, in the order of `quant_type`.
_FP4_MAGNITUDES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_FP4 = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CODEBOOKS = {0: _FP4, 1: _NF4}


def check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes cannot have {bits} bits; they may have 2, 4 or 8")
    if block_size < 16 or block_size.bit_count() != 1:
        raise ShapeError(f"the block size must be a power of 2 from 16 up, not {block_size}")


def _check_product(a: Term, depth: int, width: int) -> None:
    if min(depth, width) < 1:
        raise ShapeError(f"the weights cannot have {depth} inputs and {width} outputs")
    a.type.require_rank(1, or_more=True)
    message = "the input has {} features, but the weights take {}"
    a.writer.require(guards.equal(a.shape[-1], depth, message))


def _table(parameter: Term, rows: Size, columns: Size, role: str) -> Term:
    """A matrix, which may be stored flat."""
    stored = (rows * columns,) if parameter.rank == 1 else (rows, columns)
    return with_shape(parameter, stored, role).reshape((rows, columns))


@converts(
    "MatMulNBits",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="A: T, B: uint8, scales: T, zero_points?: uint8 | float | float16 | bfloat16,"
        "g_idx?: int32, bias?: T",
        outputs="Y",
        attributes="K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,"
        "weight_prepacked: int = 0",
        types=FLOAT_TYPES,
    ),
)
def matmul_nbits(
    ctx: NodeContext,
    a: Term,
    b: Term,
    scales: Term,
    zeros: Term | None = None,
    group_index: Term | None = None,
    bias: Term | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
    accuracy_level: int,
    weight_prepacked: int,
) -> Term:
    check_blocks(bits, block_size)
    _check_product(a, K, N)
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for CUDA are not supported")
    x, blocks = a.widened(), sizes.ceildiv(K, block_size)
    stored = (N, blocks, block_size * bits // 8)
    if b.rank == 3 and 0 in b.shape:  # a projection that is left out, such as an absent adapter
        emptied = tuple(0 if it == 0 else size for it, size in zip(b.shape, stored, strict=True))
        with_shape(b, emptied, "the weights")
        return biased(x.coerce(0).expand((*x.shape[:-1], N)), bias).astype(a.dtype)
    rows = with_shape(b, stored, "the weights").merge_axes(1, 3)
    groups = _irregular_groups(ctx, group_index, K, block_size) if group_index else None
    if groups is not None and b.value.array is not None and _fill_blocks(groups, block_size):
        order = np.argsort(groups, kind="stable")
        x = x.gather(ctx.writer.constant(order), -1)
        rows, groups = ctx.writer.constant(_reordered(b.value.array, bits, order)), None

    def spread(table: Term) -> Term:
        if groups is None:
            return RepeatBlocks(1, block_size, K)(table)
        return table.gather(ctx.writer.constant(groups), 1)

    scale = spread(_table(scales, N, blocks, "the scales").widened())
    if zeros is None:
        zero = ctx.scalar(2 ** (bits - 1), DType.uint8)
    elif zeros.dtype.is_float:
        zero = spread(_table(zeros, N, blocks, "the zero points").widened())
    else:
        table = _table(zeros, N, sizes.ceildiv(blocks * bits, 8), "the zero points")
        zero = spread(Unpack(bits, blocks)(table))
    weights = Dequantize()(Unpack(bits, K)(rows), scale, zero)
    x = at_accuracy(x, accuracy_level, block_size)
    return biased(x @ weights.transposed(), bias).astype(a.dtype)


def at_accuracy(x: Term, level: int, block_size: int) -> Term:
    """The activations that multiply blocks of weights, rounded to bytes if the level allows it."""
    if level != _INT8_ACCURACY:
        return x
    return RoundToBytes(min(block_size, _LONGEST_ROUNDED_BLOCK))(x)


def _irregular_groups(ctx: NodeContext, index: Term, depth: int, block_size: int) -> Array | None:
    """Which scale each input feature has, or None if that is simply the scale of its block."""
    blocks = sizes.ceildiv(depth, block_size)
    is_padded = index.shape == (blocks * block_size,)
    groups = ctx.constant(index)
    if not is_padded and groups.shape != (depth,):
        raise ShapeError(f"g_idx must have shape [{depth}], not {list(groups.shape)}")
    groups = groups[:depth]
    if (wrong := groups[(groups < 0) | (groups >= blocks)]).size:
        raise FormatError(f"g_idx names group {wrong[0]}, but there are {blocks}")
    return None if np.array_equal(groups, np.arange(depth) // block_size) else groups


def _fill_blocks(groups: Array, block_size: int) -> bool:
    """Whether the groups, once sorted, are the blocks."""
    return np.array_equal(np.sort(groups), np.arange(len(groups)) // block_size)


def _reordered(weights: Array, bits: int, order: Array) -> Array:
    """Each row's codes in this order, packed again. The padding stays where it is."""
    rows = weights.reshape(len(weights), -1)
    codes = Unpack(bits, rows.shape[1] * 8 // bits).reference(rows)
    codes[:, : len(order)] = codes[:, order]
    return packed(codes, bits)


@converts(
    "MatMulBnb4",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="A: T, B: uint8, absmax: T",
        outputs="Y",
        attributes="K: int, N: int, block_size: int, quant_type: int, transB: int = 1,"
        "training_mode: int = 0",
        types=FLOAT_TYPES,
    ),
    ignoring=["training_mode"],
)
def matmul_bnb4(
    ctx: NodeContext,
    a: Term,
    b: Term,
    scales: Term,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int,
) -> Term:
    """Blocks run over the flattened weights, and each byte has its first code in the high half."""
    check_blocks(4, block_size)
    _check_product(a, *((K, N) if transB else (N, K)))
    if quant_type not in _CODEBOOKS:
        raise UnsupportedError(f"quant_type cannot be {quant_type}; it may be 0 (FP4) or 1 (NF4)")
    rows, length = (N, K) if K % block_size == 0 else (1, N * K)
    b, scales = (it.merge_axes(0, it.rank) for it in (b, scales))  # bitsandbytes stores a column
    b = _table(b, rows, sizes.ceildiv(length, 2), "the weights")
    scales = _table(scales, rows, sizes.ceildiv(length, block_size), "the scales").widened()
    swapped = Or()(ShiftLeft()(b, 4), ShiftRight()(b, 4))
    codes = Unpack(4, length, _CODEBOOKS[quant_type])(swapped)
    scale = RepeatBlocks(1, block_size, length)(scales)
    weights = Dequantize()(codes, scale, codes.coerce(0)).reshape((N, K))
    return (a.widened() @ (weights.transposed() if transB else weights)).astype(a.dtype)


@converts(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="data, indices: int32 | int64, scales: T, zero_points?",
        outputs="output",
        attributes="bits: int = 4, block_size: int = 128, gather_axis: int = 0,"
        "quantize_axis: int = 1",
        types=FLOAT_TYPES,
    ),
)
def gather_block_quantized(
    ctx: NodeContext,
    data: Term,
    indices: Term,
    scales: Term,
    zeros: Term | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Term:
    """An index that is out of range gives zeros."""
    check_blocks(bits, block_size)
    type, axis = ctx.code_type(data), data.type.axis(gather_axis)
    check_zero_point(ctx, zeros, type)
    if type.bits == 4 and bits == 4:
        codes, zero = data, data.coerce(0)
    elif type == CodeType(DType.uint8):
        if data.type.axis(quantize_axis) != data.rank - 1:
            raise UnsupportedError("the blocks of uint8 data must lie along its last axis")
        codes = Unpack(bits, data.shape[-1] * 8 // bits)(data)
        zero = data.coerce(2 ** (bits - 1))
    else:
        raise UnsupportedError(f"codes of {bits} bits cannot be stored as {type}")
    scale = per_block(scales, codes, quantize_axis, block_size, "the scales")
    if zeros is not None:
        if codes is not data:
            stored = scales.type.with_size(-1, sizes.ceildiv(scales.shape[-1] * bits, 8))
            zeros = with_shape(zeros, stored.shape, "the zero points")
            zeros = Unpack(bits, scales.shape[-1])(zeros)
        zero = per_block(zeros, codes, quantize_axis, block_size, "the zero points")
    indices, size = indices.astype(DType.int64), codes.shape[axis]
    is_valid = (indices >= -size) & (indices < size)
    found = Dequantize()(codes, scale, zero).gather(is_valid.where(indices, 0), axis)
    is_valid = is_valid.reshape((*indices.shape, *[1] * (codes.rank - 1 - axis)))
    return is_valid.where(found, 0).astype(scales.dtype)
