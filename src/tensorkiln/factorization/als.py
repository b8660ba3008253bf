"""The CP decomposition by alternating least squares, step for step as SPLATT does it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.distributed.team import Team, fingerprint
from tensorkiln.errors import InputError, RunError
from tensorkiln.factorization.grams import column_norms, inverse_root, reciprocals
from tensorkiln.factorization.kernels.factor_update import gram_matrix, scale_columns, solve_rows
from tensorkiln.factorization.kernels.layouts import RowLayout
from tensorkiln.factorization.parts import Part, own_part
from tensorkiln.factorization.products import zero_factor
from tensorkiln.factorization.results import Callback, Decomposition, Iteration
from tensorkiln.factorization.starts import random_rows
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor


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


def decompose(tensor: SparseTensor, settings: Settings, team: Team) -> Decomposition:
    _require_agreement(tensor, settings, team)
    if not sum(team.gather(tensor.nnz)):
        raise InputError("the tensor has no entries, so there is nothing to factor")
    with team.together():
        modes = range(tensor.ndim) if settings.root in (None, team.rank) else ()
        factors = [zero_factor(tensor, mode, settings.layout) for mode in modes]
    part = own_part(tensor, team, settings.grid, settings.layout.dtype, settings.threads)
    with np.errstate(all="ignore"):
        model = _Model(part, settings, team)
        fits = _iterate(model, settings, team)
        return Decomposition(model.finish(factors), factors, tuple(fits))


def _require_agreement(tensor: SparseTensor, settings: Settings, team: Team) -> None:
    start = settings.start
    team.require_same(
        shape=tensor.shape,
        rank=settings.layout.rank,
        dtype=settings.layout.dtype.name,
        seed=start if isinstance(start, int) else None,
        init=None if isinstance(start, int) else f"one with checksum {fingerprint(start)}",
        **{name: getattr(settings, name) for name in ("max_iters", "tol", "grid", "root")},
    )


def _iterate(model: _Model, settings: Settings, team: Team) -> list[float]:
    fits: list[float] = []
    for number in range(1, settings.max_iters + 1):
        started = time.perf_counter()
        fit = team.from_root(model.improve(is_first=not fits))
        change = fit - fits[-1] if fits else fit
        fits.append(fit)
        with team.together():
            if settings.progress:
                settings.progress(Iteration(number, fit, change, time.perf_counter() - started))
        if fit == 1 or (number > 1 and abs(change) < settings.tol):
            break
    return fits


class _Model:
    """This rank's rows of each factor. The weights and Gram matrices are the whole factors'."""

    def __init__(self, part: Part, settings: Settings, team: Team) -> None:
        self._entries, self._modes = part
        self._layout, self._threads, self._team = settings.layout, settings.threads, team
        self._squared_norm = float(team.reduce(np.array(self._entries.squared_norm)))
        if not math.isfinite(self._squared_norm):
            fault = f"NaN, infinite, or too large for {self._layout.dtype}"
            raise InputError(f"the tensor cannot be factored: some values are {fault}")
        if self._squared_norm == 0:
            raise InputError("the tensor's norm is zero, so there is nothing to factor")
        with team.together():
            starts = [self._first_factor(mode, settings.start) for mode in range(len(self._modes))]
            self._product = self._layout.allocate(max(len(it.indices) for it in self._modes))
        self._factors = [factor for factor, _ in starts]
        self._grams = [team.reduce(gram) for _, gram in starts]
        self._weights = np.ones(self._layout.rank)
        for mode, gram in enumerate(self._grams):  # changes no result, but keeps float32 in range
            self._divide(mode, column_norms(gram))

    def _first_factor(self, mode: int, start: int | Sequence[Array]) -> tuple[Array, Array]:
        """This rank's rows, and its term of the Gram matrix."""
        shared, team, rank = self._modes[mode], self._team, self._layout.rank
        if mode == 0:  # it is solved for before anything reads it
            return self._layout.padded(np.zeros((len(shared.indices), 1))), np.eye(rank)
        if isinstance(start, int):
            rows = random_rows(start, mode, shared.indices, rank)
            counted = rows[: shared.owned]
        else:  # the rows of empty slices have no owner, but they count
            rows = start[mode].take(shared.indices, axis=0)
            counted = start[mode][team.rank :: team.size]
        return self._layout.padded(rows), gram_matrix(counted, self._threads)

    def improve(self, is_first: bool) -> float:
        """Solve for each factor in turn. Gives the fit."""
        overlaps = [self._solve(mode, is_first) for mode in range(len(self._modes))]
        overlap = float(self._team.reduce(np.array(overlaps[-1])))
        own_norm = abs(self._weights @ np.prod(self._grams, axis=0) @ self._weights)
        squared_error = self._squared_norm + own_norm - 2 * overlap
        return 1 - math.sqrt(max(squared_error, 0) / self._squared_norm)

    def _solve(self, mode: int, is_first: bool) -> float:
        """Gives this rank's term of the inner product of the tensor and the new model."""
        layout, threads, team = self._layout, self._threads, self._team
        shared, factor = self._modes[mode], self._factors[mode]
        product = self._product[: len(factor)]
        self._entries.mttkrp(self._factors, mode, product, layout, threads)
        shared.add_up(product[:, : layout.rank])

        others = [gram for number, gram in enumerate(self._grams) if number != mode]
        normal = self._in_range(math.prod(others, start=np.ones_like(self._grams[mode])))
        root = inverse_root(normal, float(np.finfo(factor.dtype).eps))
        measures = solve_rows(product[: shared.owned], root, factor, layout, threads)
        gram = self._grams[mode] = self._in_range(team.reduce(measures.gram))

        peaks = team.reduce(measures.peaks, "max")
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
