"""The strings of a run. Native code sees only their handles, which `schedule.interning` defines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.tensor.dtypes import Array


class _Handles(dict[str, int]):
    """Numbers each new string as it is looked up, so that a tensor takes one pass."""

    def __init__(self, strings: list[str]) -> None:
        super().__init__({text: handle for handle, text in enumerate(strings)})
        self._strings = strings

    def __missing__(self, text: str) -> int:
        handle = self[text] = len(self._strings)
        self._strings.append(text)
        return handle


class StringTable:
    """The program's own strings, followed by those that the current run has added."""

    def __init__(self, own: Sequence[str]) -> None:
        self._own = np.array(own, object)
        self._strings = list(own)
        self._handles = _Handles(self._strings)

    def encode(self, strings: Array) -> Array:
        handles = map(self._handles.__getitem__, strings.ravel().tolist())
        return np.fromiter(handles, np.int64, strings.size).reshape(strings.shape)

    def decode(self, handles: Array) -> Array:
        if len(self._strings) == len(self._own):  # as with a classifier's labels
            return self._own[handles] if handles.ndim else self._own[handles[None]].reshape(())
        texts = map(self._strings.__getitem__, handles.ravel().tolist())
        return np.fromiter(texts, object, handles.size).reshape(handles.shape)

    def forget_run(self) -> None:
        while len(self._strings) > len(self._own):
            del self._handles[self._strings.pop()]
