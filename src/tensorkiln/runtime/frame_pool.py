"""The frames that a program keeps between runs, and when their memory goes back to the system.

A run takes a frame, and puts it back only if it succeeds. An asynchronous exception can strike
anywhere and leave a frame inconsistent, so the frame of a failed run is dropped.

Nothing here takes a lock: each step is one operation on a list or a queue.
"""

from __future__ import annotations

import math
import os
import time
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tensorkiln.runtime.threads import start_thread

IDLE_SECONDS = 1.0  # after which memory that no run has needed is given back
SMALL_BYTES = 2**20  # a frame that holds no more is kept for good, and its runs read no clock


class PooledFrame(ABC):
    """The memory of one run at a time. `nbytes` is all that it holds."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.arena_bytes: int | None = None
        self.made_at = self.trimmed_at = time.monotonic()
        self.used_at = -math.inf

    @abstractmethod
    def trim(self) -> None:
        """Free each block of which the runs since the last trim have needed less than half."""


Frame = TypeVar("Frame", bound=PooledFrame)


class FramePool(Generic[Frame]):
    """A stack, so that surplus frames stay unused at the bottom, and are swept."""

    def __init__(self) -> None:
        self.idle: list[Frame] = []
        self._arena_bytes: int | None = None  # of the last large frame, which may be gone
        self._burst_ended_at = -math.inf

    @property
    def arena_bytes(self) -> int | None:
        """The arena size of the latest run."""
        latest = self.idle[-1:]  # a slice, as another thread may take the frame at any moment
        return latest[0].arena_bytes if latest else self._arena_bytes

    def take(self) -> Frame | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def put_back(self, frame: Frame) -> None:
        if frame.nbytes <= SMALL_BYTES:
            self.idle.append(frame)
            return
        now, self._arena_bytes = time.monotonic(), frame.arena_bytes
        if self._is_from_a_lone_burst(frame):
            self._burst_ended_at = now
            return
        frame.used_at = now
        if now > frame.trimmed_at + IDLE_SECONDS:
            frame.trimmed_at = now
            frame.trim()
        self.idle.append(frame)
        _sweeper.schedule(self, now)

    def sweep(self) -> None:
        """Drop the large frames that have been idle for long."""
        unused_since = time.monotonic() - IDLE_SECONDS
        for frame in self.idle.copy():
            if frame.nbytes > SMALL_BYTES and frame.used_at <= unused_since:
                with suppress(ValueError):  # a run has just taken it
                    self.idle.remove(frame)

    def _is_from_a_lone_burst(self, frame: Frame) -> bool:
        """An extra frame, made for concurrent runs, is kept only if such bursts recur."""
        is_new = frame.used_at < frame.made_at
        is_repeated = 0 < frame.made_at - self._burst_ended_at < IDLE_SECONDS
        return is_new and bool(self.idle) and not is_repeated


class _Sweeper:
    """A thread that sweeps pools after their last runs. With nothing to do it never wakes."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: SimpleQueue[tuple[float, weakref.ref[FramePool[Any]]]] = SimpleQueue()
        self._due: weakref.WeakKeyDictionary[FramePool[Any], float] = weakref.WeakKeyDictionary()
        self._is_running = False

    def schedule(self, pool: FramePool[Any], now: float) -> None:
        """Schedule at most one sweep for each half of `IDLE_SECONDS`."""
        if self._due.get(pool, 0) > now + IDLE_SECONDS:
            return
        due = now + 1.5 * IDLE_SECONDS
        self._is_running = self._is_running or start_thread(self._work)
        if self._is_running:
            self._queue.put((due, weakref.ref(pool)))
        else:
            pool.sweep()
        self._due[pool] = due

    def _work(self) -> None:
        while True:
            with suppress(MemoryError):
                self._sweep_when_due(*self._queue.get())

    @staticmethod
    def _sweep_when_due(due: float, reference: weakref.ref[FramePool[Any]]) -> None:
        time.sleep(max(due - time.monotonic(), 0))
        if pool := reference():
            pool.sweep()


_sweeper = _Sweeper()
