"""Support vector machines, in libsvm's form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.ml.coupling import against_each_class, class_probabilities
from tensorkiln.formats.onnx.converters.ml.linear import (
    binary_scores,
    feature_rows,
    linear_scores,
    matrix,
)
from tensorkiln.formats.onnx.converters.ml.scores import (
    POST_TRANSFORMS,
    best_class,
    class_labels,
    transformed,
)
from tensorkiln.formats.onnx.registry import ML, converts
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Sigmoid
from tensorkiln.operators.elementwise import Exp, Pow, Tanh
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import Array, DType

_MAX_EXPONENTS = {DType.float32: 2**4, DType.float64: 2**33}  # for rounding errors of about 1e-6
_MAX_MULTIPLIED_DEGREE = 8
_COLUMNS_PER_PRODUCT = 32
_FEW_PRODUCTS = 16  # each takes time to compile
_MAX_WEIGHTS = 2**24  # with the zeros


class _Kernel(NamedTuple):
    """Its methods compare `[rows, features]` with `[vectors, features]`, as `[rows, vectors]`."""

    gamma: float = 0
    coef0: float = 0
    degree: float = 0

    def linear(self, x: Term, vectors: Array) -> Term:
        return x @ x.writer.constant(vectors.T)

    def sigmoid(self, x: Term, vectors: Array) -> Term:
        return Tanh()(self.linear(x, vectors) * self.gamma + self.coef0)

    def polynomial(self, x: Term, vectors: Array) -> Term:
        base = self.linear(x, vectors) * self.gamma + self.coef0
        if self.degree in range(1, _MAX_MULTIPLIED_DEGREE + 1):
            return math.prod([base] * (int(self.degree) - 1), start=base)
        return Pow()(base, self.degree)

    def radial(self, x: Term, vectors: Array) -> Term:
        """Expanding the squared distance gives a matrix product, but its terms cancel.

        So that is done about the vectors' centre, in a type that is precise enough for them.
        """
        constant = x.writer.constant
        with np.errstate(all="ignore"):
            centre = vectors.sum(0) / len(vectors)
            centred = vectors.astype(np.float64) - centre
            exponents = self.gamma * np.square(centred).sum(1)
        fitting = (it for it, most in _MAX_EXPONENTS.items() if 0 < exponents.max(initial=0) < most)
        if (dtype := next(fitting, None)) is None:
            gaps = x.unsqueeze(1) - constant(vectors)
            return Exp()((gaps * gaps).sum([2]) * -self.gamma)
        x = x.astype(dtype) - constant(centre, dtype)
        own = (x * x).sum([1], keepdims=True) * self.gamma
        cross = x @ constant(2 * self.gamma * centred.T, dtype)
        exponent = _single(cross - constant(exponents, dtype) - own)
        return own.equals(math.inf).where(0, Exp()(exponent))


_KERNELS: dict[str, Callable[[_Kernel, Term, Array], Term]] = {
    "LINEAR": _Kernel.linear,
    "POLY": _Kernel.polynomial,
    "RBF": _Kernel.radial,
    "SIGMOID": _Kernel.sigmoid,
}


def _weighted_kernels(
    x: Term, vectors: Array, weights: Array, kernel_type: str, kernel_params: Sequence[float]
) -> Term:
    """`kernel(x, vectors) @ weights`. It is in float64, as large weights of both signs cancel."""
    kernel = choice(_KERNELS, kernel_type, "kernel_type")
    if len(kernel_params) not in (0, 3):
        raise FormatError(f"kernel_params must have 3 values, not {len(kernel_params)}")
    rows, constant = feature_rows(x, vectors.shape[1]), x.writer.constant
    if kernel_type == "LINEAR":
        return rows.astype(DType.float64) @ constant(vectors.T.astype(np.float64) @ weights)
    values = kernel(_Kernel(*kernel_params), rows, vectors)
    return values.astype(DType.float64) @ constant(weights, DType.float64)


def _at_least(values: Sequence[float], count: int, name: str) -> Sequence[float]:
    if len(values) < count:
        raise FormatError(f"{name} must have {count} values, not {len(values)}")
    return values[:count]


@converts("SVMRegressor", domain=ML)
def svm_regressor(
    ctx: NodeContext,
    x: Term,
    *,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    kernel_params: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
) -> Term:
    """Without support vectors it is a linear model. As in ONNX Runtime, no transform applies."""
    choice(POST_TRANSFORMS, post_transform, "post_transform")
    (intercept,) = _at_least(rho, 1, "rho")
    if n_supports:
        vectors = matrix(support_vectors, n_supports, "support_vectors")
        weights = np.array(_at_least(coefficients, n_supports, "coefficients"))[:, None]
        scores = _weighted_kernels(x, vectors, weights, kernel_type, kernel_params) + intercept
    else:
        scores = linear_scores(x, coefficients, [intercept])
    return (scores > 0).where(ctx.scalar(1, DType.float32), -1) if one_class else _single(scores)


@converts("SVMClassifier", domain=ML)
def svm_classifier(
    ctx: NodeContext,
    x: Term,
    *,
    kernel_type: str,
    post_transform: str,
    kernel_params: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Term, Term]:
    """Each pair of classes has a decision function, which votes for one of them.

    The scores are the classes' probabilities if `prob_a` is given, and else the decisions.
    """
    labels = class_labels(ctx.writer, classlabels_ints, classlabels_strings)
    classes = len(classlabels_strings or classlabels_ints)
    if not any(vectors_per_class):
        scores = linear_scores(x, coefficients, [*_at_least(rho, 1, "rho")] * classes)
        chosen = best_class(scores)
        if classes == 2 and not prob_a:  # ONNX Runtime's rule
            peak = scores.max([1])
            chosen = (peak >= 0.5 if min(coefficients) >= 0 else peak > 0).where(1, chosen)
        return labels.gather(chosen), transformed(scores, post_transform)
    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise FormatError(f"vectors_per_class does not suit its {classes} classes")

    count, pairs = sum(vectors_per_class), math.comb(classes, 2)

    def per_pair(values: Sequence[float], name: str) -> Term:
        return ctx.writer.constant(_at_least(values, pairs, name), DType.float64)

    intercepts, vectors = per_pair(rho, "rho"), matrix(support_vectors, count, "support_vectors")
    weights = np.reshape(
        _at_least(coefficients, (classes - 1) * count, "coefficients"), (-1, count)
    )
    parts = [
        _weighted_kernels(x, vectors[members], block, kernel_type, kernel_params)
        for members, block in _blocks(weights, vectors_per_class)
    ]
    decisions = _pair_sums(concatenate(parts, 1), classes) + intercepts
    votes = against_each_class(_single(decisions > 0), classes).sum([1])
    label = labels.gather(ArgExtreme(0)(votes).squeeze(0))
    if prob_a or prob_b:
        logits = _single(decisions * per_pair(prob_a, "prob_a") + per_pair(prob_b, "prob_b"))
        probabilities = class_probabilities(ctx, Sigmoid()(-logits), classes)
        return label, transformed(probabilities, post_transform)
    if classes == 2:
        return label, binary_scores(_single(decisions), post_transform, post_transform != "NONE")
    return label, transformed(_single(decisions), post_transform)


def _single(x: Term) -> Term:
    return x.astype(DType.float32)


def _blocks(weights: Array, counts: Sequence[int]) -> list[tuple[slice, Array]]:
    """Runs of support vectors, each with a block-diagonal matrix of their weights.

    A vector has a weight against each other class. The products with these matrices, side by side,
    give each class's sum against each other class. One matrix for all would be mostly zeros.
    """
    rivals, starts = len(weights), [0, *itertools.accumulate(counts)]
    step = max(_COLUMNS_PER_PRODUCT // rivals, math.ceil(len(counts) / _FEW_PRODUCTS))
    step = max(min(step, _MAX_WEIGHTS // weights.size), 1)  # classes in one block
    owners, blocks = np.repeat(np.arange(len(counts)), counts), []
    for first in range(0, len(counts), step):
        stop = min(first + step, len(counts))
        members = slice(starts[first], starts[stop])
        is_own = owners[members, None] == np.arange(first, stop)
        block = is_own[:, :, None] * weights.T[members, None, :]
        blocks.append((members, block.reshape(len(block), (stop - first) * rivals)))
    return blocks


def _pair_sums(sums: Term, classes: int) -> Term:
    """From `[rows, classes * rivals]` to `[rows, pairs]`: both classes' sums against each other."""
    first, second = np.triu_indices(classes, 1)
    columns = first * (classes - 1) + second - 1, second * (classes - 1) + first
    ours, theirs = (sums.gather(sums.writer.constant(it, DType.int64), 1) for it in columns)
    return ours + theirs
