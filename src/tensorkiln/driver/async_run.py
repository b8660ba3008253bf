"""A run that goes on while its caller does something else."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

from tensorkiln.driver.donation import StateUpdate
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

    def __init__(
        self, work: Callable[[Cancellation], Result], update: StateUpdate | None = None
    ) -> None:
        """An `update`, with a cancellation of its own, is entered now and left as the run ends."""
        self._cancellation, self._context = update or Cancellation(), ExitStack()
        self._is_cancelled: list[bool] = []  # the thread and `cancel` append; the first decides
        self._outcome: Callable[[], Result] | None = None  # it returns or raises
        self._waiters: list[Callable[[], object]] = []
        try:
            _in_flight.add(self)
            if update:
                self._context.enter_context(update.for_another_thread())
            if not start_thread(partial(self._do, work)):
                self._context.close()
                raise LimitError("the system lets this process start no thread for the run")
        except BaseException:
            self._cancellation.request()
            _in_flight.discard(self)
            raise

    def wait(self, timeout: float | None = None) -> Result:
        """The outputs, or the run's error. After a `TimeoutError` the run goes on."""
        if not self._ends_within(timeout):
            raise TimeoutError(f"the run is not done after {timeout} seconds")
        return self._result()

    def done(self) -> bool:
        """Whether the run has finished, failed or stopped."""
        return self._outcome is not None

    def cancel(self) -> bool:
        """Stop before the next kernel or round; `wait` then raises `Cancelled`.

        Gives False, and changes nothing, if the run is done already.
        """
        if self.done():
            return False
        self._is_cancelled.append(True)
        self._cancellation.request()
        return self._is_cancelled[0]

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
        return self._result()

    def _result(self) -> Result:
        assert self._outcome is not None
        return self._outcome()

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
            with self._context:
                result = self._unless_cancelled(work)
            self._outcome = lambda: result
        except BaseException as error:
            self._outcome = partial(_raise, error)
        for waiter in self._waiters.copy():
            with suppress(RuntimeError):  # the waiter's event loop has been closed
                waiter()
        _in_flight.discard(self)

    def _unless_cancelled(self, work: Callable[[Cancellation], Result]) -> Result:
        """Once `cancel` has given True, the run is cancelled however its work ends."""
        try:
            return work(self._cancellation)
        finally:
            self._is_cancelled.append(False)
            if self._is_cancelled[0]:
                raise Cancelled("the run was cancelled") from None


def _raise(error: BaseException) -> NoReturn:
    raise error


@atexit.register
def _stop_runs() -> None:
    """Python kills daemon threads at exit, which aborts the process if one is in a GPU's driver."""
    for run in _in_flight.copy():
        run.cancel()
        run._ends_within(None)
