"""What `generate` and `chat` share: their options, and showing a model's answer."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import tensorkiln as tk
from tensorkiln.cli.terminal import echo, echo_message, echo_stream, progress_bar
from tensorkiln.formats.readers import file_errors

if TYPE_CHECKING:
    from tensorkiln.language.generation import Generation, Report

Model = Annotated[
    str,
    typer.Argument(
        help="A GGUF file, a folder, or a name on the Hugging Face hub.", show_default=False
    ),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")]
MaxTokens = Annotated[
    int | None, typer.Option(metavar="N", help="By default, an answer may fill the context.")
]
Temperature = Annotated[
    float | None,
    typer.Option(
        metavar="T",
        help="0 takes the likeliest token. By default the model's own; else 0, or 0.8 with "
        "--top-k, --top-p or --seed.",
    ),
]
TopK = Annotated[
    int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens; 0 is all.")
]
TopP = Annotated[
    float | None, typer.Option(metavar="P", help="Sample from the likeliest that have this share.")
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Make sampling repeatable.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. May be repeated.")
]
Weights = Annotated[
    str | None, typer.Option(metavar="q8|q4", help="Quantise weights that are stored as floats.")
]
Context = Annotated[
    int | None, typer.Option(metavar="N", help="The most tokens to hold; by default, the model's.")
]


class Arguments(NamedTuple):
    """The arguments of `LanguageModel.generate` that follow the prompt."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: list[str]

    def checked(self) -> Arguments:
        """So that a slip is reported before a download or a compile."""
        from tensorkiln.language.settings import checked_settings

        checked_settings(*self)
        return self


class Answer(NamedTuple):
    text: str
    was_interrupted: bool


def open_model(
    source: str, threads: int | None, context: int | None, weights: str | None
) -> tk.LanguageModel:
    def report(activity: str, done: int, total: int) -> None:
        progress(activity if activity.startswith("downloading") else "compiling", done, total)

    with progress_bar(logs=True) as progress:
        return tk.LanguageModel(source, threads, context, weights, progress=report)


def first_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def piped_lines() -> Iterator[str]:
    """The lines of standard input, each with its end."""
    if sys.stdin is None:
        raise tk.FormatError("standard input is closed")
    with (
        file_errors("standard input", UnicodeDecodeError),
        open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as file,
    ):
        yield from file


def show_answer(generation: Generation, context: int) -> Answer:
    """Stream it to standard output until it ends or Ctrl-C is pressed, and report its speed."""
    pieces: list[str] = []

    def recorded() -> Iterator[str]:
        for piece in generation:
            pieces.append(piece)
            yield piece

    was_interrupted = False
    try:
        with closing(generation):
            echo_stream(recorded())
    except KeyboardInterrupt:
        was_interrupted = True
    if generation.finish_reason == "context":
        echo_message("notice", f"the answer is cut short: the context of {context} tokens is full")
    echo(_speeds(generation.report), stderr=True, style="dim")
    return Answer("".join(pieces), was_interrupted)


def _speeds(report: Report) -> str:
    def speed(count: int, timed: int, seconds: float) -> str:
        rate = f", {timed / seconds:,.1f} tokens/s" if timed else ""
        return f"{count:,} token{'s' * (count != 1)}{rate}"

    prompt = speed(report.prompt_tokens, report.prompt_tokens, report.prompt_seconds)
    return (
        f"prompt: {prompt}; generation: {speed(len(report.ids), report.steps, report.step_seconds)}"
    )
