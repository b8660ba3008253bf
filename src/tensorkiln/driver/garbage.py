"""Python's cyclic garbage collector, which would take a quarter of a compile and free little."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 500_000  # new objects between collections


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Of uses that nest or overlap, the first changes the threshold and restores it."""
    usual = gc.get_threshold()[0]
    is_first = 0 < usual < _THRESHOLD
    try:
        if is_first:
            gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if is_first and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)
