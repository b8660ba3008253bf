"""Gradient descent optimisers. They are plain arithmetic, so they work traced or on arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.errors import GraphError, ShapeError
from tensorkiln.frontend.numpy.creation import zeros_like
from tensorkiln.frontend.operands import Operand, dtype_of
from tensorkiln.frontend.pytrees import PyTree, tree_map


@dataclass(frozen=True)
class SGD:
    """With momentum and weight decay as PyTorch has them."""

    learning_rate: Operand
    momentum: float = 0.0
    weight_decay: float = 0.0

    def init(self, weights: PyTree) -> PyTree:
        """The state for the first step."""
        return tree_map(zeros_like, weights) if self.momentum else None

    def step(
        self, weights: PyTree, gradients: PyTree, state: PyTree = None
    ) -> tuple[PyTree, PyTree]:
        """The next weights, and the next state."""
        tree_map(_require_alike, weights, gradients)
        if self.weight_decay:
            gradients = tree_map(lambda w, g: g + self.weight_decay * w, weights, gradients)
        if self.momentum:
            state = self.init(weights) if state is None else state
            gradients = state = tree_map(lambda g, v: self.momentum * v + g, gradients, state)
        updated = tree_map(lambda w, g: _like(w, w - self.learning_rate * g), weights, gradients)
        return updated, state


@dataclass(frozen=True)
class Adam:
    """With decoupled weight decay, as in AdamW."""

    learning_rate: Operand = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def init(self, weights: PyTree) -> dict[str, PyTree]:
        """The state for the first step. Half-precision weights get moments in float32."""

        def zeros(weight: Operand) -> Any:
            return zeros_like(weight, np.promote_types(dtype_of(weight).numpy, np.float32))

        moments = {name: tree_map(zeros, weights) for name in ("mean", "square")}
        return {"count": np.zeros((), np.int64), **moments}

    def step(
        self, weights: PyTree, gradients: PyTree, state: dict[str, PyTree] | None = None
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """The next weights, and the next state."""
        tree_map(_require_alike, weights, gradients)
        state = self.init(weights) if state is None else state
        if not isinstance(state, dict) or state.keys() != {"count", "mean", "square"}:
            raise GraphError("the state must come from Adam's `init`, or from its last `step`")
        count, beta1, beta2 = state["count"] + 1, self.beta1, self.beta2
        gradients = tree_map(_like, state["mean"], gradients)
        means = tree_map(lambda m, g: beta1 * m + (1 - beta1) * g, state["mean"], gradients)
        squares = tree_map(lambda s, g: beta2 * s + (1 - beta2) * g * g, state["square"], gradients)
        mean_correction, square_correction = 1 - beta1**count, 1 - beta2**count

        def updated(weight: Operand, mean: Operand, square: Operand) -> Any:
            deviation = np.sqrt(square / _like(square, square_correction)) + self.epsilon
            change = mean / _like(mean, mean_correction) / deviation + self.weight_decay * weight
            return _like(weight, weight - self.learning_rate * change)

        moments = {"mean": means, "square": squares}
        return tree_map(updated, weights, means, squares), {"count": count, **moments}


def _require_alike(weight: Operand, gradient: Operand) -> None:
    """Broadcasting would quietly give the weight another shape. A free size is not compared."""
    ours, theirs = np.shape(weight), np.shape(gradient)
    fixed = [it for it in zip(ours, theirs, strict=False) if type(it[0]) is type(it[1]) is int]
    if len(ours) != len(theirs) or any(one != other for one, other in fixed):
        raise ShapeError(f"a weight of shape {ours} cannot have a gradient of shape {theirs}")


def _like(model: Operand, x: Operand) -> Any:
    """A float64 rate or count must not widen the weights."""
    return x.astype(model.dtype) if hasattr(x, "astype") and hasattr(model, "dtype") else x
