"""Choosing the next token from logits.

Nothing is sorted: a token outside the nucleus is rejected together with all that are no likelier,
which keeps the distribution exact. The passes over the vocabulary are compiled, because a step of
the model leaves NumPy's code out of the caches, and its calls take 8% of a small model's time.
"""

from __future__ import annotations

import math
from functools import cache
from numbers import Real
from random import Random
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.options import CompileOptions, require_amount, whole_number
from tensorkiln.driver.sources import Source, UnstorableModel
from tensorkiln.errors import OptionError, RunError
from tensorkiln.graph import Graph
from tensorkiln.tensor.dtypes import Array

_TEMPERATURE = 0.8  # for a caller who asks for sampling, if the model recommends none
_BLOCK = 128  # tokens; the usual vocabularies are whole blocks
_ONLY_DRAWN = frozenset({0})  # of the outputs of `draw`
_COLDEST, _HOTTEST = 1e-30, 1e30  # within these, float32 can scale the logits


class Sampling(NamedTuple):
    """Settings that are applied in this order. None stands for one that was not given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def checked(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling:
        if temperature is not None:
            require_amount("temperature", temperature)
            temperature = float(temperature)
        if top_p is not None:
            if not isinstance(top_p, Real) or not 0 <= top_p <= 1:
                raise OptionError(f"top_p must be a number from 0 to 1, not {top_p!r}")
            top_p = float(top_p)
        return cls(temperature, whole_number("top_k", top_k, 0, 2**63 - 1), top_p)


class Sampler:
    """Of tokens that tie, `top_k` keeps the first, and `top_p` all or none."""

    def __init__(self, given: Sampling, recommended: Sampling, seed: int | None) -> None:
        temperature, top_k, top_p = (
            default if setting is None else setting
            for setting, default in zip(given, recommended, strict=True)
        )
        if temperature is None:
            temperature = 0 if seed is None and given == Sampling() else _TEMPERATURE
        self._scale = 1 / min(max(temperature, _COLDEST), _HOTTEST)
        self._top_k = int(top_k or 0)
        self._top_p = 1 if top_p is None else top_p
        self._uniform = Random(seed).random
        self._draw = None if temperature < _COLDEST else _compiled("draw")
        self._top = _compiled("top") if self._draw and top_k else None

    def __call__(self, logits: Array) -> int:
        if self._draw is None:
            best = int(logits.argmax())  # or the first NaN
            _require_finite(logits.item(best))
            return best
        if self._top is None or self._top_k >= len(logits):
            return self._from_nucleus(self._draw, _in_blocks(logits))
        tokens, logits = self._top.run([_in_blocks(logits), np.empty(self._top_k, np.uint8)])
        return int(tokens.item(self._from_nucleus(self._draw, logits)))

    def _from_nucleus(self, draw: NativeRunner, logits: Array) -> int:
        floor, nucleus, wanted = -math.inf, None, _ONLY_DRAWN if self._top_p == 1 else None
        while True:
            settings = np.array([self._scale, floor, self._uniform(), self._uniform()])
            drawn, likelier = draw.run([logits, settings], wanted=wanted)
            token, total, peak = drawn.tolist()
            _require_finite(peak)
            nucleus = self._top_p * total if nucleus is None else nucleus
            if self._top_p == 1 or likelier.item() < nucleus or likelier.item() == 0:
                return int(token)
            floor = logits.item(int(token))


def _in_blocks(logits: Array) -> Array:
    if missing := -len(logits) % _BLOCK:
        logits = np.concatenate([logits, np.full(missing, -np.inf, np.float32)])
    return logits.reshape(-1, _BLOCK)


def _require_finite(peak: float) -> None:
    if not math.isfinite(peak):
        raise RunError(f"the model gave {peak} as a logit; its weights may be damaged")


@cache
def _compiled(name: str) -> NativeRunner:
    variant = compile_source(_SamplingSource(name), CompileOptions(threads=1)).default
    assert variant is not None
    assert isinstance(variant.runner, NativeRunner)
    return variant.runner


class _SamplingSource(Source):
    """The cache knows it by name, so that a warm start traces nothing."""

    def __init__(self, name: str) -> None:
        self._name, self.retained = name, UnstorableModel(Graph(name))

    def digest(self) -> bytes:
        return f"sampling: {self._name}".encode()

    def graph(self) -> Graph:
        from tensorkiln.language.sampling_graphs import sampling_graph  # it imports the operators

        return sampling_graph(self._name, _BLOCK)
