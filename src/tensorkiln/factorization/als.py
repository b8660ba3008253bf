"""CP-ALS: the CP decomposition by alternating least squares, step for step as SPLATT does it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.distributed.communicator import Communicator, checksum
from tensorkiln.distributed.partition import SharedRows, distribute_nonzeros, share_of
from tensorkiln.errors import InputError, RunError
from tensorkiln.factorization.compression import CompressedTensor, compressed, used_rows
from tensorkiln.factorization.kernels.factor_update import gram_matrix, scale_columns, solve_rows
from tensorkiln.factorization.kernels.layouts import RowLayout
from tensorkiln.factorization.mttkrp import zero_factor
from tensorkiln.factorization.normal_equations import column_norms, inverse_root, reciprocals
from tensorkiln.factorization.results import Callback, Decomposition, Iteration
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.sparse import SparseTensor, from_checked

_INIT_BOUND = 3.0  # as in SPLATT
_INIT_BLOCK = 512  # rows that are drawn at once; unused blocks are skipped


class Settings(NamedTuple):
    """`start` is a seed, or a matrix for each mode. Only `root`, if given, gets the factors."""

    layout: RowLayout
    start: int | Sequence[Array]
    max_iters: int
    tol: float
    threads: int
    grid: tuple[int, ...]
    root: int | None
    progress: Callback | None


def decompose(tensor: SparseTensor, settings: Settings, comm: Communicator) -> Decomposition:
    _require_agreement(tensor, settings, comm)
    if not sum(comm.allgather(tensor.nnz)):
        raise InputError("the tensor has no entries, so there is nothing to factor")
    with comm.fail_together():
        modes = range(tensor.ndim) if settings.root in (None, comm.rank) else ()
        factors = [zero_factor(tensor, mode, settings.layout) for mode in modes]
    local = _local_tensor(tensor, comm, settings.grid, settings.layout.dtype, settings.threads)
    with np.errstate(all="ignore"):
        model = _Model(local, settings, comm)
        fits = _iterate(model, settings, comm)
        return Decomposition(model.finish(factors), factors, tuple(fits))


def _require_agreement(tensor: SparseTensor, settings: Settings, comm: Communicator) -> None:
    start = settings.start
    comm.require_same(
        shape=tensor.shape,
        rank=settings.layout.rank,
        dtype=settings.layout.dtype.name,
        seed=start if isinstance(start, int) else None,
        init=None if isinstance(start, int) else f"one with checksum {checksum(start)}",
        **{name: getattr(settings, name) for name in ("max_iters", "tol", "grid", "root")},
    )


def _iterate(model: _Model, settings: Settings, comm: Communicator) -> list[float]:
    fits: list[float] = []
    for number in range(1, settings.max_iters + 1):
        started = time.perf_counter()
        fit = comm.bcast(model.iterate(is_first=not fits))
        change = fit - fits[-1] if fits else fit
        fits.append(fit)
        with comm.fail_together():
            if settings.progress:
                settings.progress(Iteration(number, fit, change, time.perf_counter() - started))
        if fit == 1 or (number > 1 and abs(change) < settings.tol):
            break
    return fits


class _Model:
    """This rank's rows of each factor, and the global weights (lambda) and Gram matrices."""

    def __init__(self, local: _LocalTensor, settings: Settings, comm: Communicator) -> None:
        self._entries, self._modes = local
        self._layout, self._threads, self._comm = settings.layout, settings.threads, comm
        self._squared_norm = float(comm.allreduce(np.array(self._entries.squared_norm)))
        if not math.isfinite(self._squared_norm):
            fault = f"NaN, infinite, or too large for {self._layout.dtype}"
            raise InputError(f"the tensor cannot be factored: some values are {fault}")
        if self._squared_norm == 0:
            raise InputError("the tensor's norm is zero, so there is nothing to factor")
        with comm.fail_together():
            starts = [
                self._initial_factor(mode, settings.start) for mode in range(len(self._modes))
            ]
            self._mttkrp = self._layout.allocate(max(len(it.indices) for it in self._modes))
        self._factors = [factor for factor, _ in starts]
        self._grams = [comm.allreduce(gram) for _, gram in starts]
        self._weights = np.ones(self._layout.rank)
        for mode, gram in enumerate(self._grams):  # changes no result, but keeps float32 in range
            self._divide_columns(mode, column_norms(gram))

    def _initial_factor(self, mode: int, start: int | Sequence[Array]) -> tuple[Array, Array]:
        """This rank's rows, and its contribution to the Gram matrix."""
        shared, comm, rank = self._modes[mode], self._comm, self._layout.rank
        if mode == 0:  # it is solved for before anything reads it
            return self._layout.padded(np.zeros((len(shared.indices), 1))), np.eye(rank)
        if isinstance(start, int):
            rows = _random_rows(start, mode, shared.indices, rank)
            counted = rows[: shared.owned]
        else:  # the rows of empty slices have no owner, but they count
            rows = start[mode].take(shared.indices, axis=0)
            counted = start[mode][comm.rank :: comm.size]
        return self._layout.padded(rows), gram_matrix(counted, self._threads)

    def iterate(self, is_first: bool) -> float:
        """Update each factor in turn, and return the fit."""
        inner_products = [self._solve(mode, is_first) for mode in range(len(self._modes))]
        inner_product = float(self._comm.allreduce(np.array(inner_products[-1])))
        model_norm = abs(self._weights @ np.prod(self._grams, axis=0) @ self._weights)
        squared_error = self._squared_norm + model_norm - 2 * inner_product
        return 1 - math.sqrt(max(squared_error, 0) / self._squared_norm)

    def _solve(self, mode: int, is_first: bool) -> float:
        """Update one factor. Returns this rank's term of the inner product <tensor, model>."""
        layout, threads, comm = self._layout, self._threads, self._comm
        shared, factor = self._modes[mode], self._factors[mode]
        mttkrp = self._mttkrp[: len(factor)]
        self._entries.mttkrp(self._factors, mode, mttkrp, layout, threads)
        shared.reduce_to_owners(mttkrp[:, : layout.rank])

        others = [gram for number, gram in enumerate(self._grams) if number != mode]
        normal = self._checked_range(math.prod(others, start=np.ones_like(self._grams[mode])))
        root = inverse_root(normal, float(np.finfo(factor.dtype).eps))
        statistics = solve_rows(mttkrp[: shared.owned], root, factor, layout, threads)
        gram = self._grams[mode] = self._checked_range(comm.allreduce(statistics.gram))

        maxima = comm.allreduce(statistics.maxima, "max")
        self._weights = column_norms(gram) if is_first else np.maximum(maxima, 1)
        self._divide_columns(mode, self._weights)
        shared.update_ghosts(factor[:, : layout.rank])
        return statistics.inner_product

    def _divide_columns(self, mode: int, divisors: Array) -> None:
        """Divide each column of a factor by its divisor, and update the Gram matrix to match."""
        scales = reciprocals(divisors)
        scale_columns(self._factors[mode], scales, self._layout, self._threads)
        self._grams[mode] = self._grams[mode] * np.outer(scales, scales)

    def _checked_range(self, gram: Array) -> Array:
        if not np.isfinite(gram).all():
            raise RunError(f"the factors overflow {self._layout.dtype}; scale the values down")
        if gram.max() < np.finfo(self._layout.dtype.numpy).tiny:
            remedy = "scale the values up, or start from other factors"
            raise RunError(f"the factors vanish in {self._layout.dtype}; {remedy}")
        return gram

    def finish(self, results: Sequence[Array]) -> Array:
        """Normalise the factors, gather them into `results` if given, and return the weights."""
        norms = list(map(column_norms, self._grams))
        for mode, (shared, factor) in enumerate(zip(self._modes, self._factors, strict=True)):
            self._divide_columns(mode, norms[mode])
            shared.gather(factor[:, : self._layout.rank], results[mode] if results else None)
        return math.prod(norms, start=self._weights).astype(self._layout.dtype.numpy)


