"""Python's cyclic garbage collector, which would take a quarter of a compile and free little."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 500_000  # new objects between collections
_MANY_MODULES = 32

_usual_threshold = _THRESHOLD  # until one has been replaced


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Of uses that nest or overlap, the first changes the threshold and restores it."""
    global _usual_threshold
    usual, modules = gc.get_threshold()[0], len(sys.modules)
    is_first = 0 < usual < _THRESHOLD
    try:
        if is_first:
            _usual_threshold = usual
            gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if is_first and len(sys.modules) > modules + _MANY_MODULES:
            _age_all_objects()
        if is_first:
            _restore_threshold()


@contextmanager
def no_collections() -> Iterator[None]:
    """For waiting on other threads with a lock held, which a finalizer there might want."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _restore_threshold() -> None:
    if gc.get_threshold()[0] == _THRESHOLD:
        gc.set_threshold(_usual_threshold)


if hasattr(os, "register_at_fork"):  # the thread that would restore it is not in the child
    os.register_at_fork(after_in_child=_restore_threshold)


def _age_all_objects() -> None:
    """Most belong to new modules, and would be scanned twice on their way to the old generation."""
    if not gc.get_freeze_count():  # what the user has frozen must stay so
        gc.freeze()
        gc.unfreeze()
