"""The online softmax. Weights are relative to the *peak*, the greatest score so far.

When the peak rises, all that was summed before is scaled down to match.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.transcendental import minimax

FIRST_PEAK = float(np.finfo(np.float32).min)  # finite, so that a score of -inf weighs 0


def soft_capped(scores: Val, cap: float) -> Val:
    return minimax.tanh(scores * (1 / cap)) * cap if cap > 0 else scores


def weight(score: Val, peak: Val) -> Val:
    return minimax.exp_of_negative(score - peak)


def normaliser(peak: Val, total: Val, sink: Val | None) -> Val:
    """The factor that turns a row's sums into its result. Without any weight, the sums are 0."""
    total = total if sink is None else total + minimax.exp(sink - peak)
    return total.like(1) / total.equals(0).select(1, total)
