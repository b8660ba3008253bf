"""Blocked, compensated summation of floats, as in the cpu back end's `summation.py`."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.gpu.kernels.arithmetic import type_of
from tensorkiln.backends.gpu.kernels.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.tensor.dtypes import DType

_BLOCK = 256  # additions


class BlockedSums:
    """Sums of at most `length` terms each. The caller adds the terms to the `parts`."""

    def __init__(self, routine: Routine, dtype: DType, parts: Sequence[str], length: Size) -> None:
        self._routine, self._type, self._parts = routine, type_of(dtype), parts
        is_long = dtype.is_float and not sizes.at_most(length, _BLOCK)
        self._totals = [routine.let(self._type, "0", "total") for _ in parts if is_long]
        self._added = routine.let("u32", "0", "added") if is_long else None

    def count(self, terms: int) -> None:
        """Note that each part got `terms` more, a power of two, and flush a full block."""
        if self._added is None:
            return
        routine = self._routine
        with routine.block(f"if (({self._added} += {terms}) % {_BLOCK} == 0)"):
            for total, part in zip(self._totals, self._parts, strict=True):
                new = routine.let(self._type, f"{total} + {part}")
                routine.write(f"{part} = isfinite({new}) ? {total} - {new} + {part} : 0;")
                routine.write(f"{total} = {new};")

    def finish(self) -> None:
        """Leaves the whole sums in the parts."""
        for total, part in zip(self._totals, self._parts, strict=False):
            self._routine.write(f"{part} += {total};")
