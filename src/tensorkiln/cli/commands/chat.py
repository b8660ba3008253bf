"""`tensorkiln chat`: a conversation with a language model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

import tensorkiln as tk
from tensorkiln.cli import answers, options
from tensorkiln.cli.terminal import echo, echo_message

_CLEAR = "/clear"


def chat(
    model: answers.Model,
    system: answers.System = None,
    max_tokens: answers.MaxTokens = None,
    temperature: answers.Temperature = None,
    top_k: answers.TopK = None,
    top_p: answers.TopP = None,
    seed: answers.Seed = None,
    stop: answers.Stop = None,
    weights: answers.Weights = None,
    context: answers.Context = None,
    threads: options.Threads = None,
) -> None:
    """Talk with a language model, a line for each message.

    Ctrl-C stops an answer. At the prompt, it or Ctrl-D ends the chat, and /clear starts a new one.
    """
    arguments = answers.Arguments(max_tokens, temperature, top_k, top_p, seed, stop or []).checked()
    opened = answers.open_model(model, threads, context, weights)
    start = answers.first_messages(system)
    opened.generate([*start, _message("user", "?")])  # a model that cannot chat is refused at once
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    messages, has_refused = start, False
    for line in _typed_lines() if is_typed else answers.piped_lines():
        if line.strip() == _CLEAR:
            messages = start
        elif line.strip():
            try:
                messages = _after_turn(opened, messages, line.removesuffix("\n"), arguments)
            except (tk.LimitError, tk.InputError) as error:
                advice = f"the message is left out and the chat is kept; {_CLEAR} starts a new one"
                echo_message("error", f"{error}\n  {advice}")
                has_refused = True
    if has_refused and not is_typed:
        raise typer.Exit(1)


def _after_turn(
    model: tk.LanguageModel, messages: list[dict[str, str]], line: str, arguments: answers.Arguments
) -> list[dict[str, str]]:
    """An answer that is cut short stays as far as it was shown."""
    asked = [*messages, _message("user", line)]
    answer = answers.show_answer(model.generate(asked, *arguments), model.context)
    if answer.was_interrupted and not answer.text:
        return messages
    return [*asked, _message("assistant", answer.text)]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and a history)
    echo(f"Ctrl-C stops an answer, Ctrl-D ends the chat, and {_CLEAR} starts anew.", stderr=True)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    echo("", stderr=True)
