"""A tensor as the kernels read it: sorted, without empty slices, and with duplicates summed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import LimitError
from tensorkiln.factorization.kernels.counting_sort import sort_entries
from tensorkiln.factorization.kernels.layouts import EntryLayout, RowLayout
from tensorkiln.factorization.kernels.mttkrp import SortedRows
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.sparse import SparseTensor, has_long_mode, kernel_cache, slice_sizes

_MAX_ROWS = 2**32 - 1


class CompressedTensor:
    """Like SPLATT's ALLMODE, a sorted copy of the nonzeros for each mode.

    `rows[mode]` lists the indices that occur in a mode, and entries store positions in that list.
    """

    def __init__(
        self, tensor: SparseTensor, rows: Sequence[Array], dtype: DType, threads: int
    ) -> None:
        self.rows, sizes = rows, [len(it) for it in rows]
        if max(sizes) > _MAX_ROWS:
            raise LimitError(f"a rank can use {_MAX_ROWS:,} indices of a mode; take more ranks")
        entries = _sum_duplicates(_sorted_entries(_renumbered(tensor, rows, dtype), sizes, threads))
        self.squared_norm = float(np.einsum("n,n", entries["value"], entries["value"], dtype="f8"))
        self._sorted = [SortedRows(entries, mode, size, threads) for mode, size in enumerate(sizes)]

    def mttkrp(
        self, factors: Sequence[Array], mode: int, into: Array, layout: RowLayout, threads: int
    ) -> None:
        """The factors and the result have a padded row for each of their mode's `rows`."""
        others = [factor for number, factor in enumerate(factors) if number != mode]
        self._sorted[mode].multiply(others, into, layout, threads)


def compressed(tensor: SparseTensor, dtype: DType, threads: int) -> CompressedTensor:
    """Computed once, and cached on the tensor."""
    forms = kernel_cache(tensor)
    if dtype not in forms:
        forms[dtype] = CompressedTensor(tensor, used_rows(tensor), dtype, threads)
    form: CompressedTensor = forms[dtype]
    return form


def used_rows(tensor: SparseTensor) -> list[Array]:
    """The indices that occur in each mode. Frequent ones come first, and so share pages.

    Those of similar frequency stay in order, which keeps copying their rows fast.
    """
    modes = (slice_sizes(tensor, mode) for mode in range(tensor.ndim))
    return [rows[np.argsort(-np.frexp(counts)[1], kind="stable")] for rows, counts in modes]


def _local_indices(tensor: SparseTensor, mode: int, rows: Array) -> Array:
    if has_long_mode(tensor, mode):
        return np.argsort(rows)[np.unique(tensor.indices[mode], return_inverse=True)[1]]
    table = np.zeros(tensor.shape[mode], np.uint32)
    table[rows] = np.arange(len(rows))
    local: Array = table[tensor.indices[mode]]
    return local


def _renumbered(tensor: SparseTensor, rows: Sequence[Array], dtype: DType) -> Array:
    entries = EntryLayout(tensor.ndim, dtype).allocate(tensor.nnz)
    for mode in range(tensor.ndim):
        entries["index"][:, mode] = _local_indices(tensor, mode, rows[mode])
    with np.errstate(over="ignore"):
        entries["value"] = tensor.values
    return entries


def _sorted_entries(entries: Array, sizes: Sequence[int], threads: int) -> Array:
    """A radix sort with the longest mode as the major key, so its factor is read in order."""
    spare = np.empty_like(entries)
    for mode in sorted(range(len(sizes)), key=sizes.__getitem__):
        sort_entries(entries, mode, sizes[mode], spare, threads)
        entries, spare = spare, entries
    return entries


def _sum_duplicates(entries: Array) -> Array:
    """The entries must be sorted."""
    is_first = np.arange(len(entries)) == 0
    for indices in entries["index"].T:
        is_first[1:] |= indices[1:] != indices[:-1]
    if is_first.all():
        return entries
    firsts = np.flatnonzero(is_first)
    merged = entries.take(firsts)
    with np.errstate(all="ignore"):
        merged["value"] = np.add.reduceat(entries["value"], firsts, dtype=np.float64)
    return merged
