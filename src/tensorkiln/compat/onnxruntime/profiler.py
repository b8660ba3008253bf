"""The file that `enable_profiling` promises: when a session was made, and each run's time."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from tensorkiln.formats.output_files import replacing

Result = TypeVar("Result")

_MAX_EVENTS = 10**6  # as in ONNX Runtime


class Profiler:
    """It writes Chrome's trace event format. `Program.profile` times single kernels."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._clock_start = time.time_ns(), time.perf_counter_ns()
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")[:-3]
        self._name = f"{prefix}_{stamp}.json"
        self._path = Path(self._name).absolute()  # the working folder may change
        self._events: list[dict[str, object]] | None = []

    def timed(self, name: str, work: Callable[..., Result], *arguments: Any) -> Result:
        start = time.perf_counter_ns()
        try:
            return work(*arguments)
        finally:
            self._record(name, start, time.perf_counter_ns())

    def end(self) -> str:
        """Writes the file and gives its name; or gives "" if it has done so before."""
        events, self._events = self._events, None
        if events is None:
            return ""
        with replacing(self._path) as file:
            file.write(("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n").encode())
        return self._name

    def _record(self, name: str, start: int, end: int) -> None:
        if (events := self._events) is not None and len(events) < _MAX_EVENTS:
            who = {"pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"ts": (start - self._clock_start) // 1000, "dur": (end - start) // 1000}
            events.append({"cat": "Session", "name": name, "ph": "X", **who, **when, "args": {}})
