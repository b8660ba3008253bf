"""The tokens that a model has been fed, and their KV cache."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkiln.driver.options import whole_number
from tensorkiln.errors import InputError, LimitError, OptionError, out_of_memory
from tensorkiln.language.decoder import Decoder
from tensorkiln.runtime.storage import allocate_block
from tensorkiln.tensor.dtypes import Array

CHUNK = 512  # tokens in one step, which bounds its scratch memory
_PAGE = 256  # the cache grows by multiples of this many tokens


class Sequence:
    """Made by `LanguageModel.sequence`. Sequences share nothing, so each thread may use one."""

    def __init__(self, decoder: Decoder, context: int) -> None:
        self._decoder, self._context = decoder, context
        self._cache = decoder.empty_cache()
        self._length = self._capacity = 0

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Sequence of {self._length} tokens>"

    def __copy__(self) -> Sequence:
        """Python's own copy would share the cache."""
        twin = Sequence(self._decoder, self._context)
        if self._length:
            twin._cache, twin._length = list(self._cache), self._length
            twin._grow(self._length)
        return twin

    def __deepcopy__(self, memo: object) -> Sequence:
        return self.__copy__()

    def feed(self, ids: Iterable[int]) -> Array:
        """Append these tokens, and give the logits of the token that follows them.

        If this fails or is interrupted, the sequence stays as it was.
        """
        tokens, start = checked_ids(ids, self._decoder.vocabulary_size), self._length
        if not tokens:
            raise InputError("feed needs at least one token")
        end = start + len(tokens)
        if end > self._context:
            raise LimitError(f"{end} tokens do not fit in the context of {self._context}")
        try:
            if end > self._capacity:
                self._grow(end)
            for done in range(0, len(tokens), CHUNK):
                chunk = np.array(tokens[done : done + CHUNK], np.int64)
                logits = self._decoder.step(chunk, start + done, self._cache)
        except MemoryError as error:
            raise out_of_memory(error) from None
        self._length = end
        return logits

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        if (kept := whole_number("length", length, 0, self._length)) is None:
            raise OptionError("rewind needs the number of tokens to keep")
        self._length = kept

    def _grow(self, needed: int) -> None:
        """One array at a time, so that the cache is never in memory twice."""
        wanted = max(needed, self._capacity * 3 // 2)
        capacity = min(wanted + -wanted % _PAGE, self._context)
        self._capacity = 0  # if this is cut short, the arrays differ and must all grow again
        for number, old in enumerate(self._cache):
            shape = (*old.shape[:-2], capacity, old.shape[-1])
            new = allocate_block(math.prod(shape) * old.itemsize).view(old.dtype).reshape(shape)
            new[..., : self._length, :] = old[..., : self._length, :]
            self._cache[number] = new
        self._capacity = capacity


def checked_ids(ids: Iterable[Any], vocabulary_size: int) -> list[int]:
    given: object = None
    if not isinstance(ids, str | bytes):
        with suppress(TypeError):
            given = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    if not isinstance(given, list):
        raise InputError(f"expected a list of token ids, not {reprlib.repr(ids)}")
    for token in given:
        is_integer = type(token) is int or isinstance(token, np.integer)
        if not (is_integer and 0 <= token < vocabulary_size):
            rule = f"a token id is a whole number from 0 to {vocabulary_size - 1}"
            raise InputError(f"{rule}, not {reprlib.repr(token)}")
    return list(map(int, given))
