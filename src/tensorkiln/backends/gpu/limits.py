"""What kernels must know of the device that they are written for."""

from __future__ import annotations

from typing import NamedTuple

SMALLEST_GROUP, LARGEST_GROUP = 64, 256


class Limits(NamedTuple):
    """Local memory is not among them: no kernel needs the 32 KiB that every device has."""

    group_size: int  # work items, a power of two
    units: int  # that each run work-groups of their own
    has_float64: bool
    has_library: bool  # for large matrix products
    parameter_bytes: int  # of one kernel
