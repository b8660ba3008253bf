"""Linear models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.ml.features import as_floats, with_features
from tensorkiln.formats.onnx.converters.ml.scores import (
    best_class,
    both_classes,
    class_labels,
    transformed,
)
from tensorkiln.formats.onnx.converters.requirements import as_rows
from tensorkiln.formats.onnx.registry import ML, converts
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import Array, DType


def matrix(values: Sequence[float], rows: int, role: str) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise FormatError(f"its {len(values)} {role} do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def feature_rows(x: Term, features: int) -> Term:
    """The input as float32 `[rows, features]`. A vector is one row."""
    return with_features(as_floats(as_rows(x)), features)


def linear_scores(x: Term, coefficients: Sequence[float], intercepts: Sequence[float]) -> Term:
    """A column for each intercept."""
    weights = matrix(coefficients, len(intercepts), "coefficients")
    products = feature_rows(x, weights.shape[1]) @ x.writer.constant(weights.T)
    return products + x.writer.constant(intercepts, DType.float32)


def binary_scores(score: Term, post_transform: str, is_probability: bool) -> Term:
    """Two columns from one. LOGISTIC always takes it for a margin, and PROBIT for a probability."""
    both = both_classes(score, post_transform, is_probability and post_transform != "LOGISTIC")
    return transformed(both, post_transform) if post_transform == "PROBIT" else both


@converts("LinearRegressor", domain=ML)
def linear_regressor(
    ctx: NodeContext,
    x: Term,
    *,
    targets: int,
    post_transform: str,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
) -> Term:
    if not 0 < targets <= len(coefficients) or len(intercepts) not in (0, targets):
        counts = f"{len(coefficients)} coefficients and {len(intercepts)} intercepts"
        raise FormatError(f"its {counts} do not suit {targets} targets")
    return transformed(linear_scores(x, coefficients, intercepts or [0] * targets), post_transform)


@converts("LinearClassifier", domain=ML, ignoring=["multi_class"])
def linear_classifier(
    ctx: NodeContext,
    x: Term,
    *,
    coefficients: Sequence[float],
    post_transform: str,
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Term, Term]:
    """There is a score for each class, or a single one for the second of two classes."""
    labels = class_labels(ctx.writer, classlabels_ints, classlabels_strings)
    classes = len(classlabels_strings or classlabels_ints)
    if not intercepts or classes != max(len(intercepts), 2):
        raise FormatError(f"it has {len(intercepts)} intercepts for {classes} classes")
    scores = linear_scores(x, coefficients, intercepts)
    if len(intercepts) > 1:
        return labels.gather(best_class(scores)), transformed(scores, post_transform)
    chosen = (scores.squeeze(1) > 0).astype(DType.int64)
    return labels.gather(chosen), binary_scores(scores, post_transform, is_probability=True)
