"""The process's one pool. Workers are Python threads, which sleep on a queue when idle."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import partial
from queue import SimpleQueue

from tensorkiln.backends.cpu.system import link
from tensorkiln.backends.cpu.threadpool.layout import POOL_WORDS, awake_word
from tensorkiln.runtime.frames import Driver
from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.runtime.threads import start_thread

_drivers: list[Driver] = []


def shared_interpreter(code: bytes) -> Driver:
    """Every program brings the driver's code, and the first one's serves them all."""
    if not _drivers:
        _drivers.append(_linked(code))
    return _drivers[0]


def _linked(code: bytes) -> Driver:
    library = link(code, ["drive", "serve"])
    _keep_forever(library)
    workers = _Workers(library["serve"])
    drive = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(library["drive"])
    return Driver(partial(drive, workers.pool), workers.wake)


def _keep_forever(item: object) -> None:
    """A worker may still be spinning while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


class _Workers:
    def __init__(self, serve: int) -> None:
        self._serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(serve)
        self._words = aligned_bytes(POOL_WORDS * 8).view("int64")
        _keep_forever(self._words)
        self.pool = ctypes.c_void_p(self._words.ctypes.data)
        self._alarms: dict[int, SimpleQueue[None]] = {}
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[:] = 0
        self._alarms.clear()

    def is_awake(self, number: int) -> bool:
        return bool(self._words[awake_word(number)])

    def wake(self, threads: int) -> int:
        """Gives how many of them cannot be started."""
        for number in range(1, threads):
            if not self.is_awake(number) and not self._wake(number):
                return threads - number
        return 0

    def _wake(self, number: int) -> bool:
        """A worker that is wrongly marked as asleep costs one alarm; as awake, all its work."""
        is_woken = False
        try:
            self._words[awake_word(number)] = 1
            if alarm := self._alarms.get(number):
                alarm.put(None)
            is_woken = alarm is not None or start_thread(partial(self._work, number))
        finally:
            if not is_woken:
                self._words[awake_word(number)] = 0
        return is_woken

    def _work(self, number: int) -> None:
        """A worker lists itself, so no number has two, which would share their scratch memory."""
        alarm: SimpleQueue[None] = SimpleQueue()
        if self._alarms.setdefault(number, alarm) is not alarm:
            self._alarms[number].put(None)
            return
        try:
            threading.current_thread().name = f"tensorkiln-{number}"
            while True:
                self._serve(self.pool, number)
                alarm.get()
        except MemoryError:
            del self._alarms[number]
            self._words[awake_word(number)] = 0
