"""Keys: integers in the order of the floats that they stand for.

Both zeros have the key 0, and negating a key negates its float. An input's NaN has the lowest key,
which is its own negation, and a threshold's NaN the highest; so every test with a NaN fails.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import Type, Val
from tensorkiln.tensor.dtypes import Array, DType


def key_type(dtype: DType) -> Type:
    return Type(f"i{dtype.bits}")


def threshold_keys(thresholds: Array) -> Array:
    keys = abs(thresholds).view(f"i{thresholds.itemsize}")
    keys = np.where(thresholds < 0, -keys, keys)
    return np.where(np.isnan(thresholds), np.iinfo(keys.dtype).max, keys)


def input_keys(bits: Val) -> Val:
    """From floats that were loaded as integers."""
    lowest: int = -(2 ** (bits.type.bits - 1))
    infinity: int = threshold_keys(np.array(np.inf, f"f{bits.type.bits // 8}")).item()
    magnitude = bits & ~lowest
    return (magnitude > infinity).select(lowest, (bits < 0).select(-magnitude, magnitude))
