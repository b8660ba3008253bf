"""What kernels must know of the device that they are written for."""

from __future__ import annotations

from typing import NamedTuple

SMALLEST_GROUP, LARGEST_GROUP = 64, 256


class Limits(NamedTuple):
    """Local memory is not listed, as no kernel needs more than the 32 KiB of every device."""

    group_size: int  # work items, a power of two
    units: int  # compute units
    has_float64: bool
    has_library: bool  # for large matrix products
    parameter_bytes: int  # of one kernel
