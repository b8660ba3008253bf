"""Operators that have a kernel of their own on the cpu, and the rewrites that bring them in.

A kernel takes dense inputs in one fixed form. All that fuses, such as casts, transposes and sort
keys, is left to ordinary operators around it. A result whose size depends on data takes two
kernels: one counts, and the other lists.

    sorting          `ArgSort`, `ArgTop` and `ArgSortRows` on integer keys
    compaction       `NonZero`
    suppression      `NonMaxSuppression`
    regions          `RoiAlign`, `RoiMaxPool` and their gradients
    fourier          `Fourier`, and its tables
    unchanged        `Det`, `Interpolate` and `SearchSorted`
"""

from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.standalone import (
    compaction,
    fourier,
    regions,
    sorting,
    suppression,
    unchanged,
)

__all__ = ["own_kernels"]

# Importing these registers their rewrites.
__all__ += ["compaction", "fourier", "regions", "sorting", "suppression", "unchanged"]
