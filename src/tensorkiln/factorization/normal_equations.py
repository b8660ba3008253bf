"""The normal equations of ALS, whose matrix is the Hadamard product of Gram matrices."""

from __future__ import annotations

import numpy as np

from tensorkiln.tensor.dtypes import Array


def inverse_root(normal: Array, epsilon: float) -> Array:
    """R such that `R @ R.T` is the inverse or, if the matrix is singular, a pseudo-inverse.

    Multiplying by R and then R.T is as accurate as a Cholesky solve; an explicit inverse is not.
    """
    scales = reciprocals(column_norms(normal))
    equilibrated, noise = normal * np.outer(scales, scales), 8 * epsilon
    root = _cholesky_root(equilibrated, noise)
    if root is None:  # a last resort, as from 26 columns on `eigh` wakes BLAS's threads
        values, vectors = np.linalg.eigh(equilibrated)
        root = vectors * reciprocals(np.sqrt(np.where(values > values[-1] * noise, values, 0)))
    rescaled: Array = scales[:, np.newaxis] * root
    return rescaled


def _cholesky_root(normal: Array, noise: float) -> Array | None:
    """None if the matrix may be numerically singular, at a relative precision of `noise`."""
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
