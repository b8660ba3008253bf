"""The online softmax. Weights are relative to the *peak*, the greatest score so far.

When the peak rises, all that was summed before is scaled down to match, by the *decay*.
The sums are divided by the total last, so values near float32's limit can overflow them.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.backends.cpu.attention.operands import (
    Floats,
    Strip,
    Task,
    lanes_below,
    reduce_each,
    splat,
)
from tensorkiln.backends.cpu.attention.ranges import KeyRanges
from tensorkiln.backends.cpu.llvm import F32, Operand, Val, Variable
from tensorkiln.backends.cpu.transcendental import minimax

FIRST_PEAK = float(np.finfo(np.float32).min)  # finite, so that a score of -inf weighs 0
_PEAKS, _TOTALS, _DECAYS = range(3)


def weight(score: Val, peak: Val) -> Val:
    return minimax.softmax_weight(score - peak)


class OnlineSoftmax:
    """A strip's peaks are the lanes of one short vector, and so are its totals and its decays."""

    def __init__(self, task: Task, ranges: KeyRanges, height: int, max_strips: int) -> None:
        self._task, self._f, self._ranges = task, task.f, ranges
        self._rows, self._width = range(height), max(1 << (height - 1).bit_length(), 2)
        self._vector = F32.times(self._width)
        memory = task.routine.scratch(max_strips * 3 * self._vector.nbytes)
        self._memory = Floats(memory, self._width)
        self._rising = Floats.scratch(task.routine, height, 1)

    def _state(self, strip: Strip) -> Floats:
        return self._memory.starting(strip.number * 3)

    def begin(self, strip: Strip) -> None:
        self._state(strip).store(self._f.constant(self._vector, FIRST_PEAK), _PEAKS)
        self._state(strip).store(self._f.constant(self._vector, 0), _TOTALS)

    def statistics(self, strip: Strip, row: Operand) -> tuple[Val, Val]:
        """A row's peak and total."""
        return self._state(strip).scalar(_PEAKS, row), self._state(strip).scalar(_TOTALS, row)

    def weigh(self, strip: Strip, block: Val, start: Val, stop: Val, scores: Floats) -> Floats:
        """Turn the products with some keys of a block into weights. Returns the row of decays."""
        f, state, lanes = self._f, self._state(strip), self._f.target.lanes
        self._finish_scores(strip, block, start, stop, scores)
        old_peaks = f.load(self._vector, state.at(_PEAKS))
        rising = [self._rising.vector(row) for row in self._rows]
        peaks = old_peaks.max(reduce_each(self._padded(rising), Val.max))
        decays = weight(old_peaks, peaks)
        state.store(peaks, _PEAKS)
        state.store(decays, _DECAYS)

        own_peaks = [state.scalar(_PEAKS, row) for row in self._rows]
        totals = [Variable(splat(f, 0)) for _ in self._rows]
        with f.loop(start - start % lanes, stop, lanes) as key:
            for row, peak, total in zip(self._rows, own_peaks, totals, strict=True):
                weights = weight(scores.vector(row, key), peak)
                scores.store(weights, row, key)
                total.set(total.get() + weights)
        added = reduce_each(self._padded([it.get() for it in totals]), Val.__add__)
        state.store(f.load(self._vector, state.at(_TOTALS)).multiply_add(decays, added), _TOTALS)
        return state.starting(_DECAYS)

    def _padded(self, vectors: list[Val]) -> list[Val]:
        return vectors + vectors[-1:] * (self._width - len(vectors))

    def _finish_scores(
        self, strip: Strip, block: Val, start: Val, stop: Val, scores: Floats
    ) -> None:
        """Apply the score's formula, hide the keys that a row does not see, and find the peaks."""
        f, lanes = self._f, self._f.target.lanes
        low = start - start % lanes
        # The vectors that every row sees whole need no masks.
        first, end = self._ranges.shared(strip, block + start, block + stop)
        inner = (first - block + (lanes - 1)) & -lanes
        inner_count = (((end - block) & -lanes) - inner).max(0)
        rising = [Variable(splat(f, FIRST_PEAK)) for _ in self._rows]
        with f.loop(inner, inner + inner_count, lanes) as key:
            for row, peaks in enumerate(rising):
                score = strip.row(row).score(scores.vector(row, key), block + key)
                if self._task.heads.score:
                    scores.store(score, row, key)
                peaks.set(peaks.get().max(score))
        for row, peaks in enumerate(rising):
            self._rising.store(peaks.get(), row)

        with f.loop(low, stop - inner_count, lanes) as place, f.loop(0, strip.height) as number:
            key = (place < inner).select(place, place + inner_count)
            first, end = (it - block for it in self._ranges.of_row(strip, number))
            is_seen = lanes_below(end.min(stop) - key) & ~lanes_below(first.max(start) - key)
            products = is_seen.select(scores.vector(number, key), 0)
            score = strip.row(number).score(products, block + key, may_overrun=True)
            score = is_seen.select(score, -math.inf)
            scores.store(score, number, key)
            self._rising.store(self._rising.vector(number).max(score), number)
