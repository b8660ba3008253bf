"""A run that goes on while its caller does something else."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from tensorkiln.runtime.cancellation import Cancellation

Result = TypeVar("Result")

_in_flight: dict[threading.Thread, Cancellation] = {}


class Run(Generic[Result]):
    """What `run_async` gives. It has a thread of its own, and can be awaited."""

    def __init__(self, work: Callable[[Cancellation], Result]) -> None:
        self._cancellation = Cancellation()
        self._outcome: Future[Result] = Future()
        self._outcome.set_running_or_notify_cancel()
        self._settling = threading.RLock()
        thread = threading.Thread(target=self._do, args=(work,), name="tensorkiln run", daemon=True)
        _in_flight[thread] = self._cancellation
        thread.start()

    def wait(self, timeout: float | None = None) -> Result:
        """The outputs, or the run's error. After a `TimeoutError` the run goes on."""
        try:
            self._outcome.exception(timeout)
        except TimeoutError:
            raise TimeoutError(f"the run is not done after {timeout} seconds") from None
        return self._outcome.result()

    def done(self) -> bool:
        """Whether the run has finished, failed or stopped."""
        return self._outcome.done()

    def cancel(self) -> bool:
        """Stop before the next kernel or round; `wait` then raises `Cancelled`.

        Gives False, and changes nothing, if the run is done already.
        """
        with self._settling:
            was_done = self.done()
            self._cancellation.request()
            return not was_done

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the task that awaits a run cancels the run."""
        import asyncio  # slow to import, and there already if a run is awaited

        try:
            return (yield from asyncio.wrap_future(self._outcome).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _do(self, work: Callable[[Cancellation], Result]) -> None:
        try:
            result = work(self._cancellation)
            with self._settling:
                self._cancellation.check()
                self._outcome.set_result(result)
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            del _in_flight[threading.current_thread()]


@atexit.register
def _stop_runs() -> None:
    """Python ends daemon threads where they stand, which aborts the process in a GPU's driver."""
    for thread, cancellation in _in_flight.copy().items():
        cancellation.request()
        if thread.is_alive():
            thread.join()
