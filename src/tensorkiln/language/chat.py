"""Messages as a prompt, by the model's chat template. A user's text stays text.

A special token in the rendered prompt may be the template's, or may have been typed, perhaps in
pieces that the template joined. To tell them apart, the brackets that special tokens are made of
are replaced in the messages by stand-ins. What is then still a special token is the template's.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.language.sandbox import Template
from tensorkiln.language.tokenizer import Marked, Tokenizer, any_of, require_text

Message: TypeAlias = Mapping[str, Any]

_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")
_STAND_INS = range(0x20000, 0x2A6D7)  # rare ideographs: they have no case, and print as they are


class ChatFormat:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source, self._template, self._tokenizer = source, Template(source), tokenizer
        special = tokenizer.vocabulary.special_tokens
        edges = {edge for token in special for edge in _edges(token)}
        self._firsts = sorted({edge[0] for edge in edges})
        # A template may look for ordinary tags in a message, as for </think>. They stay.
        tags = {tag for tag in _TAG.findall(source) if len(tokenizer.marked(tag)) == 1}
        tags = {tag for tag in tags if not any(tag in token for token in special)}
        self._brackets = re.compile(f"({any_of(tags)})|{any_of(edges)}")

    def prompt(self, messages: Iterable[object]) -> Marked:
        """The conversation so far, and the start of the model's turn."""
        plain = [_checked_message(number, message) for number, message in enumerate(messages)]
        stand_ins = self._stand_ins(plain)

        def disguise(match: re.Match[str]) -> str:
            return match[1] or stand_ins[match[0][0]] + match[0][1:]

        disguised = _with_strings(plain, lambda text: self._brackets.sub(disguise, text))
        parts = self._render(disguised)
        if disguised == plain:
            return parts
        for letter, stand_in in stand_ins.items():
            parts[::2] = [text.replace(stand_in, letter) for text in parts[::2]]
        if self._tokenizer.marked("".join(parts)) != parts:
            return parts
        # No special token was typed, so the template may as well see the real brackets.
        exact = self._render(plain)
        return exact if exact[1::2] == parts[1::2] else parts

    def _stand_ins(self, messages: list[dict[str, Any]]) -> dict[str, str]:
        taken = {*self._source, *json.dumps(messages, ensure_ascii=False)}
        free = (letter for letter in map(chr, _STAND_INS) if letter not in taken)
        stand_ins = dict(zip(self._firsts, free, strict=False))
        if len(stand_ins) < len(self._firsts):
            raise UnsupportedError("the messages have too many different characters")
        return stand_ins

    def _render(self, messages: list[dict[str, Any]]) -> Marked:
        variables = {
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **self._tokenizer.vocabulary.template_tokens,
        }
        return self._tokenizer.marked(self._template.render(variables))


def _edges(token: str) -> list[str]:
    """What to disguise of a token: its first and last punctuation marks, or else all of it."""
    marks = re.findall(r"[^\w\s]", token)
    return [marks[0], marks[-1]] if marks else [token]


def _checked_message(number: int, message: object) -> dict[str, Any]:
    name = f"message {number}"
    if not isinstance(message, Mapping):
        rule = f"{name} must be a dict with a role and a content"
        raise InputError(f"{rule}, not {reprlib.repr(message)}")
    try:
        given = _with_strings(
            {key: it for key, it in message.items() if it is not None}, str.__str__
        )
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    require_text(f"the role of {name}", given.get("role"))
    if isinstance(given.get("content"), list):  # most templates would print or skip a list
        given["content"] = "".join(_text_of_part(name, part) for part in given["content"])
    if "content" in given or "tool_calls" not in given:
        require_text(f"the content of {name}", given.get("content"))
    return dict(given)


def _text_of_part(name: str, part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise UnsupportedError(f"{name} has a part that is not text: {reprlib.repr(part)}")


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy as plain data, with every string changed. A template gets no object to call."""
    match value:
        case str():
            return change(value)
        case None | int() | float():
            return value
        case Mapping() if all(isinstance(key, str) for key in value):
            return {change(key): _with_strings(it, change) for key, it in value.items()}
        case list() | tuple():
            return [_with_strings(item, change) for item in value]
    raise InputError(f"a message can hold only what JSON can, not {reprlib.repr(value)}")
