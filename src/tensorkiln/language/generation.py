"""The loop that turns a prompt into a stream of text."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from tensorkiln.language.decoder import Decoder
from tensorkiln.language.prompts import Prompt, PromptEncoder
from tensorkiln.language.sampling import Sampler, Sampling
from tensorkiln.language.sequence import Sequence
from tensorkiln.language.settings import Settings
from tensorkiln.language.stops import StopFilter
from tensorkiln.language.tokenizer import TextStream, Tokenizer
from tensorkiln.tensor.dtypes import Array


@dataclass
class Report:
    """What a generation has done so far."""

    ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int = 0  # those that were not in the cache
    prompt_seconds: float = 0
    steps: int = 0
    step_seconds: float = 0


class Generation(Iterator[str]):
    """The text that a model writes, piece by piece. Made by `LanguageModel.generate`."""

    def __init__(self, pieces: Generator[str, None, None], report: Report) -> None:
        self._pieces, self.report = pieces, report

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop early, and leave the KV cache to the next call."""
        self._pieces.close()

    @property
    def ids(self) -> list[int]:
        """The tokens so far, without the prompt and the end token."""
        return list(self.report.ids)

    @property
    def finish_reason(self) -> str | None:
        """Why the text ended: "end", "stop", "max_tokens" or "context". None until it has."""
        return self.report.finish_reason


class _Conversation:
    """A sequence that remembers its tokens, so that it is fed only those that are new."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._ids: list[int] = []  # after an interrupted step, more than the sequence has
        self._last_prompt: tuple[list[int], Array] | None = None

    def start(self, prompt: list[int]) -> tuple[Array, int]:
        """The logits that follow the prompt, and how many tokens were fed to get them."""
        # Feeding its last token again might round differently, and so change a seeded answer.
        if self._last_prompt and self._last_prompt[0] == prompt:
            self._sequence.rewind(len(prompt))
            self._ids = list(prompt)
            return self._last_prompt[1], 0
        most = min(len(self._sequence), len(prompt) - 1)
        shared = next((it for it in range(most) if self._ids[it] != prompt[it]), most)
        self._last_prompt = None
        self._sequence.rewind(shared)
        self._ids = list(prompt)
        logits = self._sequence.feed(prompt[shared:])
        self._last_prompt = prompt, logits.copy()
        return logits, len(prompt) - shared

    def step(self, token: int) -> Array:
        self._ids.append(token)
        return self._sequence.feed([token])


class Writer:
    """Each running generation has a KV cache to itself. The last to end leaves it to the next."""

    def __init__(self, decoder: Decoder, context: int, tokenizer: Tokenizer) -> None:
        self._decoder, self._context, self._tokenizer = decoder, context, tokenizer
        self._prompts = PromptEncoder(tokenizer, decoder.vocabulary_size, context)
        self._idle: deque[_Conversation] = deque(maxlen=1)

    def write(self, prompt: Prompt, uses_template: bool, settings: Settings) -> Generation:
        """The prompt is checked now, though nothing runs until the first piece is asked for."""
        recommended = Sampling(*self._tokenizer.vocabulary.sampling)
        sampler = Sampler(settings.sampling, recommended, settings.seed)
        stops, report = StopFilter(settings.stops), Report()
        ids, continues_text = self._prompts.encode(prompt, uses_template)
        tokens = self._tokens(ids, settings.max_tokens, sampler, report)
        text = TextStream(self._tokenizer, continues_text)
        return Generation(_pieces(tokens, text, stops, report), report)

    def _tokens(
        self, prompt: list[int], max_tokens: int | None, sampler: Sampler, report: Report
    ) -> Generator[int, None, None]:
        ids, end_ids = report.ids, self._tokenizer.vocabulary.end_ids
        with self._conversation() as conversation:
            while len(ids) not in (max_tokens, self._context - len(prompt)):
                started = perf_counter()
                if ids:
                    token = sampler(conversation.step(ids[-1]))
                    report.step_seconds += perf_counter() - started
                    report.steps += 1
                else:
                    logits, report.prompt_tokens = conversation.start(prompt)
                    report.prompt_seconds = perf_counter() - started
                    token = sampler(logits)
                if token in end_ids:
                    report.finish_reason = "end"
                    return
                ids.append(token)
                yield token
        report.finish_reason = "max_tokens" if len(ids) == max_tokens else "context"

    @contextmanager
    def _conversation(self) -> Iterator[_Conversation]:
        try:
            conversation = self._idle.pop()
        except IndexError:
            conversation = _Conversation(Sequence(self._decoder, self._context))
        try:
            yield conversation
        finally:
            self._idle.append(conversation)


def _pieces(
    tokens: Generator[int, None, None], text: TextStream, stops: StopFilter, report: Report
) -> Generator[str, None, None]:
    with closing(tokens):
        for token in tokens:
            piece = stops.add(text.add(token))
            if stops.has_stopped:
                break
            if piece:
                yield piece
        else:
            piece = stops.add(text.finish(), is_last=True)
    if stops.has_stopped:
        report.finish_reason = "stop"
    if piece:
        yield piece
