"""Ending a stream of text at a stop string."""

from __future__ import annotations

import re

from tensorkiln.language.tokenizer import any_of


class StopFilter:
    """Passes on the text before the first stop string. What may begin one is held back."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._starts = re.compile(any_of({it[0] for it in self._stops}))
        self._held = ""
        self.has_stopped = False

    def add(self, text: str, is_last: bool = False) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        for start in self._starts.finditer(text):
            rest = text[start.start() :]
            if any(map(rest.startswith, self._stops)):
                self.has_stopped = True
                return text[: start.start()]
            if not is_last and any(stop.startswith(rest) for stop in self._stops):
                self._held = rest
                return text[: start.start()]
        return text
