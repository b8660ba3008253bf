"""The CP decomposition by alternating least squares, step for step as SPLATT does it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.distributed.communicator import Communicator, checksum
from tensorkiln.distributed.factor_rows import SharedRows
from tensorkiln.distributed.partition import distribute_nonzeros, share_of
from tensorkiln.errors import InputError, RunError
from tensorkiln.factorization.compression import CompressedTensor, compressed, used_rows
from tensorkiln.factorization.kernels.factor_update import gram_matrix, scale_columns, solve_rows
from tensorkiln.factorization.kernels.layouts import RowLayout
from tensorkiln.factorization.mttkrp import zero_factor
from tensorkiln.factorization.normal_equations import column_norms, inverse_root, reciprocals
from tensorkiln.factorization.results import Callback, Decomposition, Iteration
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.sparse import SparseTensor, from_checked

_BOUND = 3.0  # as SPLATT has it
_BLOCK = 512  # rows that are drawn at once; a long mode's unused blocks are skipped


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
    part = own_part(tensor, comm, settings.grid, settings.layout.dtype, settings.threads)
    with np.errstate(all="ignore"):
        model = _Model(part, settings, comm)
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
        fit = comm.bcast(model.improve(is_first=not fits))
        change = fit - fits[-1] if fits else fit
        fits.append(fit)
        with comm.fail_together():
            if settings.progress:
                settings.progress(Iteration(number, fit, change, time.perf_counter() - started))
        if fit == 1 or (number > 1 and abs(change) < settings.tol):
            break
    return fits


class _Model:
    """This rank's rows of each factor. The weights and Gram matrices are the whole factors'."""

    def __init__(self, part: Part, settings: Settings, comm: Communicator) -> None:
        self._entries, self._modes = part
        self._layout, self._threads, self._comm = settings.layout, settings.threads, comm
        self._squared_norm = float(comm.allreduce(np.array(self._entries.squared_norm)))
        if not math.isfinite(self._squared_norm):
            fault = f"NaN, infinite, or too large for {self._layout.dtype}"
            raise InputError(f"the tensor cannot be factored: some values are {fault}")
        if self._squared_norm == 0:
            raise InputError("the tensor's norm is zero, so there is nothing to factor")
        with comm.fail_together():
            starts = [self._first_factor(mode, settings.start) for mode in range(len(self._modes))]
            self._product = self._layout.allocate(max(len(it.indices) for it in self._modes))
        self._factors = [factor for factor, _ in starts]
        self._grams = [comm.allreduce(gram) for _, gram in starts]
        self._weights = np.ones(self._layout.rank)
        for mode, gram in enumerate(self._grams):  # changes no result, but keeps float32 in range
            self._divide(mode, column_norms(gram))

    def _first_factor(self, mode: int, start: int | Sequence[Array]) -> tuple[Array, Array]:
        """This rank's rows, and its term of the Gram matrix."""
        shared, comm, rank = self._modes[mode], self._comm, self._layout.rank
        if mode == 0:  # it is solved for before anything reads it
            return self._layout.padded(np.zeros((len(shared.indices), 1))), np.eye(rank)
        if isinstance(start, int):
            rows = random_rows(start, mode, shared.indices, rank)
            counted = rows[: shared.owned]
        else:  # the rows of empty slices have no owner, but they count
            rows = start[mode].take(shared.indices, axis=0)
            counted = start[mode][comm.rank :: comm.size]
        return self._layout.padded(rows), gram_matrix(counted, self._threads)

    def improve(self, is_first: bool) -> float:
        """Solve for each factor in turn. Gives the fit."""
        overlaps = [self._solve(mode, is_first) for mode in range(len(self._modes))]
        overlap = float(self._comm.allreduce(np.array(overlaps[-1])))
        own_norm = abs(self._weights @ np.prod(self._grams, axis=0) @ self._weights)
        squared_error = self._squared_norm + own_norm - 2 * overlap
        return 1 - math.sqrt(max(squared_error, 0) / self._squared_norm)

    def _solve(self, mode: int, is_first: bool) -> float:
        """Gives this rank's term of the inner product of the tensor and the new model."""
        layout, threads, comm = self._layout, self._threads, self._comm
        shared, factor = self._modes[mode], self._factors[mode]
        product = self._product[: len(factor)]
        self._entries.mttkrp(self._factors, mode, product, layout, threads)
        shared.add_up(product[:, : layout.rank])

        others = [gram for number, gram in enumerate(self._grams) if number != mode]
        normal = self._in_range(math.prod(others, start=np.ones_like(self._grams[mode])))
        root = inverse_root(normal, float(np.finfo(factor.dtype).eps))
        measures = solve_rows(product[: shared.owned], root, factor, layout, threads)
        gram = self._grams[mode] = self._in_range(comm.allreduce(measures.gram))

        peaks = comm.allreduce(measures.peaks, "max")
        self._weights = column_norms(gram) if is_first else np.maximum(peaks, 1)
        self._divide(mode, self._weights)
        shared.hand_out(factor[:, : layout.rank])
        return measures.overlap

    def _divide(self, mode: int, divisors: Array) -> None:
        """Divide each column of a factor by its own divisor, and keep the Gram matrix in step."""
        scales = reciprocals(divisors)
        scale_columns(self._factors[mode], scales, self._layout, self._threads)
        self._grams[mode] = self._grams[mode] * np.outer(scales, scales)

    def _in_range(self, gram: Array) -> Array:
        if not np.isfinite(gram).all():
            raise RunError(f"the factors overflow {self._layout.dtype}; scale the values down")
        if gram.max() < np.finfo(self._layout.dtype.numpy).tiny:
            remedy = "scale the values up, or start from other factors"
            raise RunError(f"the factors vanish in {self._layout.dtype}; {remedy}")
        return gram

    def finish(self, wholes: Sequence[Array]) -> Array:
        """Write the factors, if this rank takes them, with columns of norm 1. Gives the weights."""
        norms = list(map(column_norms, self._grams))
        for mode, (shared, factor) in enumerate(zip(self._modes, self._factors, strict=True)):
            self._divide(mode, norms[mode])
            shared.collect(factor[:, : self._layout.rank], wholes[mode] if wholes else None)
        return math.prod(norms, start=self._weights).astype(self._layout.dtype.numpy)


