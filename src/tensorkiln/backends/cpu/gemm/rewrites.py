"""Graph rewrites that fit a GEMM's operands to the target, before it is scheduled."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.gemm.instructions import byte_operand_types
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.passes.rewriter import Outcome, Rewrites
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.primitives import Contract
from tensorkiln.tensor.dtypes import Array, DType

_SMALLEST_NORMAL = 2.0**-126
_SCALE = 2.0**24  # makes every subnormal number normal
_NEGLIGIBLE_INPUT = 2.0**-26  # its product with a subnormal number rounds to 0


def operand_types(target: Target, precision: str) -> Rewrites:
    """Cast A and B to types that the target can multiply, and pad K to a multiple of KR."""
    rewrites = Rewrites()

    @rewrites.on(Contract)
    def choose_operand_types(op: Contract, x: Term, w: Term) -> Outcome:
        if x.dtype is DType.uint8:
            left, right = byte_operand_types(target, w.value.array if w.value.is_constant else None)
        elif x.dtype is DType.float32 and precision == "bf16" and w.value.is_constant:
            left = right = DType.bfloat16
        else:
            return None
        # K is taken from the weights: A's may be symbolic, which would block constant folding.
        depth, kr = w.shape[-2], op.dtype.bits // left.bits
        padding = sizes.ceildiv(depth, kr) * kr - depth
        if (left, padding) == (x.dtype, 0):
            return None
        x, w = x.astype(left), w.astype(right)
        if padding == 0:
            return op(x, w)
        return op(x.pad_axis(-1, 0, padding), w.pad_axis(-2, 0, padding))

    return rewrites


avoid_subnormals = Rewrites()


@avoid_subnormals.on(Contract)
def rescale_dead_channels(op: Contract, x: Term, w: Term) -> Outcome:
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
