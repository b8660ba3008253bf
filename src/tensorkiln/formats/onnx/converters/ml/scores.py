"""From a model's raw scores, `[rows, classes]`, to its outputs: post-transforms and labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import choice
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.activations import Sigmoid, Softmax
from tensorkiln.operators.elementwise import Exp, Log, Sqrt
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import DType

_NEGLIGIBLE = 1e-7  # SOFTMAX_ZERO takes a score this small for 0
_WINITZKI = 0.147


def _softmax_zero(scores: Term) -> Term:
    """A softmax in which a score of 0 stays 0."""
    peak = scores.max([-1], keepdims=True)
    counts, weights = abs(scores) > _NEGLIGIBLE, Exp()(scores - peak)
    total = counts.where(weights, 0).sum([-1], keepdims=True)
    return counts.where(weights, scores * Exp()(-peak)) / total


def _probit(scores: Term) -> Term:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    x = 2 * scores - 1
    log = Log()((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * log
    magnitude = Sqrt()(Sqrt()(middle * middle - log * (1 / _WINITZKI)) - middle)
    return math.sqrt(2) * (x < 0).where(-magnitude, magnitude)


POST_TRANSFORMS: dict[str, Callable[[Term], Term]] = {  # in the order of TreeEnsemble's codes
    "NONE": lambda scores: scores,
    "SOFTMAX": Softmax(-1),
    "LOGISTIC": Sigmoid(),
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(scores: Term, post_transform: str) -> Term:
    """As in ONNX Runtime, only PROBIT applies to a single column."""
    transform = choice(POST_TRANSFORMS, post_transform, "post_transform")
    return transform(scores) if scores.shape[-1] != 1 or post_transform == "PROBIT" else scores


def both_classes(score: Term, post_transform: str, is_probability: bool) -> Term:
    """Two columns from the positive class's one, which is a probability or else a margin.

    As in ONNX Runtime, the only transform is LOGISTIC, and only of a margin.
    """
    choice(POST_TRANSFORMS, post_transform, "post_transform")
    both = concatenate([1 - score if is_probability else -score, score], -1)
    return Sigmoid()(both) if post_transform == "LOGISTIC" and not is_probability else both


def class_labels(writer: Writer, integers: Sequence[int], strings: Sequence[str]) -> Term:
    """The labels, from whichever attribute has them. `gather` then picks one for each row."""
    if len(strings):
        return writer.constant(np.array(strings, object))
    if not len(integers):
        raise FormatError("it has no class labels")
    return writer.constant(integers, DType.int64)


def best_class(scores: Term) -> Term:
    """The first column with each row's highest score. NaN wins only in the first column."""
    is_ranked = scores.equals(scores) | scores.positions(-1).equals(0)
    return ArgExtreme(scores.rank - 1)(is_ranked.where(scores, -math.inf)).squeeze(-1)
