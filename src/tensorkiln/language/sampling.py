"""Choosing the next token from logits.

Sorting a vocabulary, or even taking all its exponentials, costs a good part of a small model's
step. So only the likely tokens are weighed, and rejection sampling keeps the distribution exact.
"""

from __future__ import annotations

import math
from numbers import Real
from random import Random
from typing import NamedTuple

import numpy as np

from tensorkiln.driver.options import require_amount, whole_number
from tensorkiln.errors import OptionError, RunError
from tensorkiln.tensor.dtypes import Array

_TEMPERATURE = 0.8  # for a caller who asks for sampling, if the model recommends none
_COLDEST, _HOTTEST = 1e-30, 1e30  # within these, float32 can scale the logits
_TAIL_WEIGHT = 8  # the most that the unlikely tokens weigh together, if the best one weighs 1
_FEW = 1024  # so many tokens are quick to weigh or to sort
_ATTEMPTS = 4  # draws that may miss the nucleus before it is found by sorting


class Sampling(NamedTuple):
    """Settings that are applied in this order. None stands for one that was not given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def checked(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling:
        if temperature is not None:
            require_amount("temperature", temperature)
            temperature = float(temperature)
        if top_p is not None:
            if not isinstance(top_p, Real) or not 0 <= top_p <= 1:
                raise OptionError(f"top_p must be a number from 0 to 1, not {top_p!r}")
            top_p = float(top_p)
        return cls(temperature, whole_number("top_k", top_k, 0, 2**63 - 1), top_p)


class Sampler:
    """Tokens that tie with the last one that `top_k` or `top_p` keeps are kept too."""

    def __init__(self, given: Sampling, recommended: Sampling, seed: int | None) -> None:
        temperature, top_k, top_p = (
            default if setting is None else setting
            for setting, default in zip(given, recommended, strict=True)
        )
        if temperature is None:
            temperature = 0 if seed is None and given == Sampling() else _TEMPERATURE
        self._is_greedy = temperature < _COLDEST
        self._temperature = min(temperature, _HOTTEST)
        self._top_k = int(top_k or 0)
        self._top_p = 1 if top_p is None else top_p
        self._uniform = Random(seed).random

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # or the first NaN
        peak = logits.item(best)
        if not math.isfinite(peak):
            raise RunError(f"the model gave {peak} as a logit; its weights may be damaged")
        if self._is_greedy:
            return best
        if 0 < self._top_k < len(logits):
            tokens = _largest(logits, self._top_k)
            weights = self._weights(logits[tokens], peak)
            return self._draw_from_nucleus(tokens, weights, weights.sum())
        depth = self._temperature * math.log(max(len(logits) / _TAIL_WEIGHT, 2))
        floor = np.float32(peak - max(depth, abs(peak) * 2**-22))  # below the peak, once rounded
        is_likely = logits > floor
        if np.count_nonzero(is_likely) > max(len(logits) // 8, _FEW):
            return self._draw_from_all(logits, peak)
        return self._draw_from_likely(logits, peak, is_likely.nonzero()[0], float(floor))

    def _draw_from_likely(self, logits: Array, peak: float, tokens: Array, floor: float) -> int:
        """Weigh only the `tokens` that are above `floor`.

        Any other is proposed as if it were at `floor`, and accepted by its true weight.
        """
        weights = self._weights(logits[tokens], peak)
        sums, temperature = weights.cumsum(), self._temperature
        known, bound = sums.item(-1), len(logits) * math.exp((floor - peak) / temperature)
        while (point := self._uniform() * (known + bound)) >= known:
            token = int(self._uniform() * len(logits))
            below = logits.item(token) - floor
            if below <= 0 and self._uniform() < math.exp(below / temperature):
                return token if self._top_p == 1 else self._draw_from_all(logits, peak, token)
        place = sums.searchsorted(point, "right")
        if self._is_kept(weights, place, known):  # the true total is no less, and keeps no fewer
            return int(tokens[place])
        return self._draw_from_all(logits, peak, int(tokens[place]))

    def _draw_from_all(self, logits: Array, peak: float, drawn: int | None = None) -> int:
        """Draw until a token is in the nucleus. `drawn` is a first draw that is still in doubt."""
        weights = self._weights(logits, peak, np.float32)
        width = -(-len(weights) // 128)  # a running sum is slow, so a block is drawn first
        sums = np.add.reduceat(weights, np.arange(0, len(weights), width)).cumsum(dtype=float)
        total = sums.item(-1)
        for _ in range(_ATTEMPTS):
            if drawn is None:
                start = self._pick(sums) * width
                drawn = start + self._pick(weights[start : start + width].cumsum(dtype=float))
            if self._is_kept(weights, drawn, total):
                return drawn
            drawn = None
        # The lighter tokens weigh less together than `top_p` leaves out.
        tokens = (weights >= (1 - self._top_p) * total / (2 * len(weights))).nonzero()[0]
        return self._draw_from_nucleus(tokens, weights[tokens], total)

    def _draw_from_nucleus(self, tokens: Array, weights: Array, total: float) -> int:
        if self._top_p < 1:
            ranked = np.sort(weights)[::-1]
            last = ranked.cumsum(dtype=float)[:-1].searchsorted(self._top_p * total)
            weights = weights * (weights >= ranked[last])
        return int(tokens[self._pick(weights.cumsum(dtype=float))])

    def _is_kept(self, weights: Array, place: int | np.intp, total: float) -> bool:
        """Whether `top_p` keeps a token: whether the heavier ones fall short of it."""
        if self._top_p == 1 or weights[place] == 1:
            return True
        return bool((weights * (weights > weights[place])).sum() < self._top_p * total)

    def _weights(self, logits: Array, peak: float, dtype: type = np.float64) -> Array:
        """Probabilities, scaled so that the best token's is 1."""
        weights: Array = np.subtract(logits, peak, dtype=dtype)
        if self._temperature != 1:
            with np.errstate(over="ignore"):
                weights *= 1 / self._temperature
        np.exp(weights, out=weights)
        return weights

    def _pick(self, sums: Array) -> int:
        """An index, drawn by the running sums of the weights."""
        return int(sums.searchsorted(self._uniform() * sums.item(-1), "right"))


def _largest(logits: Array, count: int) -> Array:
    """The tokens with the `count` largest logits."""
    groups = max(_FEW, 4 * count)
    rows = len(logits) // groups
    # That many of the groups' maxima reach the floor, and few other logits do.
    maxima = logits[: rows * groups].reshape(rows, groups).max(axis=0) if rows else logits
    tokens = (logits >= np.partition(maxima, -count)[-count]).nonzero()[0]
    found = logits[tokens]
    kept: Array = tokens[found >= np.partition(found, -count)[-count]]
    return kept
