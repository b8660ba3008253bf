"""`tk.LanguageModel`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tensorkiln.driver.options import (
    checked_options,
    checked_progress,
    require_choice,
    require_flags,
    whole_number,
)
from tensorkiln.errors import (
    Error,
    OptionError,
    OptionLimitError,
    UnsupportedError,
    translate_exhaustion,
)
from tensorkiln.language.options import QUANTIZATIONS, Architecture, LoadOptions
from tensorkiln.language.sequence import Sequence, checked_ids
from tensorkiln.language.settings import checked_settings
from tensorkiln.language.sources import open_model
from tensorkiln.runtime.protocol import Progress

if TYPE_CHECKING:
    from tensorkiln.language.generation import Generation, Writer
    from tensorkiln.language.prompts import Prompt
    from tensorkiln.language.tokenizer import Tokenizer

_EXTRA = ("gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers")


class LanguageModel:
    """A compiled language model, with its tokenizer.

    Args:
        source: A GGUF file, a folder, or a name on the Hugging Face hub.
        threads: How many threads a step may use; by default, all that the process may.
        context: How many tokens a sequence may hold; by default, all that the model can.
        weights: "q8" or "q4" quantises weights that are stored as floats.
        progress: Called with an activity, its parts done and all its parts, during a download
            or a first compile.
        architecture: A function to use in place of the one that the model's files name.
    """

    @translate_exhaustion()
    def __init__(
        self,
        source: str | os.PathLike[str],
        threads: int | None = None,
        context: int | None = None,
        weights: str | None = None,
        *,
        progress: Progress | None = None,
        architecture: Architecture | None = None,
    ) -> None:
        _require_extra()
        compile = checked_options("cpu", threads, "fp32", cache=True)
        context = whole_number("context", context, 1, 2**31 - 1)
        if weights is not None:
            require_choice("weights", weights, QUANTIZATIONS)
        if architecture is not None and not callable(architecture):
            raise OptionError(f"architecture must be a function, not {architecture!r}")
        options = LoadOptions(compile, checked_progress(progress), weights, architecture)
        self._decoder, self._vocabulary_or_error = open_model(source, options)
        self._context = context or self._decoder.context
        if self._context > self._decoder.context:
            most = self._decoder.context
            raise OptionLimitError(f"context cannot be {context}: the model's own is {most}")

    def __getstate__(self) -> dict[str, object]:
        """The tokenizer and the last answer's KV cache are made again when they are needed."""
        return {key: it for key, it in vars(self).items() if key not in ("_tokenizer", "_writer")}

    @property
    def context(self) -> int:
        """How many tokens a sequence may hold."""
        return self._context

    def sequence(self) -> Sequence:
        """An empty sequence of tokens, with a KV cache of its own."""
        return Sequence(self._decoder, self._context)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """The token ids of a text. No special token is added.

        One that is typed in the text, such as `<|im_end|>`, counts as text unless `special` is set.
        """
        require_flags(special=special)
        return self._tokenizer.encode_text(text, special)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these tokens. Special tokens have none, and broken UTF-8 becomes U+FFFD."""
        size = max(self._decoder.vocabulary_size, self._tokenizer.vocabulary.size)
        return self._tokenizer.decode(checked_ids(ids, size))

    def generate(
        self,
        prompt_or_messages: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        *,
        template: bool = True,
    ) -> Generation:
        """An iterator of the model's answer, in pieces of whole characters.

        Args:
            prompt_or_messages: A user's message; a list of dicts with a "role" and a "content";
                or token ids, which are fed as they are. A model that has no chat template
                continues a string.
            max_tokens: By default, the text goes on until it ends or the context is full.
            temperature: 0 takes the likeliest token. By default, what the model's files recommend;
                else 0, or 0.8 if `top_k`, `top_p` or `seed` is given.
            top_k: Sample from this many of the likeliest tokens; 0 is all. By default, the files'.
            top_p: Of those, from the likeliest that have this share. By default, the files'.
            seed: Makes sampling repeatable.
            stop: The text ends before the first of these strings.
            template: False continues a string, even if the model has a chat template.
        """
        require_flags(template=template)
        settings = checked_settings(max_tokens, temperature, top_k, top_p, seed, stop)
        return self._writer.write(prompt_or_messages, template, settings)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from tensorkiln.language.tokenizer import Tokenizer  # a caller of `feed` may not need it

        if isinstance(found := self._vocabulary_or_error, Error):
            raise type(found)(*found.args)
        return Tokenizer(found)

    @cached_property
    def _writer(self) -> Writer:
        from tensorkiln.language.generation import Writer

        return Writer(self._decoder, self._context, self._tokenizer)


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise UnsupportedError(
            f"language models need {', '.join(missing)}: pip install 'tensorkiln[llm]'"
        )
