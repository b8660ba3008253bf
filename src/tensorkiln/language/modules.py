"""What an architecture is written with: named weights, and attention over the KV cache.

Activations are `[tokens, width]`, or `[tokens, heads, head size]`, and always float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import FormatError
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer
from tensorkiln.graph import Symbol, TensorType, sizes
from tensorkiln.language.checkpoint import Checkpoint
from tensorkiln.language.config import Config
from tensorkiln.language.options import Tensor
from tensorkiln.language.rotations import frequencies
from tensorkiln.language.weights import BLOCK, Weight, Weights
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.quantization import RoundToBytes
from tensorkiln.tensor.dtypes import DType


class Step:
    """The state of one trace. Each use of `cached` adds an input, and a result in `caches`."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, ids: Tensor, start: Tensor
    ) -> None:
        self.config = config = checkpoint.config
        self.weights, self._scope = weights, Scope.active()
        self._divisors = checkpoint.rope_divisors
        self.positions, self.length = start + ops.arange(ids.shape[0]), start + ids.shape[0]
        self.caches: list[Tensor] = []
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise FormatError(f"its {self.heads} heads cannot share {self.kv_heads} heads of keys")

    @cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """The cosines and the signed sines, as `[tokens, 1, 2, head size / 2]`."""
        rates = frequencies(self.config, self.head_size, self._divisors)
        angles = self.positions.astype(np.float32)[:, None, None, None] * np.stack([-rates, rates])
        return ops.cos(angles), ops.sin(angles)

    def cached(self, keys: Tensor, values: Tensor) -> Tensor:
        """All the keys and values so far, as `[2, heads, capacity, head size]`."""
        dtype = DType.float16 if self.weights.are_quantized else DType.float32
        heads, size = sizes.fixed(keys.value.shape[1:])
        type = TensorType(dtype, (2, heads, Symbol("capacity"), size))
        cache = Tracer(self._scope.graph.add_input(f"cache {len(self.caches)}", type), self._scope)
        for half, rows in enumerate((keys, values)):
            place = np.int64(half), ops.arange(heads), self.positions[:, None]
            cache = ops.apply(Put(distinct=True), cache, rows.astype(dtype.numpy), *place)
        self.caches.append(cache)
        return cache


@dataclass(frozen=True)
class Module:
    """A model, or its layer of this `number`. Names are relative to it, as in transformers."""

    _step: Step
    _prefix: str = "model."
    number: int | None = None

    @property
    def config(self) -> Config:
        return self._step.config

    @property
    def layers(self) -> Iterator[Module]:
        for number in range(self.config.count("num_hidden_layers")):
            yield replace(self, _prefix=f"{self._prefix}layers.{number}.", number=number)

    def tensor(self, name: str) -> Tensor:
        return self._step.weights.get(self._prefix + name).values

    def embed(self, ids: Tensor) -> Tensor:
        return self._table(self._step.weights.embedding).values[ids]

    def head(self, x: Tensor) -> Tensor:
        """The logits of the last token."""
        return _product(_last(x), self._table(self._step.weights.head))[0]

    def linear(
        self, name: str, x: Tensor, bias: bool | None = None, width: int | None = None
    ) -> Tensor:
        """`x @ weight.T`, plus any bias. The file must agree with `bias` and `width`, if given."""
        weights, name = self._step.weights, self._prefix + name
        y = _product(x, weights.get(f"{name}.weight", width, x.shape[-1]))
        if bias or (bias is None and f"{name}.bias" in weights):
            y += weights.get(f"{name}.bias", y.shape[-1]).values
        return y

    def norm(self, name: str, x: Tensor) -> Tensor:
        """RMS normalisation of the last axis."""
        scale = self._step.weights.get(f"{self._prefix}{name}.weight", x.shape[-1]).values
        return ops.rms_norm(x, scale, epsilon=self.config.number("rms_norm_eps", 1e-6))

    def project(self, x: Tensor, bias: bool | None = None) -> list[Tensor]:
        """The queries, keys and values, split into heads."""
        step = self._step
        counts = {"q": step.heads, "k": step.kv_heads, "v": step.kv_heads}
        projections = []
        for name, heads in counts.items():
            y = self.linear(f"self_attn.{name}_proj", x, bias, heads * step.head_size)
            projections.append(y.reshape(x.shape[0], heads, step.head_size))
        return projections

    def rotate(self, x: Tensor) -> Tensor:
        """RoPE: each element of a head's first half turns with its partner in the second."""
        cosines, sines = self._step.rotation
        halves = x.reshape(*x.shape[:2], 2, x.shape[2] // 2)
        return (halves * cosines + halves[:, :, ::-1] * sines).reshape(x.shape)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, scale: float | None = None
    ) -> Tensor:
        """Causal attention of the `needed` tokens, with its heads joined. It caches `k` and `v`."""
        step, q = self._step, self.needed(q)
        cache = step.cached(k, v)
        operands = q.swapaxes(0, 1)[None], cache[:1], cache[1:]
        y = ops.attention(*operands, causal=True, length=step.length, window=window, scale=scale)
        return y[0].swapaxes(0, 1).reshape(q.shape[0], q.shape[1] * q.shape[2])

    def needed(self, x: Tensor) -> Tensor:
        """The rows that later layers need: all, but after the last attention only the last."""
        return _last(x) if self.number == self.config.count("num_hidden_layers") - 1 else x

    def _table(self, name: str) -> Weight:
        rows = self.config.count("vocab_size") if "vocab_size" in self.config else None
        return self._step.weights.get(name, rows, self._step.width)


def _last(x: Tensor) -> Tensor:
    return x[-1][None]


def _product(x: Tensor, matrix: Weight) -> Tensor:
    return (ops.apply(RoundToBytes(BLOCK), x) if matrix.is_quantized else x) @ matrix.values.T
