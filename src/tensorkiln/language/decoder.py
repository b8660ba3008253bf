"""The compiled step of a language model, whichever kind of file it came from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln.driver.variants import Variant
from tensorkiln.errors import Error
from tensorkiln.graph import sizes
from tensorkiln.language.vocabulary import Vocabulary
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.tensor.dtypes import Array


class Decoder:
    """The program of a `step_graph`. It holds no state, so sequences and threads share it."""

    def __init__(self, variant: Variant, context: int, vocabulary_size: int) -> None:
        self.runner = variant.runner
        self.context = context  # how many tokens the model can attend to
        self.vocabulary_size = vocabulary_size  # token ids are below this, and each has a logit
        _, _, *self._cache_types = variant.signature.inputs.values()

    def empty_cache(self) -> list[Array]:
        """The arrays of a KV cache, as `[..., capacity, width]` with a capacity of 0."""
        return [
            np.empty(sizes.fixed((*it.shape[:-2], 0, it.shape[-1])), it.dtype.numpy)
            for it in self._cache_types
        ]

    def step(self, ids: Array, start: int, cache: list[Array]) -> Array:
        """Feed `ids`, a dense vector of int64, at the positions from `start`.

        The cache has room for them, and its rows from `start` on hold anything. Their rows are
        written in place, and those before are left alone, even if the step fails. Gives the last
        token's logits, as a new vector of float32.
        """
        return self.runner.run([ids, np.array(start, np.int64), *cache], NEVER)[0]


class OpenedModel(NamedTuple):
    """A model without a usable tokenizer still takes ids. Its `vocabulary` is then the reason."""

    decoder: Decoder
    vocabulary: Vocabulary | Error
