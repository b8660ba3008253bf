"""What `generate` is given, as token ids."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.errors import InputError, LimitError, UnsupportedError
from tensorkiln.language.chat import ChatFormat, Message
from tensorkiln.language.sequence import checked_ids
from tensorkiln.language.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]


class EncodedPrompt(NamedTuple):
    ids: list[int]
    continues_text: bool  # so the next token keeps the space that it starts with


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int, context: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.vocabulary
        self._size, self._context = vocabulary_size, context

    def encode(self, prompt: Prompt, uses_template: bool) -> EncodedPrompt:
        if isinstance(prompt, str) and uses_template and self._vocabulary.template:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            ids = self._tokenizer.encode([prompt], self._context)
            return self._checked(self._with_start(ids), continues_text=bool(prompt))
        if not isinstance(prompt, list | tuple | np.ndarray) or not np.iterable(prompt):
            rule = "a prompt is a string, a list of messages or a list of token ids"
            raise InputError(f"{rule}, not {reprlib.repr(prompt)}")
        if not len(prompt) or isinstance(prompt[0], int | np.integer):
            ids = checked_ids(prompt, self._size)
            return self._checked(ids, continues_text=self._ends_in_text(ids))
        if not uses_template:
            raise InputError("template=False is for a string, not for messages")
        ids = self._tokenizer.encode(self._chat.prompt(prompt), self._context)
        return self._checked(self._with_start(ids) if self._vocabulary.starts_chats else ids, False)

    @cached_property
    def _chat(self) -> ChatFormat:
        if not self._vocabulary.template:
            raise UnsupportedError("the model has no chat template, so it can only continue a text")
        return ChatFormat(self._vocabulary.template, self._tokenizer)

    def _ends_in_text(self, ids: list[int]) -> bool:
        return bool(ids and self._tokenizer.spelling(ids[-1], False))

    def _with_start(self, ids: list[int]) -> list[int]:
        start = self._vocabulary.start_id
        return ids if start is None or ids[:1] == [start] else [start, *ids]

    def _checked(self, ids: list[int], continues_text: bool) -> EncodedPrompt:
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) >= self._context:
            raise LimitError(
                f"the prompt has {len(ids)} tokens, which leaves no room for an answer "
                f"in the context of {self._context}"
            )
        return EncodedPrompt(checked_ids(ids, self._size), continues_text)
