"""`tk.LanguageModel`."""

from __future__ import annotations

import os
from importlib.util import find_spec

from tensorkiln.driver.options import (
    checked_options,
    checked_progress,
    require_choice,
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
from tensorkiln.language.sequence import Sequence
from tensorkiln.language.sources import open_model
from tensorkiln.language.vocabulary import Vocabulary
from tensorkiln.runtime.protocol import Progress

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

    @property
    def context(self) -> int:
        """How many tokens a sequence may hold."""
        return self._context

    def sequence(self) -> Sequence:
        """An empty sequence of tokens, with a KV cache of its own."""
        return Sequence(self._decoder, self._context)

    @property
    def _vocabulary(self) -> Vocabulary:
        if isinstance(found := self._vocabulary_or_error, Error):
            raise type(found)(*found.args)
        return found


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise UnsupportedError(
            f"language models need {', '.join(missing)}: pip install 'tensorkiln[llm]'"
        )
