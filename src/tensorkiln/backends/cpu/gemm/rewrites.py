"""Graph rewrites that fit a GEMM's operands to the target, before it is scheduled."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tensorkiln.backends.cpu.gemm.instructions import block_instruction_for, instruction_for
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.quantization import BYTES
from tensorkiln.operators.windows import Unfold, Window
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.block_weights import BlockWeights
from tensorkiln.schedule.preparation import product
from tensorkiln.schedule.primitives import SHORT_GROUP, BlockContract, Contract
from tensorkiln.tensor.dtypes import Array, DType

_BLOCK = 64  # elements that share a scale under precision="int8"
_FEWEST_QUANTISED = 16  # rows and columns
_FEW_ROWS, _SHORT_ROW = 16, 256  # of a matrix that one row is multiplied by

_SMALLEST_NORMAL = 2.0**-126
_SCALE = 2.0**24  # makes every subnormal number normal
_NEGLIGIBLE_INPUT = 2.0**-26  # its product with a subnormal number rounds to 0


long_rows = Rewrites()


@long_rows.on(MatMul)
def contract_one_row(op: MatMul, a: Term, b: Term) -> Outcome:
    """A map would walk down the matrix's columns, where `gemv` reads along its rows."""
    is_one_row = a.type.size == a.shape[-1] and not sizes.at_most(a.shape[-1], _FEW_ROWS)
    is_wide = b.rank == 2 and not sizes.at_most(b.shape[-1], _SHORT_ROW)
    if is_one_row and is_wide and not b.value.is_constant and a.dtype is DType.float32:
        return product(op, a, b)
    return None


def operand_types(target: Target, precision: str) -> Rewrites:
    """Cast A and B to types that the target can multiply, and pad K to a multiple of KR."""
    rewrites = Rewrites()

    @rewrites.on(Contract)
    def choose_operand_types(op: Contract, x: Term, w: Term, *fill: Term) -> Outcome:
        weights = w.value.array if w.value.is_constant else None
        if x.dtype in BYTES:
            instruction = instruction_for(target, x.dtype, w.dtype, weights, widen_a=True)
        elif x.dtype is DType.float32 and precision == "bf16" and weights is not None:
            instruction = instruction_for(target, DType.bfloat16, DType.bfloat16)
        else:
            return None
        # K is taken from the weights: A's may be symbolic, which would block constant folding.
        depth = w.shape[-2]
        padding = sizes.ceildiv(depth, instruction.kr) * instruction.kr - depth
        if (instruction.a, padding) == (x.dtype, 0):
            return None
        if weights is None or w.dtype.is_float:  # constant bytes are widened as they are loaded
            w = w.astype(instruction.b)
        x, *fills = (it.astype(instruction.a) for it in (x, *fill))
        if padding == 0:
            return op(x, w, *fills)
        return op(x.pad_axis(-1, 0, padding), w.pad_axis(-2, 0, padding), *fills)

    return rewrites


def quantize_weights(target: Target) -> Rewrites:
    """For `precision="int8"`: both operands of a product become bytes, with a scale per block.

    Without a dot product of bytes, weights are made small enough for the faster short sums.
    """
    rewrites = Rewrites()
    short_sums = block_instruction_for(target, 0, short_sums=True).finish is not None
    largest_block = SHORT_GROUP if short_sums else _BLOCK

    @rewrites.on(Contract)
    def quantize_product(op: Contract, x: Term, w: Term, *fill: Term) -> Outcome:
        weights = w.value.array if w.value.is_constant else None
        if weights is None or x.dtype is not DType.float32 or op.absorbing:
            return None
        if math.prod(weights.shape[:-2]) != 1 or w.rank > 3:
            return Declined("only products of one tap and one matrix are quantised")
        if min(weights.shape[-2:]) < _FEWEST_QUANTISED or not np.isfinite(weights).all():
            return Declined("the weights are too few to gain from it, or not finite")
        if op.windows:
            strided = Unfold(tuple(map(Window.unpadded, op.windows)))
            x = strided(op.padded(x.moveaxis(-1, 1), 0)).squeeze(*op.tap_axes).moveaxis(1, -1)
        # A smaller block is taken if that spares padding, which would need a copy of A.
        block = max(math.gcd(weights.shape[-2], largest_block), _FEWEST_QUANTISED)
        return BlockWeights.quantized(weights[0], block, short_sums).product(x, block)

    @rewrites.on(BlockContract)
    def round_activations(op: BlockContract, *inputs: Term) -> Outcome:
        block = math.gcd(op.encoding.block, _BLOCK)
        if op.activation_block or not op.encoding.takes_bytes(block):
            return None
        return dataclasses.replace(op, activation_block=block)(*inputs)

    return rewrites


avoid_subnormals = Rewrites()


@avoid_subnormals.on(Contract)
def rescale_dead_channels(op: Contract, x: Term, w: Term, *fill: Term) -> Outcome:
    """Keep subnormal weights out of the GEMM: Intel's processors take 100 times as long on them.

    Weight decay leaves them in dead channels. Making them 0 would turn an infinite input into NaN,
    so the channel's weights are scaled up by a power of two and its inputs down, which is exact.
    """
    weights = w.value.array if w.value.is_constant else None
    if weights is None or w.dtype is not DType.float32:
        return None
    is_dead = _dead_channels(weights)
    if not is_dead.any():
        return None
    constant = x.writer.constant
    scales = np.where(is_dead, _SCALE, 1).astype(np.float32)
    thresholds = np.where(is_dead, _NEGLIGIBLE_INPUT, 0).astype(np.float32)
    flushed = (abs(x) < constant(thresholds)).where(0, x)  # or the inputs might become subnormal
    return op(flushed * constant(1 / scales), constant(weights * scales[:, None]))


def _dead_channels(weights: Array) -> Array:
    """The input channels whose largest weight is subnormal. Column 0 rules out most others."""
    channels = np.moveaxis(weights, -2, 0)
    maxima = np.zeros(len(channels), np.float32)
    first_column = np.abs(channels[..., :1]).max(tuple(range(1, weights.ndim)), initial=0)
    for channel in np.flatnonzero(first_column < _SMALLEST_NORMAL):
        maxima[channel] = np.abs(channels[channel]).max(initial=0)
    return (maxima > 0) & (maxima < _SMALLEST_NORMAL)
