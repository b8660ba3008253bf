"""`tensorkiln generate`: a language model's answer to one prompt."""

from __future__ import annotations

from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import answers, options


def generate(
    model: answers.Model,
    prompt: Annotated[str, typer.Argument(help="- is standard input.", show_default=False)],
    system: answers.System = None,
    template: Annotated[
        bool,
        typer.Option(
            show_default=False, help="Without its chat template, the model continues the prompt."
        ),
    ] = True,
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
    """Stream a language model's answer to a prompt."""
    arguments = answers.Arguments(max_tokens, temperature, top_k, top_p, seed, stop or []).checked()
    if system is not None and not template:
        raise tk.OptionError("--system needs the chat template, which --no-template leaves out")
    text = "".join(answers.piped_lines()) if prompt == "-" else prompt
    messages = [*answers.first_messages(system), {"role": "user", "content": text}]
    opened = answers.open_model(model, threads, context, weights)
    generation = opened.generate(
        text if system is None else messages, *arguments, template=template
    )
    if answers.show_answer(generation, opened.context).was_interrupted:
        raise typer.Exit(130)
