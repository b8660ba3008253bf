"""Sparse tensors: their files, MTTKRP and the CP decomposition, on one rank or many.

A function that is given a communicator of mpi4py is called on all of its ranks. If it fails on
one, it raises the same error on all.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorkiln.api import sparse_arguments as checks
from tensorkiln.distributed.communicator import open_communicator
from tensorkiln.driver.options import require_flags, whole_number
from tensorkiln.errors import InputError, OptionError, translate_exhaustion
from tensorkiln.factorization.results import Callback, Decomposition, Iteration
from tensorkiln.formats.sparse.reader import load_share
from tensorkiln.formats.sparse.writer import save_matrices, save_tensor
from tensorkiln.runtime.threads import useful_threads
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.sparse import SparseTensor

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = [
    "Decomposition",
    "Iteration",
    "SparseTensor",
    "cpd",
    "from_scipy",
    "load",
    "mttkrp",
    "save",
    "save_factors",
]


@translate_exhaustion()
def load(
    path: str | os.PathLike[str] | bytes,
    comm: Intracomm | None = None,
    *,
    base: int | str | None = None,
    mmap: bool = False,
) -> SparseTensor:
    """Read SPLATT's binary format, or text, which may be gzipped.

    With `comm`, each rank gets its share of the file that rank 0 names.

    Args:
        base: Whether a text file's indices count from 0 or from 1. By default from 0 if it has an
            index 0 anywhere. "per-mode" decides that for each mode, as SPLATT does.
        mmap: Maps a binary file in place of reading it. It must then not be written to.
    """
    with open_communicator(comm) as communicator:
        with communicator.fail_together():
            base = checks.checked_base(base)
            require_flags(mmap=mmap)
        communicator.require_same(base=base)
        return load_share(path, base, mmap, communicator)


@translate_exhaustion()
def save(
    tensor: SparseTensor,
    path: str | os.PathLike[str],
    *,
    header: bool = False,
    index_width: int | None = None,
    value_width: int | None = None,
) -> None:
    """Write a `.bin` file, or under any other name text, which is gzipped if that ends in `.gz`.

    `header` puts pyttb's header before text. A width is 4 or 8 bytes, and by default the least
    that loses nothing.
    """
    if checks.checked_tensor(tensor).ranks > 1:
        raise InputError(
            f"{tensor} is only a share, and {path} would pass for the whole; load the file without"
            " comm to save it all, or save SparseTensor(t.indices, t.values, t.shape) for the share"
        )
    save_tensor(tensor, Path(_name(path)), header, index_width, value_width)


@translate_exhaustion()
def from_scipy(array: Any) -> SparseTensor:
    """The entries of a sparse array or matrix of SciPy, in any of its formats."""
    if not hasattr(array, "tocoo"):
        raise InputError(f"from_scipy takes a sparse array of SciPy, not a {type(array).__name__}")
    entries = array.tocoo()
    return SparseTensor(entries.coords, entries.data, entries.shape)


@translate_exhaustion()
def mttkrp(
    t: SparseTensor, factors: Sequence[ArrayLike | None], mode: int, threads: int | None = None
) -> Array:
    """The tensor, unfolded along `mode`, times the Khatri-Rao product of the other factors.

    `factors[mode]` is not read. The work is in float32 if all the others are, and else in float64.
    The first call compresses the tensor, which keeps that form for the next. A rank's share gives
    that rank's term of the sum.
    """
    from tensorkiln.factorization.kernels.layouts import RowLayout
    from tensorkiln.factorization.mttkrp import compute_mttkrp  # it imports the compiler

    tensor = checks.checked_tensor(t)
    mode = checks.required_number("mode", mode, -tensor.ndim, tensor.ndim - 1) % tensor.ndim
    matrices = checks.checked_factors("factors", factors, tensor.shape, unused=mode)
    is_single = all(matrix.dtype == np.float32 for matrix in matrices.values())
    dtype = DType.float32 if is_single else DType.float64
    layout = RowLayout.fitting(dtype, next(iter(matrices.values())).shape[1])
    return compute_mttkrp(
        tensor, matrices, mode, layout, useful_threads(checks.checked_threads(threads))
    )


@translate_exhaustion()
def cpd(
    t: SparseTensor,
    rank: int,
    init: Sequence[ArrayLike] | Decomposition | None = None,
    max_iters: int = 50,
    tol: float = 1e-5,
    threads: int | None = None,
    comm: Intracomm | None = None,
    *,
    seed: int | None = 0,
    dtype: DTypeLike = np.float64,
    progress: Callback | None = None,
    grid: Sequence[int] | None = None,
    root: int | None = None,
) -> Decomposition:
    """Fit a sum of `rank` outer products by alternating least squares.

    It starts from `init`, or else from random factors; a `seed` of None gives new ones each time.
    It stops when the fit changes by less than `tol`. `progress` is called after each iteration.

    With `comm`, the ranks factor the sum of their shares. `grid` says into how many layers each
    mode is cut. All ranks get the factors, unless `root` names the only one that is to.
    """
    from tensorkiln.factorization.als import Settings, decompose  # it imports the compiler
    from tensorkiln.factorization.kernels.layouts import RowLayout

    with open_communicator(comm) as communicator:
        cores, fresh_seed = communicator.cores_per_rank(), communicator.bcast(secrets.randbits(64))
        with communicator.fail_together():
            tensor = checks.checked_tensor(t)
            if tensor.ranks not in (1, communicator.size):
                raise OptionError(f"{tensor} is a share; give cpd the comm that loaded it")
            rank = checks.required_number("rank", rank, 1, checks.MAX_RANK, is_limit=True)
            seed = fresh_seed if seed is None else checks.checked_seed(seed)
            given = init.factors if isinstance(init, Decomposition) else init
            settings = Settings(
                layout=RowLayout.fitting(checks.checked_dtype(dtype), rank),
                start=seed if given is None else checks.checked_init(given, tensor.shape, rank),
                max_iters=checks.required_number("max_iters", max_iters, 1, 2**63 - 1),
                tol=checks.checked_tolerance(tol),
                threads=useful_threads(checks.checked_threads(threads) or cores),
                grid=checks.checked_grid(grid, tensor.shape, communicator.size),
                root=whole_number("root", root, 0, communicator.size - 1),
                progress=checks.checked_callback(progress),
            )
        return decompose(tensor, settings, communicator)


@translate_exhaustion()
def save_factors(result: Decomposition, stem: str | os.PathLike[str] | None = None) -> list[Path]:
    """Write SPLATT's `lambda.mat`, `mode1.mat` and so on, with `stem` and a dot before each."""
    if not isinstance(result, Decomposition) or not result.factors:
        raise InputError(f"save_factors takes what cpd gives, with its factors, not {result!r}")
    return save_matrices(result.weights, result.factors, None if stem is None else _name(stem))


def _name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"a file is named by a path, not by a {type(path).__name__}")
    return str(path)
