"""Losses, which give one number for each row."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import Call, as_rows, command, gradient, zeros_for
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Log
from tensorkiln.tensor.dtypes import DType


def _targets(call: Call, labels: Term, rows: Term) -> Term:
    """Labels are the targets themselves, or the number of one class for each row."""
    count, classes = rows.shape
    if labels.type.size != count:
        return labels.reshape(rows.shape).astype(rows.dtype)
    numbers = (labels + 0.5 if labels.dtype.is_float else labels).astype(DType.int64)
    checked = rows.writer.iota(classes).gather(numbers.reshape((count, 1)))
    return checked.equals(rows.positions(1)).where(rows.coerce(call["trim1"]), call["trim0"])


def _weighted_sum(targets: Term, costs: Term) -> Term:
    """An infinite cost does not count where the target is 0."""
    return targets.equals(0).where(0, targets * costs).sum([1])


def _loss(call: Call, totals: Term) -> Term:
    """A loss is a column if the labels are a matrix, unless its tensor declares a shape."""
    return totals.unsqueeze(1) if call.input(1).rank > 1 else totals


def _by_row(call: Call, rows: Term) -> Term:
    return call.input(0).reshape((rows.shape[0], 1)) if call.has(0) else rows.coerce(1)


@command("SOFTMAX_CROSSENTROPY")
def softmax_crossentropy(call: Call) -> tuple[Term, Term]:
    """ccv's loss leaves out the logarithm of the softmax's denominator."""
    scores = call.input(0)
    rows = as_rows(scores)
    loss = _weighted_sum(_targets(call, call.input(1), rows), rows.max([1], keepdims=True) - rows)
    return _loss(call, loss), Softmax(1)(rows).reshape(scores.shape)


@gradient("SOFTMAX_CROSSENTROPY", results=2)
def softmax_crossentropy_gradient(call: Call, slot: int) -> Term:
    if slot:
        return zeros_for(call, 1, 3)
    shares = call.input(5)
    rows = as_rows(shares)
    excess = rows - _targets(call, call.input(3), rows)
    return (_by_row(call, rows) * excess).reshape(shares.shape)


@command("CATEGORICAL_CROSSENTROPY")
def crossentropy(call: Call) -> Term:
    rows = as_rows(call.input(0))
    return _loss(call, _weighted_sum(_targets(call, call.input(1), rows), -Log()(rows)))


@gradient("CATEGORICAL_CROSSENTROPY")
def crossentropy_gradient(call: Call, slot: int) -> Term:
    if slot:
        return zeros_for(call, 1, 2)
    shares = call.input(1)
    rows = as_rows(shares)
    targets = _targets(call, call.input(2), rows)
    return targets.equals(0).where(0, -_by_row(call, rows) * targets / rows).reshape(shares.shape)


@command("MSE")
def squared_error(call: Call) -> Term:
    errors = as_rows(call.input(0) - call.input(1))
    squares = errors * errors
    return _loss(call, squares.sum([1]) if call["sums"] else squares.mean([1]))


@gradient("MSE")
def squared_error_gradient(call: Call, slot: int) -> Term:
    errors = call.input(1 + slot) - call.input(2 - slot)
    rows = as_rows(errors)
    slopes = _by_row(call, rows) * rows * 2
    return (slopes if call["sums"] else slopes / rows.shape[1]).reshape(errors.shape)
