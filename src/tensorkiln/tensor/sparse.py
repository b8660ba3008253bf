"""A sparse tensor in coordinate (COO) form."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.errors import InputError, LimitError, UnsupportedError
from tensorkiln.tensor.dtypes import Array, plain_array

MAX_MODES = 8
MAX_SIZE = 2**63 - 1


class SparseTensor:
    """Entry `n` has `values[n]` at `indices[:, n]`, which count from 0.

    Entries may come in any order, and duplicates are summed. A tensor is immutable, so it copies
    the arrays that it is given. The default shape is the smallest that holds the entries.
    """

    def __init__(
        self, indices: ArrayLike, values: ArrayLike, shape: Sequence[int] | None = None
    ) -> None:
        indices, values = _checked_entries(indices, values)
        sizes = least_shape(indices) if shape is None else _checked_shape(shape, len(indices))
        require_sizes(sizes)
        if message := describe_bad_index(indices, sizes):
            raise InputError(message)
        self._adopt(indices.astype(index_dtype(sizes), order="C"), values, sizes, ranks=1)

    def _adopt(self, indices: Array, values: Array, shape: tuple[int, ...], ranks: int) -> None:
        indices.flags.writeable = values.flags.writeable = False
        self._indices, self._values, self._shape, self._ranks = indices, values, shape, ranks
        self._kernel_cache: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return from_checked, (self.indices, self.values, self.shape, self.ranks)

    def __repr__(self) -> str:
        entries = f"{self.nnz:,} {self.values.dtype} entries"
        share = f" on this one of {self.ranks} ranks" if self.ranks > 1 else ""
        return f"<SparseTensor of shape {self.shape}, with {entries}{share}>"

    @property
    def indices(self) -> Array:
        """A row for each mode, of uint32 or int64."""
        return self._indices

    @property
    def values(self) -> Array:
        """Of float32 or float64."""
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nnz(self) -> int:
        """The number of entries, with repeats and zeros."""
        return len(self._values)

    @property
    def ranks(self) -> int:
        """The number of ranks among which `load` has shared the entries out."""
        return self._ranks

    def to_scipy(self) -> Any:
        """A `scipy.sparse.coo_array` with a copy of the entries."""
        try:
            from scipy.sparse import coo_array
        except ImportError:
            raise UnsupportedError("to_scipy needs SciPy: pip install scipy") from None
        return coo_array((self.values.copy(), tuple(self.indices.astype(np.int64))), self.shape)


def from_checked(indices: Array, values: Array, shape: tuple[int, ...], ranks: int) -> SparseTensor:
    """A tensor that takes over these arrays, without checking or copying them."""
    tensor = SparseTensor.__new__(SparseTensor)
    tensor._adopt(indices, values, shape, ranks)
    return tensor


def kernel_cache(tensor: SparseTensor) -> dict[Hashable, Any]:
    """The compressed forms that kernels have built, which live as long as the tensor."""
    return tensor._kernel_cache


def index_dtype(shape: Sequence[int]) -> np.dtype[Any]:
    return np.dtype(np.uint32 if max(shape) < 2**32 else np.int64)


def least_shape(indices: Array) -> tuple[int, ...]:
    return tuple(int(row.max()) + 1 if row.size else 0 for row in indices)


def slice_sizes(tensor: SparseTensor, mode: int) -> tuple[Array, Array]:
    """The indices that occur in a mode, in order, and how many entries have each."""
    indices = tensor.indices[mode]
    if has_long_mode(tensor, mode):
        rows, counts = np.unique(indices, return_counts=True)
        return rows.astype(np.int64), counts
    counts = np.bincount(indices)
    return np.flatnonzero(counts), counts[counts > 0]


def has_long_mode(tensor: SparseTensor, mode: int) -> bool:
    """Whether a dense table over this mode would be larger than the entries."""
    return tensor.shape[mode] > 2 * tensor.nnz


def require_modes(count: int) -> None:
    if not 1 <= count <= MAX_MODES:
        raise LimitError(f"a sparse tensor has from 1 to {MAX_MODES} modes, not {count}")


def require_sizes(shape: Sequence[int]) -> None:
    if max(shape, default=0) > MAX_SIZE:
        raise LimitError(f"a mode's size of {max(shape)} is beyond the limit of 2**63 - 1")


def describe_bad_index(indices: Array, shape: Sequence[int], first_entry: int = 0) -> str | None:
    """A message about the first entry that is outside the shape; None if there is none."""
    bad = [
        (int(np.argmax((row < 0) | (row >= size))), mode)
        for mode, (row, size) in enumerate(zip(indices, shape, strict=True))
        if row.size and not 0 <= int(row.min()) <= int(row.max()) < size
    ]
    if not bad:
        return None
    entry, mode = min(bad)
    place = f"entry {first_entry + entry} has index {indices[mode, entry]} in mode {mode}"
    return f"{place}, whose size is {shape[mode]}"


def _checked_entries(indices: ArrayLike, values: ArrayLike) -> tuple[Array, Array]:
    try:
        indices, values = plain_array(indices), plain_array(values)
    except ValueError as error:
        raise InputError(f"the entries do not make arrays: {error}") from None
    if indices.ndim != 2 or values.shape != indices.shape[1:]:
        shapes = f"{indices.shape} and {values.shape}"
        raise InputError(f"indices and values have shapes (modes, nnz) and (nnz,), not {shapes}")
    require_modes(len(indices))
    if indices.size and indices.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {indices.dtype}")
    if values.dtype.kind not in "biuf":
        raise InputError(f"values must be real numbers, not {values.dtype}")
    return indices, values.astype(np.float32 if values.dtype == np.float32 else np.float64)


def _checked_shape(shape: Sequence[int], modes: int) -> tuple[int, ...]:
    message = f"the shape must be {modes} whole numbers that are not negative, not {shape!r}"
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(message) from None
    if len(sizes) != modes or min(sizes) < 0:
        raise InputError(message)
    return sizes
