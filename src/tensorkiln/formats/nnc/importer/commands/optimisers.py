"""One step of an optimiser: the new weights, and its new state."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import Call, command
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Max, Pow, Sqrt
from tensorkiln.tensor.dtypes import DType


@command("SGD")
def sgd(call: Call) -> tuple[Term, Term]:
    g, weights, velocity = call.inputs(0, 3)
    scaled = g.astype(weights.dtype) * call["scale"]
    slope = scaled + weights * call["decay"]
    if call["nesterov"]:
        velocity = velocity * call["momentum"] + slope
        step = scaled + velocity * call["momentum"]
    else:
        step = velocity = velocity * call["momentum"] + slope * (1 - call["dampening"])
    return weights - step * call["rate"], velocity


@command("ADAM")
def adam(call: Call) -> list[Term]:
    g, weights, mean, square = call.inputs(0, 4)

    def unbiased(average: Term, beta: float) -> Term:
        faded = Pow()(average.writer.constant(beta, DType.float64), call["step"])
        return average / (1 - faded).astype(average.dtype)

    slope = g.astype(weights.dtype) * call["scale"] + weights * call["decay"]
    mean = mean * call["beta1"] + slope * (1 - call["beta1"])
    square = square * call["beta2"] + slope * slope * (1 - call["beta2"])
    spread, peaks = unbiased(square, call["beta2"]), []
    if call["amsgrad"] and call.has(4):
        spread = Max()(call.input(4), spread)
        peaks = [spread]
    step = unbiased(mean, call["beta1"]) / (Sqrt()(spread) + call["epsilon"])
    return [weights - step * call["rate"], mean, square, *peaks]
