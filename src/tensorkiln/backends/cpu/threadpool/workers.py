"""The host's side of the pool. Workers are Python threads, which sleep on a queue when idle."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from tensorkiln.backends.cpu.system import link
from tensorkiln.backends.cpu.threadpool.layout import POOL_WORDS, RESUME, WORK, awake_word
from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.runtime.threads import start_thread


class Interpreter(NamedTuple):
    """The native interpreter, linked into this process. `resume` takes the registers' address."""

    resume: Callable[[ctypes.c_void_p], int]
    pool: ThreadPool


_linked: list[Interpreter] = []


def shared_interpreter(code: bytes) -> Interpreter:
    """Every program carries the interpreter's object code. The first to be linked serves all."""
    if not _linked:
        library = link(code, [RESUME, WORK])
        _keep_forever(library)
        resume = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library[RESUME])
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library[WORK])
        _linked.append(Interpreter(resume, ThreadPool(work)))
    return _linked[0]


def _keep_forever(item: object) -> None:
    """A worker may still be spinning while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


class ThreadPool:
    def __init__(self, worker_loop: Callable[[int, int], None]) -> None:
        self._worker_loop = worker_loop
        self._words = aligned_bytes(POOL_WORDS * 8).view("int64")
        _keep_forever(self._words)
        self.address: int = self._words.ctypes.data
        self._wakeups: dict[int, SimpleQueue[None]] = {}
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[:] = 0
        self._wakeups.clear()

    def is_awake(self, number: int) -> bool:
        return bool(self._words[awake_word(number)])

    def wake(self, threads: int) -> int:
        """Wake or start workers 1 to `threads - 1`. Returns how many could not be started."""
        for number in range(1, threads):
            if not self.is_awake(number) and not self._wake(number):
                return threads - number
        return 0

    def _wake(self, number: int) -> bool:
        """If interrupted, leave it marked asleep: one wrongly marked awake is never woken."""
        is_woken = False
        try:
            self._words[awake_word(number)] = 1
            if wakeup := self._wakeups.get(number):
                wakeup.put(None)
            is_woken = wakeup is not None or start_thread(partial(self._work, number))
        finally:
            if not is_woken:
                self._words[awake_word(number)] = 0
        return is_woken

    def _work(self, number: int) -> None:
        """Workers register themselves, so that no two get one number and one scratch area."""
        wakeup: SimpleQueue[None] = SimpleQueue()
        if self._wakeups.setdefault(number, wakeup) is not wakeup:
            self._wakeups[number].put(None)
            return
        try:
            threading.current_thread().name = f"tensorkiln-{number}"
            while True:
                self._worker_loop(self.address, number)
                wakeup.get()
        except MemoryError:
            del self._wakeups[number]
            self._words[awake_word(number)] = 0
