"""Losses, which give a number for each row, and optimisers, which give new weights and state."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import (
    CommandContext,
    as_rows,
    converts,
    converts_backward,
)
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Log, Max, Pow, Sqrt
from tensorkiln.tensor.dtypes import DType


def _targets(cmd: CommandContext, labels: Term, rows: Term) -> Term:
    """Labels are either the target distributions, or one class index for each row."""
    count, classes = rows.shape
    if labels.type.size != count:
        return labels.reshape(rows.shape).astype(rows.dtype)
    numbers = (labels + 0.5 if labels.dtype.is_float else labels).astype(DType.int64)
    checked = rows.writer.iota(classes).gather(numbers.reshape((count, 1)))
    return checked.equals(rows.positions(1)).where(rows.coerce(cmd["trim1"]), cmd["trim0"])


def _weighted_sum(targets: Term, costs: Term) -> Term:
    """An infinite cost does not count where the target is 0."""
    return targets.equals(0).where(0, targets * costs).sum([1])


def _loss(cmd: CommandContext, totals: Term) -> Term:
    """A loss is a column if the labels are a matrix, unless its tensor declares a shape."""
    return totals.unsqueeze(1) if cmd.input(1).rank > 1 else totals


def _upstream_column(cmd: CommandContext, rows: Term) -> Term:
    return cmd.input(0).reshape((rows.shape[0], 1)) if cmd.has_input(0) else rows.coerce(1)


@converts("SOFTMAX_CROSSENTROPY")
def softmax_crossentropy(cmd: CommandContext) -> tuple[Term, Term]:
    """ccv's loss leaves out the logarithm of the softmax's denominator."""
    scores = cmd.input(0)
    rows = as_rows(scores)
    loss = _weighted_sum(_targets(cmd, cmd.input(1), rows), rows.max([1], keepdims=True) - rows)
    return _loss(cmd, loss), Softmax(1)(rows).reshape(scores.shape)


@converts_backward("SOFTMAX_CROSSENTROPY", results=2)
def softmax_crossentropy_gradient(cmd: CommandContext, slot: int) -> Term:
    if slot:
        return cmd.zero_gradient(1, 3)
    probabilities = cmd.input(5)
    rows = as_rows(probabilities)
    excess = rows - _targets(cmd, cmd.input(3), rows)
    return (_upstream_column(cmd, rows) * excess).reshape(probabilities.shape)


@converts("CATEGORICAL_CROSSENTROPY")
def crossentropy(cmd: CommandContext) -> Term:
    rows = as_rows(cmd.input(0))
    return _loss(cmd, _weighted_sum(_targets(cmd, cmd.input(1), rows), -Log()(rows)))


@converts_backward("CATEGORICAL_CROSSENTROPY")
def crossentropy_gradient(cmd: CommandContext, slot: int) -> Term:
    if slot:
        return cmd.zero_gradient(1, 2)
    probabilities = cmd.input(1)
    rows = as_rows(probabilities)
    targets = _targets(cmd, cmd.input(2), rows)
    return (
        targets.equals(0)
        .where(0, -_upstream_column(cmd, rows) * targets / rows)
        .reshape(probabilities.shape)
    )


@converts("MSE")
def squared_error(cmd: CommandContext) -> Term:
    errors = as_rows(cmd.input(0) - cmd.input(1))
    squares = errors * errors
    return _loss(cmd, squares.sum([1]) if cmd["sums"] else squares.mean([1]))


@converts_backward("MSE")
def squared_error_gradient(cmd: CommandContext, slot: int) -> Term:
    errors = cmd.input(1 + slot) - cmd.input(2 - slot)
    rows = as_rows(errors)
    slopes = _upstream_column(cmd, rows) * rows * 2
    return (slopes if cmd["sums"] else slopes / rows.shape[1]).reshape(errors.shape)


@converts("SGD")
def sgd(cmd: CommandContext) -> tuple[Term, Term]:
    g, weights, velocity = cmd.inputs(0, 3)
    scaled = g.astype(weights.dtype) * cmd["scale"]
    gradient = scaled + weights * cmd["decay"]
    if cmd["nesterov"]:
        velocity = velocity * cmd["momentum"] + gradient
        step = scaled + velocity * cmd["momentum"]
    else:
        step = velocity = velocity * cmd["momentum"] + gradient * (1 - cmd["dampening"])
    return weights - step * cmd["rate"], velocity


@converts("ADAM")
def adam(cmd: CommandContext) -> list[Term]:
    g, weights, mean, square = cmd.inputs(0, 4)

    def unbiased(average: Term, beta: float) -> Term:
        decayed = Pow()(average.writer.constant(beta, DType.float64), cmd["step"])
        return average / (1 - decayed).astype(average.dtype)

    gradient = g.astype(weights.dtype) * cmd["scale"] + weights * cmd["decay"]
    mean = mean * cmd["beta1"] + gradient * (1 - cmd["beta1"])
    square = square * cmd["beta2"] + gradient * gradient * (1 - cmd["beta2"])
    second_moment, peaks = unbiased(square, cmd["beta2"]), []
    if cmd["amsgrad"] and cmd.has_input(4):
        second_moment = Max()(cmd.input(4), second_moment)
        peaks = [second_moment]
    step = unbiased(mean, cmd["beta1"]) / (Sqrt()(second_moment) + cmd["epsilon"])
    return [weights - step * cmd["rate"], mean, square, *peaks]
