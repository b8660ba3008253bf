"""Cancelling a run."""

from __future__ import annotations

import ctypes

from tensorkiln.errors import Cancelled


class Cancellation:
    """A flag that any thread may set. Native code reads it as an int64 at `address`."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int64(0)
        self.address = ctypes.addressof(self._flag)

    def request(self) -> None:
        self._flag.value = 1

    def check(self) -> None:
        """Raises `Cancelled` once that has been requested."""
        if self._flag.value:
            raise Cancelled("the run was cancelled")


NEVER = Cancellation()  # for a run that nobody can cancel
