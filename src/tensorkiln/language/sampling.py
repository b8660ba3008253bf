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
_GROUPS = 1024  # the logits are searched and summed in about this many groups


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
            return self._draw_among(_largest(logits, self._top_k), logits, peak)
        return self._draw(logits, peak)

    def _draw(self, logits: Array, peak: float) -> int:
        """A draw from all tokens stands if it is in the nucleus, which is seldom in doubt."""
        depth = self._temperature * math.log(max(len(logits) / _TAIL_WEIGHT, 2))
        floor = np.float32(peak - max(depth, abs(peak) * 2**-22))
        head = (logits > floor).nonzero()[0]
        if len(head) > max(len(logits) // 8, _GROUPS):
            token, known = self._draw_from_all(logits, peak)
        else:
            token, known = self._draw_by_rejection(logits, peak, head, float(floor))
        if self._top_p == 1 or logits.item(token) == peak:
            return token
        if logits.item(token) > floor:
            likely = logits[head]
            ahead = self._weights(likely[likely > logits[token]], peak).sum()
            if ahead < self._top_p * known:
                return token
        nucleus = self._nucleus(logits, peak)
        if logits[token] >= nucleus:
            return token
        kept = (logits >= nucleus).nonzero()[0]
        return int(kept[self._pick(self._weights(logits[kept], peak).cumsum())])

    def _draw_by_rejection(
        self, logits: Array, peak: float, head: Array, floor: float
    ) -> tuple[int, float]:
        """A token, and the weight of `head`: the tokens above `floor`.

        Every other token is proposed as if it were at `floor`, and accepted by its true weight.
        """
        sums = self._weights(logits[head], peak).cumsum()
        known, temperature = sums.item(-1), self._temperature
        bound = len(logits) * math.exp((floor - peak) / temperature)
        while (point := self._uniform() * (known + bound)) >= known:
            token = int(self._uniform() * len(logits))
            below = logits.item(token) - floor
            if below <= 0 and self._uniform() < math.exp(below / temperature):
                return token, known
        return head.item(sums.searchsorted(point, "right")), known

    def _draw_from_all(self, logits: Array, peak: float) -> tuple[int, float]:
        """A token, and the weight of all. A running sum is slow, so a group is drawn first."""
        weights = self._weights(logits, peak, np.float32)
        width = _GROUPS // 2
        sums = np.add.reduceat(weights, np.arange(0, len(weights), width)).cumsum(dtype=float)
        start = self._pick(sums) * width
        return start + self._pick(weights[start : start + width].cumsum(dtype=float)), sums.item(-1)

    def _draw_among(self, tokens: Array, logits: Array, peak: float) -> int:
        weights = self._weights(logits[tokens], peak)
        if self._top_p < 1:
            weights[weights < _least_kept(weights, weights, self._top_p * weights.sum())] = 0
        return int(tokens[self._pick(weights.cumsum())])

    def _nucleus(self, logits: Array, peak: float) -> float:
        """The least logit that `top_p` keeps."""
        weights = self._weights(logits, peak, np.float32)
        total = float(weights.sum())
        # The tokens below this weigh less together than `top_p` leaves out.
        candidates = (weights >= (1 - self._top_p) * total / (2 * len(logits))).nonzero()[0]
        return _least_kept(logits[candidates], weights[candidates], self._top_p * total)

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
    groups = max(_GROUPS, 4 * count)
    rows = len(logits) // groups
    # That many of the groups' maxima reach the floor, and few other logits do.
    maxima = logits[: rows * groups].reshape(rows, groups).max(axis=0) if rows else logits
    tokens = (logits >= np.partition(maxima, -count)[-count]).nonzero()[0]
    found = logits[tokens]
    kept: Array = tokens[found >= np.partition(found, -count)[-count]]
    return kept


def _least_kept(keys: Array, weights: Array, wanted: float) -> float:
    """The key at which the weights, largest first, add up to `wanted`. They rise with the keys."""
    place = int(np.sort(weights)[::-1].cumsum(dtype=float).searchsorted(wanted))
    return float(np.sort(keys)[max(len(keys) - 1 - place, 0)])
