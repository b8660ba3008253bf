"""Operators that have a kernel of their own on the cpu, and the rewrites that bring them in.

A kernel takes dense inputs in one fixed form. All that fuses, such as casts, transposes and sort
keys, is left to ordinary operators around it. A result whose size depends on data takes two
kernels: one counts, and the other lists.

    sorting          `ArgSort`, `ArgTop` and `ArgSortRows` on integer keys, and `SearchSorted`
    compaction       `NonZero`
    suppression      `NonMaxSuppression`
    regions          `RoiAlign`, `RoiMaxPool` and their gradients
    fourier          `Fourier`, and its tables
    determinants     `Det`
"""

from tensorkiln.schedule.standalone import (
    compaction,
    determinants,
    fourier,
    regions,
    sorting,
    suppression,
)

__all__ = ["compaction", "determinants", "fourier", "regions", "sorting", "suppression"]
