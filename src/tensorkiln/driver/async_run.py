"""A run that goes on while its caller does something else."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

from tensorkiln.errors import Cancelled, LimitError
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.runtime.threads import start_thread

Result = TypeVar("Result")

_in_flight: set[Run[Any]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_flight.clear)


class Run(Generic[Result]):
    """What `run_async` gives. It has a thread of its own, and can be awaited."""

    # It has no lock, which an interrupt of the caller could leave held.

    def __init__(self, work: Callable[[Cancellation], Result]) -> None:
        self._cancellation = Cancellation()
        # The thread and `cancel` both append, and the first decides. Each returns or raises.
        self._outcomes: list[Callable[[], Result]] = []
        self._waiters: list[Callable[[], object]] = []
        try:
            _in_flight.add(self)
            if not start_thread(partial(self._do, work)):
                raise LimitError("the system lets this process start no thread for the run")
        except BaseException:
            self._cancellation.request()
            _in_flight.discard(self)
            raise

    def wait(self, timeout: float | None = None) -> Result:
        """The outputs, or the run's error. After a `TimeoutError` the run goes on."""
        if not self._ends_within(timeout):
            raise TimeoutError(f"the run is not done after {timeout} seconds")
        return self._outcomes[0]()

    def done(self) -> bool:
        """Whether the run has finished, failed or stopped."""
        return any(outcome is not _cancelled for outcome in self._outcomes)

    def cancel(self) -> bool:
        """Stop before the next kernel or round; `wait` then raises `Cancelled`.

        Gives False, and changes nothing, if the run is done already.
        """
        if self.done():
            return False
        self._cancellation.request()
        self._outcomes.append(_cancelled)
        return self._outcomes[0] is _cancelled

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the task that awaits a run cancels the run."""
        import asyncio  # slow to import, and there already if a run is awaited

        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        self._waiters.append(partial(loop.call_soon_threadsafe, ended.set))
        try:
            if not self.done():
                yield from ended.wait().__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self._outcomes[0]()

    def _ends_within(self, seconds: float | None) -> bool:
        alarm: SimpleQueue[None] = SimpleQueue()
        waiter = partial(alarm.put, None)
        self._waiters.append(waiter)
        if not self.done():
            with suppress(Empty):
                alarm.get(timeout=None if seconds is None else max(seconds, 0))
        self._waiters.remove(waiter)
        return self.done()

    def _do(self, work: Callable[[Cancellation], Result]) -> None:
        try:
            result = work(self._cancellation)
            self._outcomes.append(lambda: result)
        except BaseException as error:
            self._outcomes.append(partial(_raise, error))
        for waiter in self._waiters.copy():
            with suppress(RuntimeError):  # the waiter's event loop has been closed
                waiter()
        _in_flight.discard(self)


def _raise(error: BaseException) -> NoReturn:
    raise error


def _cancelled() -> NoReturn:
    raise Cancelled("the run was cancelled")


@atexit.register
def _stop_runs() -> None:
    """Python kills daemon threads at exit, which aborts the process if one is in a GPU's driver."""
    for run in _in_flight.copy():
        run.cancel()
        run._ends_within(None)
