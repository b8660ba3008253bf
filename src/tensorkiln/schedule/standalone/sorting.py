"""Sorting and selection. Kernels see only signed integer keys, and only sort them upwards."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Bitcast
from tensorkiln.operators.reductions import ArgExtreme, ArgSort
from tensorkiln.operators.selection import ArgSortRows, ArgTop
from tensorkiln.passes.rewriter import Outcome
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone
from tensorkiln.tensor.dtypes import DType


@dataclass(frozen=True)
class SmallestKeys(ArgTop, Standalone):
    """An ascending `ArgTop` of the last axis, for int64, or for int32 in rows below 2**31."""


class SortedKeyRows(ArgSortRows, Standalone):
    """For int32 or int64."""


@own_kernels.on(ArgSort, ArgTop)
def select_by_keys(op: ArgSort, x: Term) -> Outcome:
    keys = _sort_keys(x) ^ -1 if op.descending else _sort_keys(x)
    if isinstance(op, ArgTop) and op.count == 1:
        return ArgExtreme(op.axis, least=True).decompose(keys)
    keys = keys.moveaxis(op.axis, -1)
    keys = keys if sizes.at_most(keys.shape[-1], 2**31 - 1) else keys.astype(DType.int64)
    select = SmallestKeys(-1, count=op.count if isinstance(op, ArgTop) else keys.shape[-1])
    return select(keys).moveaxis(-1, op.axis)


@own_kernels.on(ArgSortRows)
def sort_rows_by_keys(op: ArgSortRows, x: Term) -> Outcome:
    return SortedKeyRows()(_sort_keys(x))


def _sort_keys(x: Term) -> Term:
    """Signed integers in the same order. The two zeros are equal, and NaN is the greatest."""
    dtype = DType.int64 if x.dtype.bits == 64 else DType.int32
    if not x.dtype.is_float:
        return x.astype(dtype) ^ dtype.lowest if x.dtype.lowest == 0 else x.astype(dtype)
    bits = Bitcast(dtype)(x)
    return x.equals(x).where((bits < 0).where(dtype.lowest - bits, bits), dtype.highest)
