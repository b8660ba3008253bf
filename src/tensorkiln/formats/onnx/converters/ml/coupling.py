"""Pairwise coupling: each class's probability, from those of one class against another.

This is the second method of Wu, Lin and Weng (2004). It minimises `p' Q p` where `p` sums to 1, by
coordinate descent. libsvm stops that early, so its results need its steps and its stopping rule.
The rows are the last axis throughout, which lets the kernels work on many at once.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.loops import Capture, emit_loop
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Rem
from tensorkiln.tensor.dtypes import DType

_LEAST_CHANCE = 1e-7
_TOLERANCE = 0.005  # over all classes
_MAX_SWEEPS = 100


def against_each_class(chances: Term, classes: int) -> Term:
    """`[classes, classes, rows]`: the chance that one class beats another, and 0 for itself.

    `chances` is `[rows, pairs]`, and is for the first class of each pair.
    """
    first, second = np.triu_indices(classes, 1)
    pairs = np.zeros((classes, classes), np.int64)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    spread = chances.transposed().gather(chances.writer.constant(pairs))
    own, other = spread.positions(0), spread.positions(1)
    return (own < other).where(spread, (own > other).where(1 - spread, 0))


def class_probabilities(ctx: NodeContext, chances: Term, classes: int) -> Term:
    """`[rows, classes]`, from chances as `against_each_class` takes them."""
    wins = against_each_class(chances.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE), classes)
    losses = wins.transpose(1, 0, 2)
    diagonal = (losses * losses).sum([1])
    q = wins.positions(0).equals(wins.positions(1)).where(diagonal, -wins * losses)

    def update(scope: Scope, capture: Capture, counter: Term, state: list[Term]) -> list[Term]:
        """Moves one class's probability. A row may stop only between sweeps over the classes."""
        (p, qp, is_moving), turn = state, Rem()(counter, classes)
        pqp = (p * qp).sum([0])
        is_far = abs(qp - pqp).max([0]) >= _TOLERANCE / classes
        is_moving = is_moving & (is_far | (turn > 0))
        change = is_moving.where((pqp - qp.gather(turn)) / capture(diagonal).gather(turn), 0)
        p = p.positions(0).equals(turn).where(p + change, p) / (1 + change)
        qp = (qp + change * capture(q).gather(turn)) / (1 + change)
        return [is_moving.max([0]) & (counter + 1 < _MAX_SWEEPS * classes), p, qp, is_moving]

    yes, even = ctx.scalar(True, DType.bool), diagonal.coerce(1 / classes).expand(diagonal.shape)
    start = [even, q.sum([1]) / classes, yes.expand(chances.shape[:1])]
    p, qp, _ = emit_loop(ctx, yes, start, update)
    return qp.equals(qp).where(p, qp).transposed()
