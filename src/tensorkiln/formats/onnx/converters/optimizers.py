"""One step of Adagrad, Adam or momentum SGD, from ONNX's preview of training operators.

After the learning rate and the count of earlier steps, the inputs are all the tensors, all their
gradients, and all of each kind of state. The outputs are in that order too, without the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.granularity import per_tensor
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Pow, Sqrt
from tensorkiln.tensor.dtypes import DType

_TRAINING = "ai.onnx.preview.training"


def _rate_and_count(inputs: Sequence[Term]) -> tuple[Term, Term]:
    rate, count = per_tensor(inputs[0], "the learning rate"), per_tensor(inputs[1], "the count")
    return rate.astype(DType.float64), count.astype(DType.float64)


def _stepped(
    inputs: Sequence[Term], states: int, decay: float, update: Callable[..., Sequence[Term]]
) -> tuple[Term, ...]:
    """`update` takes a tensor, its gradient with L2 regularisation, and its `states` states."""
    tensors = inputs[2:]
    count, rest = divmod(len(tensors), 2 + states)
    if rest:
        raise FormatError(
            f"it takes {2 + states} inputs for each tensor, not {len(tensors)} in all"
        )
    groups = (tensors[number::count] for number in range(count))
    results = [update(x, gradient + x * decay, *state) for x, gradient, *state in groups]
    return tuple(it for kind in zip(*results, strict=True) for it in kind)


@converts("Adagrad", domain=_TRAINING)
def adagrad(
    ctx: NodeContext, *inputs: Term, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Term, ...]:
    rate, count = _rate_and_count(inputs)
    rate = rate / (1 + count * decay_factor)

    def update(x: Term, gradient: Term, squares: Term) -> tuple[Term, Term]:
        squares = squares + gradient * gradient
        return x - rate.astype(x.dtype) * gradient / (Sqrt()(squares) + epsilon), squares

    return _stepped(inputs, 1, norm_coefficient, update)


@converts("Adam", domain=_TRAINING)
def adam(
    ctx: NodeContext,
    *inputs: Term,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Term, ...]:
    rate, count = _rate_and_count(inputs)
    corrected = rate * Sqrt()(1 - Pow()(beta, count)) / (1 - Pow()(alpha, count))
    rate = (count > 0).where(corrected, rate)

    def update(x: Term, gradient: Term, mean: Term, square: Term) -> tuple[Term, Term, Term]:
        mean = mean * alpha + gradient * (1 - alpha)
        square = square * beta + gradient * gradient * (1 - beta)
        moved = x - rate.astype(x.dtype) * mean / (Sqrt()(square) + epsilon)
        return moved * (1 - norm_coefficient_post), mean, square

    return _stepped(inputs, 2, norm_coefficient, update)


@converts("Momentum", domain=_TRAINING)
def momentum(
    ctx: NodeContext, *inputs: Term, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Term, ...]:
    looks_ahead = choice({"standard": False, "nesterov": True}, mode, "the mode")
    rate, count = _rate_and_count(inputs)

    def update(x: Term, gradient: Term, velocity: Term) -> tuple[Term, Term]:
        velocity = velocity * alpha + (count > 0).where(gradient * beta, gradient)
        direction = gradient + velocity * alpha if looks_ahead else velocity
        return x - rate.astype(x.dtype) * direction, velocity

    return _stepped(inputs, 1, norm_coefficient, update)
