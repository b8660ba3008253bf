"""Moving memory on a second core, while Python compiles on the first."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tensorkiln.runtime.threads import start_thread

_WORTH_HANDING_OVER = 2**19  # bytes


class Background:
    """Jobs that are all done once `finish` returns, or a `with` ends well.

    A job should be one long call that releases the GIL, and must be safe to run again. If the other
    thread fails at one, cannot start, or is lost in a fork, the caller runs it.
    """

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._unfinished: set[Callable[[], object]] = set()
        self._has_thread, self._process = threading.Lock(), os.getpid()

    def __enter__(self) -> Background:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            self._waiting.clear()
        else:
            self.finish()

    def add(self, job: Callable[[], object], nbytes: int) -> None:
        if nbytes < _WORTH_HANDING_OVER:
            job()
            return
        self._unfinished.add(job)
        self._waiting.append(job)
        if self._has_thread.acquire(blocking=False) and not start_thread(self._work):
            self._has_thread.release()

    def finish(self) -> None:
        """The caller takes its share of what is left."""
        self._run_waiting()
        if self._process == os.getpid():
            with self._has_thread:
                pass
        while self._unfinished:
            self._unfinished.pop()()

    def _work(self) -> None:
        try:
            self._run_waiting()
        finally:
            self._has_thread.release()

    def _run_waiting(self) -> None:
        with suppress(Exception):  # the queue is empty, or `finish` will raise this error again
            while True:
                job = self._waiting.popleft()
                job()
                self._unfinished.remove(job)
