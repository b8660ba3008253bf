"""Cancelling a run, and knowing what a run that ended early has left behind."""

from __future__ import annotations

import ctypes

from tensorkiln.errors import Cancelled


class Cancellation:
    """A flag that any thread may set. Native code reads it as an int64 at `address`."""

    has_overwritten = False  # only a `Watch` keeps track

    def __init__(self) -> None:
        self._flag = ctypes.c_int64(0)
        self.address = ctypes.addressof(self._flag)

    def request(self) -> None:
        self._flag.value = 1

    def check(self) -> None:
        """Raises `Cancelled` once that has been requested."""
        if self._flag.value:
            raise Cancelled("the run was cancelled")

    def note_overwriting(self, may_have: bool) -> None:
        """The runner says whether it may have written to an aliased input."""


class Watch(Cancellation):
    """One run's view of a cancellation. It records whether that run has overwritten an input."""

    def __init__(self, cancellation: Cancellation) -> None:
        self._flag, self.address = cancellation._flag, cancellation.address

    def note_overwriting(self, may_have: bool) -> None:
        self.has_overwritten = may_have


NEVER = Cancellation()  # for a run that nobody can cancel
