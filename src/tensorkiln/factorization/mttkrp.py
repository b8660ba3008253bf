"""MTTKRP with a user's factor matrices, which are copied to and from the kernels' layout."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorkiln.errors import LimitError
from tensorkiln.factorization.compression import compressed
from tensorkiln.factorization.kernels.layouts import RowLayout
from tensorkiln.factorization.kernels.row_copy import RowMap
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, kernel_cache

_WORKSPACE = "padded factors"


def compute_mttkrp(
    tensor: SparseTensor, factors: Mapping[int, Array], mode: int, layout: RowLayout, threads: int
) -> Array:
    """The factors have the tensor's sizes and the layout's rank. That of `mode` may be absent."""
    result = zero_factor(tensor, mode, layout)
    form = compressed(tensor, layout.dtype, threads)
    # Reusing the workspace saves a quarter of the time. Popping it keeps other threads out of it.
    kept_layout, maps = kernel_cache(tensor).pop(_WORKSPACE, (None, []))
    if kept_layout != layout:
        maps = [RowMap(rows, layout) for rows in form.rows]
    for other, factor in factors.items():
        maps[other].gather(factor, threads)
    form.mttkrp([it.padded for it in maps], mode, maps[mode].padded, layout, threads)
    maps[mode].scatter(result, threads)
    kernel_cache(tensor)[_WORKSPACE] = layout, maps
    return result


def zero_factor(tensor: SparseTensor, mode: int, layout: RowLayout) -> Array:
    """Pages with only the rows of empty slices are never touched, and so take no memory."""
    size = tensor.shape[mode]
    try:
        return np.zeros((size, layout.rank), layout.dtype.numpy)
    except (MemoryError, ValueError):
        gibibytes = size * layout.rank * layout.dtype.itemsize / 2**30
        raise LimitError(
            f"mode {mode} has size {size:,}, and there is not memory enough for a factor of"
            f" {gibibytes:,.0f} GiB; if few of its indices occur, renumber them"
        ) from None
