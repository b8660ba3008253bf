"""Finding a tensor's elements among constant keys."""

from __future__ import annotations

import numpy as np

from tensorkiln.errors import DTypeError
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.strings import IndexOf
from tensorkiln.tensor.dtypes import Array, DType

_FEW_KEYS = 4  # comparing with each is cheaper than a gather
_SMALL_TABLE = 4096  # entries
_ENTRIES_PER_KEY = 8  # in a larger table


def look_up(x: Term, keys: Array, values: Array) -> Term:
    """Each element's value, from the first key that equals it. NaN equals NaN.

    `values` has one more entry than `keys`: the last is for the elements that equal no key.
    """
    writer, dtype = x.writer, DType.of_result(keys)
    if x.dtype is not dtype:
        raise DTypeError(f"the input is {x.dtype}, but the keys are {dtype}")
    if x.dtype is DType.string:
        return writer.constant(values).gather(IndexOf(tuple(keys))(x))
    distinct, firsts = np.unique(keys, return_index=True)
    slots, ranks = _table(x, distinct) if _is_dense(distinct) else _search(x, distinct)
    return writer.constant(values[np.append(firsts, len(keys))[ranks]]).gather(slots)


def _is_dense(keys: Array) -> bool:
    if keys.dtype.kind != "i" or not len(keys):
        return False
    return int(keys[-1]) - int(keys[0]) < max(_SMALL_TABLE, _ENTRIES_PER_KEY * len(keys))


def _table(x: Term, keys: Array) -> tuple[Term, Array]:
    """A slot for each element, and the rank of each slot's key; that is `len(keys)` for no key."""
    lowest, span = int(keys[0]), int(keys[-1]) - int(keys[0]) + 1
    ranks = np.full(span + 1, len(keys))
    ranks[keys.astype(np.int64) - lowest] = np.arange(len(keys))
    offsets = (x.astype(DType.int64) - lowest).astype(DType.uint64)  # a negative one becomes huge
    return Min()(offsets, span).astype(DType.int64), ranks


def _search(x: Term, keys: Array) -> tuple[Term, Array]:
    """As `_table`, by a binary search that is unrolled, and so is one branch-free kernel."""
    writer, numbers = x.writer, keys[keys == keys]
    slots = writer.constant(len(keys), DType.int64).expand(x.shape)
    if len(numbers) < len(keys):  # NaN was sorted last
        slots = x.equals(x).where(slots, len(numbers))
    if len(numbers) <= _FEW_KEYS:
        for rank, key in enumerate(numbers):
            slots = x.equals(writer.constant(key)).where(rank, slots)
    else:
        table, low, count = writer.constant(numbers), slots.coerce(0), len(numbers)
        while half := count // 2:
            middle, count = low + half, count - half
            low = (table.gather(middle) <= x).where(middle, low)
        slots = table.gather(low).equals(x).where(low, slots)
    return slots, np.arange(len(keys) + 1)
