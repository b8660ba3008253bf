"""Keeping subnormal weights out of products. Intel's processors take 100 times as long over them.

Weight decay leaves them where a channel has died. Making them 0 would turn an infinite input
into NaN, so a power of two moves from that channel's inputs to its weights, which is exact.
"""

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
_LIFT = 2.0**24  # makes every subnormal number normal
_NEGLIGIBLE_INPUT = 2.0**-26  # its product with a subnormal number rounds to 0


def operand_types(target: Target, precision: str) -> Rewrites:
    """Gives each contraction operands that this target can multiply."""
    rewrites = Rewrites()

    @rewrites.on(Contract)
    def choose_operand_types(op: Contract, x: Term, w: Term) -> Outcome:
        if x.dtype is DType.uint8:
            left, right = byte_operand_types(target, w.value.array if w.value.is_constant else None)
        elif x.dtype is DType.float32 and precision == "bf16" and w.value.is_constant:
            left = right = DType.bfloat16
        else:
            return None
        # The depth comes from the weights: a free one would keep them from being folded.
        depth, group = w.shape[-2], op.dtype.bits // left.bits
        lacking = sizes.ceildiv(depth, group) * group - depth
        if (left, lacking) == (x.dtype, 0):
            return None
        x, w = x.astype(left), w.astype(right)
        if lacking == 0:
            return op(x, w)
        return op(x.pad_axis(-1, 0, lacking), w.pad_axis(-2, 0, lacking))

    return rewrites


avoid_subnormals = Rewrites()


@avoid_subnormals.on(Contract)
def rescale_dead_channels(op: Contract, x: Term, w: Term) -> Outcome:
    weights = w.value.array if w.value.is_constant else None
    if weights is None or w.dtype is not DType.float32:
        return None
    is_dead = _dead_channels(weights)
    if not is_dead.any():
        return None
    constant = x.writer.constant
    lifts = np.where(is_dead, _LIFT, 1).astype(np.float32)
    floors = np.where(is_dead, _NEGLIGIBLE_INPUT, 0).astype(np.float32)
    kept = (abs(x) < constant(floors)).where(0, x)  # or the inputs might become subnormal
    return op(kept * constant(1 / lifts), constant(weights * lifts[:, None]))


def _dead_channels(weights: Array) -> Array:
    """Those that have subnormal weights, and no larger. One column rules out nearly all others."""
    channels = np.moveaxis(weights, -2, 0)
    peaks = np.zeros(len(channels), np.float32)
    first_column = np.abs(channels[..., :1]).max(tuple(range(1, weights.ndim)), initial=0)
    for channel in np.flatnonzero(first_column < _SMALLEST_NORMAL):
        peaks[channel] = np.abs(channels[channel]).max(initial=0)
    return (peaks > 0) & (peaks < _SMALLEST_NORMAL)
