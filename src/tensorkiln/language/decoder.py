"""The compiled step of a language model, whichever kind of file it came from."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tensorkiln.errors import Error
from tensorkiln.language.vocabulary import Vocabulary
from tensorkiln.tensor.dtypes import Array


class Decoder(Protocol):
    """It holds no state, so sequences and threads share it."""

    @property
    def context(self) -> int:
        """How many tokens the model can attend to."""

    @property
    def vocabulary_size(self) -> int:
        """Token ids are below this, and each has a logit."""

    def empty_cache(self) -> list[Array]:
        """The arrays of a KV cache, as `[..., capacity, width]` with a capacity of 0."""

    def step(self, ids: Array, start: int, cache: list[Array]) -> Array:
        """Feed `ids`, a dense vector of int64, at the positions from `start`.

        The cache has room for them, and its rows from `start` on hold anything. Their rows are
        written in place, and those before are left alone, even if the step fails. Gives the last
        token's logits, as a new vector of float32.
        """


class OpenedModel(NamedTuple):
    """A model without a usable tokenizer still takes ids. Its `vocabulary` is then the reason."""

    decoder: Decoder
    vocabulary: Vocabulary | Error