class _LocalTensor(NamedTuple):
    """This rank's nonzeros, and the rows that they use in each mode."""

    entries: CompressedTensor
    modes: list[SharedRows]


def _local_tensor(
    tensor: SparseTensor, comm: Communicator, grid: Sequence[int], dtype: DType, threads: int
) -> _LocalTensor:
    if comm.size == 1:
        with comm.fail_together():
            entries = compressed(tensor, dtype, threads)
        return _LocalTensor(entries, [SharedRows(comm, rows) for rows in entries.rows])
    cell = distribute_nonzeros(_deduplicated(tensor, comm), grid, comm)
    with comm.fail_together():
        used = used_rows(cell)
    modes = [SharedRows(comm, rows) for rows in used]
    with comm.fail_together():
        entries = CompressedTensor(cell, [mode.indices for mode in modes], dtype, threads)
    return _LocalTensor(entries, modes)


def _deduplicated(tensor: SparseTensor, comm: Communicator) -> SparseTensor:
    """If every rank holds the same whole tensor, keep only this rank's share of it."""
    arrays = [*tensor.indices, tensor.values]
    checksums = comm.allgather(None if tensor.ranks > 1 else checksum(arrays))
    if None in checksums or len(set(checksums)) > 1:
        return tensor
    share = share_of(comm.rank, comm.size, tensor.nnz)
    own = slice(share.start, share.stop)
    return from_checked(tensor.indices[:, own], tensor.values[own], tensor.shape, comm.size)


def _random_rows(seed: int, mode: int, rows: Array, rank: int) -> Array:
    """Rows of a uniform random matrix. They do not depend on which rank draws them."""
    order = np.argsort(rows, kind="stable")
    drawn = np.empty((len(rows), rank))
    blocks, firsts = np.unique(rows[order] // _INIT_BLOCK, return_index=True)
    stream, position = np.random.PCG64([seed, mode]), 0
    generator = np.random.Generator(stream)
    for block, positions in zip(blocks.tolist(), np.split(order, firsts[1:]), strict=False):
        stream.advance((block - position) * _INIT_BLOCK * rank)
        drawn[positions] = generator.uniform(-_INIT_BOUND, _INIT_BOUND, (_INIT_BLOCK, rank))[
            rows[positions] % _INIT_BLOCK
        ]
        position = block + 1
    return drawn