class Part(NamedTuple):
    entries: CompressedTensor
    modes: list[SharedRows]


def own_part(
    tensor: SparseTensor, comm: Communicator, grid: Sequence[int], dtype: DType, threads: int
) -> Part:
    if comm.size == 1:
        with comm.fail_together():
            entries = compressed(tensor, dtype, threads)
        return Part(entries, [SharedRows(comm, rows) for rows in entries.rows])
    cell = distribute_nonzeros(_without_copies(tensor, comm), grid, comm)
    with comm.fail_together():
        used = used_rows(cell)
    modes = [SharedRows(comm, rows) for rows in used]
    with comm.fail_together():
        entries = CompressedTensor(cell, [mode.indices for mode in modes], dtype, threads)
    return Part(entries, modes)


def _without_copies(tensor: SparseTensor, comm: Communicator) -> SparseTensor:
    """Ranks that have each loaded the whole tensor mean that tensor, and not a multiple of it."""
    arrays = [*tensor.indices, tensor.values]
    signatures = comm.allgather(None if tensor.ranks > 1 else checksum(arrays))
    if None in signatures or len(set(signatures)) > 1:
        return tensor
    share = share_of(comm.rank, comm.size, tensor.nnz)
    own = slice(share.start, share.stop)
    return from_checked(tensor.indices[:, own], tensor.values[own], tensor.shape, comm.size)


def random_rows(seed: int, mode: int, rows: Array, rank: int) -> Array:
    """These rows of an endless matrix of uniform numbers."""
    order = np.argsort(rows, kind="stable")
    drawn = np.empty((len(rows), rank))
    blocks, firsts = np.unique(rows[order] // _BLOCK, return_index=True)
    stream, position = np.random.PCG64([seed, mode]), 0
    generator = np.random.Generator(stream)
    for block, places in zip(blocks.tolist(), np.split(order, firsts[1:]), strict=False):
        stream.advance((block - position) * _BLOCK * rank)
        drawn[places] = generator.uniform(-_BOUND, _BOUND, (_BLOCK, rank))[rows[places] % _BLOCK]
        position = block + 1
    return drawn
