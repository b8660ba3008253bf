"""Checks of what users give to `tk.sparse`. The kernels rely on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.distributed.partition import default_grid
from tensorkiln.driver.options import MAX_THREADS, whole_number
from tensorkiln.errors import InputError, OptionError
from tensorkiln.factorization.results import Callback
from tensorkiln.formats.sparse.reader import PER_MODE, Base
from tensorkiln.tensor.dtypes import Array, DType, require_unmasked
from tensorkiln.tensor.sparse import SparseTensor

MAX_RANK = 4096


def required_number(
    option: str, given: object, least: int, most: int, is_limit: bool = False
) -> int:
    if (number := whole_number(option, given, least, most, is_limit)) is None:
        raise OptionError(f"{option} must be a whole number from {least} to {most}, not None")
    return number


def checked_tensor(given: object) -> SparseTensor:
    if not isinstance(given, SparseTensor):
        makers = "sparse.load, sparse.from_scipy or sparse.SparseTensor"
        raise InputError(f"the tensor must come from {makers}, and is a {type(given).__name__}")
    return given


def checked_base(base: object) -> Base:
    if isinstance(base, str):
        if base != PER_MODE:
            raise OptionError(f"base must be 0, 1 or {PER_MODE!r}, not {base!r}")
        return base
    return whole_number("base", base, 0, 1)


def checked_threads(threads: int | None) -> int | None:
    return whole_number("threads", threads, 1, MAX_THREADS)


def checked_seed(seed: object) -> int:
    return required_number("seed", seed, 0, 2**64 - 1)


def checked_callback(progress: Callback | None) -> Callback | None:
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r}")
    return progress


def checked_tolerance(tol: object) -> float:
    if not isinstance(tol, Real) or not float(tol) >= 0:
        raise OptionError(f"tol must be a number that is not negative, not {tol!r}")
    return float(tol)


def checked_dtype(dtype: DTypeLike) -> DType:
    for known in (DType.float64, DType.float32):
        if known.numpy == dtype:
            return known
    raise OptionError(f"dtype must be float64 or float32, not {dtype!r}")


def checked_grid(grid: Sequence[int] | None, shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    if grid is None:
        return default_grid(shape, ranks)
    if isinstance(grid, tuple | list) and len(grid) == len(shape):
        layers = tuple(required_number("a size of the grid", it, 1, 2**31) for it in grid)
        if math.prod(layers) == ranks:
            return layers
    wanted = f"{len(shape)} numbers whose product is {ranks}, the number of ranks"
    raise OptionError(f"the grid must be {wanted}, not {grid!r}")


def checked_factors(
    role: str, factors: Iterable[Any], shape: Sequence[int], unused: int | None = None
) -> dict[int, Array]:
    """By mode. They have one number of columns, and a row for each index."""
    if isinstance(factors, str) or not isinstance(factors, Iterable):
        raise InputError(f"{role} must be a list of matrices, not a {type(factors).__name__}")
    listed = list(factors)
    if len(listed) != len(shape):
        raise InputError(
            f"{role} must have a matrix for each of {len(shape)} modes, not {len(listed)}"
        )
    modes = [mode for mode in range(len(shape)) if mode != unused or len(shape) == 1]
    matrices = {mode: _real_array(f"{role}[{mode}]", listed[mode]) for mode in modes}
    first = matrices[modes[0]]
    rank = first.shape[1] if first.ndim == 2 else "rank"
    for mode, matrix in matrices.items():
        if matrix.shape != (shape[mode], rank):
            wanted = f"({shape[mode]}, {rank})"
            raise InputError(f"{role}[{mode}] must have shape {wanted}, not {matrix.shape}")
    required_number(f"the number of columns in {role}", rank, 1, MAX_RANK, is_limit=True)
    return matrices


def checked_init(init: Iterable[Any], shape: Sequence[int], rank: int) -> list[Array]:
    matrices = list(checked_factors("init", init, shape).values())
    if matrices[0].shape[1] != rank:
        raise InputError(f"init has {matrices[0].shape[1]} columns, and the rank is {rank}")
    if not all(np.isfinite(matrix).all() for matrix in matrices):
        raise InputError("init has numbers that are NaN or infinite")
    return [matrix.astype(np.float64, copy=False) for matrix in matrices]


def _real_array(role: str, given: Any) -> Array:
    require_unmasked(given)
    try:
        array: Array = np.asarray(given)
    except ValueError:
        raise InputError(f"{role} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{role} must hold real numbers, not {array.dtype}")
    return array
