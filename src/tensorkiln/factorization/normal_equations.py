"""The small, square part of ALS: Gram matrices, and the normal equations that they make."""

from __future__ import annotations

import numpy as np

from tensorkiln.tensor.dtypes import Array


def inverse_root(normal: Array, epsilon: float) -> Array:
    """A matrix whose product with its transpose is the inverse, or else a pseudo-inverse.

    Applying the two halves in turn is as accurate as a Cholesky solve; the whole inverse is not.
    """
    scales = reciprocals(column_norms(normal))
    balanced, noise = normal * np.outer(scales, scales), 8 * epsilon
    root = _regular_root(balanced, noise)
    if root is None:  # only then, as from 26 columns on this wakes NumPy's threads
        values, vectors = np.linalg.eigh(balanced)
        root = vectors * reciprocals(np.sqrt(np.where(values > values[-1] * noise, values, 0)))
    unbalanced: Array = scales[:, np.newaxis] * root
    return unbalanced


def _regular_root(normal: Array, noise: float) -> Array | None:
    """None if the least eigenvalue may be lost in the `noise` of the largest."""
    try:
        root = np.linalg.inv(np.linalg.cholesky(normal)).T
    except np.linalg.LinAlgError:
        return None
    condition_bound = normal.trace() * np.square(root).sum()
    return root if condition_bound * noise < 1 else None


def column_norms(gram: Array) -> Array:
    norms: Array = np.sqrt(np.diagonal(gram))
    return norms


def reciprocals(numbers: Array) -> Array:
    """`1 / numbers`, but zero for zero: a component that has vanished stays so."""
    inverses: Array = np.divide(1, numbers, out=np.zeros_like(numbers), where=numbers > 0)
    return inverses
