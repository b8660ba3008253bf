"""Encoding categories: as other labels, or as one-hot vectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import DTypeError, FormatError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.lookups import look_up
from tensorkiln.formats.onnx.converters.requirements import forbid
from tensorkiln.formats.onnx.registry import ML, converts
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import Array, DType


def _the_list(
    role: str,
    integers: Sequence[int],
    strings: Sequence[str],
    floats: Sequence[float] = (),
    tensor: Array | None = None,
) -> Array:
    """Of the attributes that hold one list in different types, the one that is given."""
    lists = [np.array(integers, np.int64), np.array(strings, object), np.array(floats, np.float32)]
    given = [it for it in lists if len(it)] + ([] if tensor is None else [tensor.reshape(-1)])
    if len(given) != 1:
        raise FormatError(f"it needs one list of {role}, not {len(given)}")
    return given[0]


def _translate(x: Term, keys: Array, values: Array, default: object) -> Term:
    if len(keys) != len(values):
        raise FormatError(f"it has {len(keys)} keys and {len(values)} values")
    return look_up(x, keys, np.append(values, np.array(default, values.dtype)))


@converts("CategoryMapper", domain=ML)
def map_categories(
    ctx: NodeContext,
    x: Term,
    *,
    default_int64: int,
    default_string: str,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
) -> Term:
    """From strings to integers, or back. Of equal keys, the last counts."""
    integers, strings = np.array(cats_int64s, np.int64)[::-1], np.array(cats_strings, object)[::-1]
    if x.dtype is DType.string:
        return _translate(x, strings, integers, default_int64)
    return _translate(x, integers, strings, default_string)


@converts("LabelEncoder", domain=ML)
def encode_labels(
    ctx: NodeContext,
    x: Term,
    *,
    default_int64: int,
    default_string: str,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
    classes_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Array | None = None,
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
) -> Term:
    """As in ONNX Runtime, the first of equal keys counts, and NaN is a key only from opset 4."""
    if ctx.opset == 1:
        return map_categories(
            ctx,
            x,
            default_int64=default_int64,
            default_string=default_string,
            cats_int64s=range(len(classes_strings)),
            cats_strings=classes_strings,
        )
    keys = _the_list("keys", keys_int64s, keys_strings, keys_floats, keys_tensor)
    values = _the_list("values", values_int64s, values_strings, values_floats, values_tensor)
    if ctx.opset < 4 and len(keys) == len(values):
        keys, values = keys[keys == keys], values[keys == keys]
    dtype = DType.of_result(values)
    if default_tensor is None:
        stated = {DType.int64: default_int64, DType.float32: default_float}
        default = stated.get(dtype, -0.0 if dtype.is_float else -1)
        return _translate(x, keys, values, default_string if dtype is DType.string else default)
    if (default_tensor.dtype, default_tensor.size) != (values.dtype, 1):
        raise DTypeError(f"default_tensor must hold one {dtype}, as the values do")
    return _translate(x, keys, values, default_tensor.item())


@converts("OneHotEncoder", domain=ML)
def encode_one_hot(
    ctx: NodeContext,
    x: Term,
    *,
    zeros: int,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
) -> Term:
    """Floats are rounded toward zero. Of equal categories, the last counts."""
    categories = _the_list("categories", cats_int64s, cats_strings)
    if x.dtype.is_float:  # NaN, which would become 0, becomes the lowest integer
        x = x.equals(x).where(x, -np.inf)
    labels = x if x.dtype is DType.string else x.astype(DType.int64)
    hot = _translate(labels, categories[::-1], np.arange(len(categories))[::-1], -1)
    if not zeros:
        forbid(hot < 0, "the input has an unknown category, which zeros=0 forbids")
    return hot.unsqueeze(-1).equals(ctx.writer.iota(len(categories))).astype(DType.float32)
