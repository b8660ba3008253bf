"""Python's cyclic garbage collector, which would take a quarter of a compile and free little."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 500_000  # new objects between collections
_MANY_MODULES = 32


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Of uses that nest or overlap, the first changes the threshold and restores it."""
    usual, modules = gc.get_threshold()[0], len(sys.modules)
    is_first = 0 < usual < _THRESHOLD
    try:
        if is_first:
            gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if is_first and len(sys.modules) > modules + _MANY_MODULES:
            _age_all_objects()
        if is_first and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)


def _age_all_objects() -> None:
    """Most belong to new modules, and would be scanned twice on their way to the old generation."""
    if not gc.get_freeze_count():  # what the user has frozen must stay so
        gc.freeze()
        gc.unfreeze()
