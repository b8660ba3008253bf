"""Error metrics: how far an array is from the expected one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import TensorType
from tensorkiln.tensor.dtypes import Array, DType

_TOLERANCES = {
    DType.float64: 1e-9,
    DType.float32: 1e-4,
    DType.float16: 4e-3,
    DType.bfloat16: 3e-2,
}
_SMALLEST_MASK = 9000  # attention masks use magnitudes of 10,000 and more


class Distance(NamedTuple):
    """`worst` describes the element with the largest error."""

    error: float
    worst: str = ""


def default_tolerance(array: Array) -> float:
    return _TOLERANCES.get(DType.of_result(array), 0.0)


def distance(actual: Array, expected: Array) -> Distance:
    """For floats, the maximum of |actual - expected| / (|expected| + a typical magnitude).

    An unmatched NaN or infinity makes it infinite. For other types, it is the fraction of the
    elements that differ.
    """
    if TensorType.of_result(actual) != TensorType.of_result(expected):
        return Distance(
            math.inf, f"it is {TensorType.of_result(actual)}, not {TensorType.of_result(expected)}"
        )
    is_float = DType.of_result(expected).is_float
    errors = _float_errors(actual, expected) if is_float else np.asarray(actual != expected)
    if not errors.any():
        return Distance(0.0)
    index = np.unravel_index(errors.argmax(), errors.shape)
    got, wanted = (_format(array.item(index)) for array in (actual, expected))
    worst = f"element {list(map(int, index))} is {got}, not {wanted}"
    return Distance(float(errors.max() if is_float else errors.mean()), worst)


def _float_errors(actual: Array, expected: Array) -> Array:
    wide = DType.of(expected.dtype).widened.numpy
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    magnitudes = np.abs(expected)
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / (magnitudes + _typical(magnitudes))
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def _typical(magnitudes: Array) -> Array:
    """The median, ignoring zeros and the huge fill value of an attention mask."""
    ordinary = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not ordinary.size:
        return np.ones((), magnitudes.dtype)
    largest = ordinary.max()
    if largest > _SMALLEST_MASK and (unmasked := ordinary[ordinary < 0.99 * largest]).size:
        ordinary = unmasked
    return np.asarray(np.maximum(np.median(ordinary), np.finfo(magnitudes.dtype).tiny))


def _format(number: float) -> str:
    return f"{number:.7g}" if isinstance(number, float) else str(number)


class Loss(NamedTuple):
    """The accuracy that one output loses in a lower precision.

    `error` is that of `distance`, `rms` is the relative root mean square error, and `same_top` is
    the fraction of rows whose argmax is unchanged.
    """

    name: str
    error: float
    rms: float
    cosine: float
    same_top: float


def loss(name: str, actual: Array, expected: Array) -> Loss:
    error = distance(actual, expected).error
    if error == 0:
        return Loss(name, 0.0, 0.0, 1.0, 1.0)
    if actual.shape != expected.shape or expected.dtype == object:
        return Loss(name, error, math.nan, math.nan, math.nan)
    actual, expected = (np.atleast_1d(it).astype(np.float64) for it in (actual, expected))
    same_top = np.mean(actual.argmax(-1) == expected.argmax(-1))
    is_finite = np.isfinite(expected)
    actual, expected = actual[is_finite], expected[is_finite]
    with np.errstate(all="ignore"):
        rms = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        cosine = actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected)
    return Loss(name, error, float(rms), float(cosine), float(same_top))
