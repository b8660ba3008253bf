"""The strings of a run. Native code sees only their handles, which `schedule.interning` defines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.tensor.dtypes import Array


class StringTable:
    """The program's own strings, followed by those that the current run has added."""

    def __init__(self, own: Sequence[str]) -> None:
        self._own = len(own)
        self._strings = list(own)
        self._handles = {text: handle for handle, text in enumerate(own)}

    def encode(self, strings: Array) -> Array:
        texts, handles = strings.ravel().tolist(), self._handles
        for text in dict.fromkeys(texts):
            if text not in handles:
                handles[text] = len(self._strings)
                self._strings.append(text)
        numbers = np.fromiter(map(handles.__getitem__, texts), np.int64, len(texts))
        return numbers.reshape(strings.shape)

    def decode(self, handles: Array) -> Array:
        texts = map(self._strings.__getitem__, handles.ravel().tolist())
        return np.fromiter(texts, object, handles.size).reshape(handles.shape)

    def forget_run(self) -> None:
        for text in self._strings[self._own :]:
            del self._handles[text]
        del self._strings[self._own :]
