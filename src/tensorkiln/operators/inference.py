"""Checking one node: its results' types, what is known of their elements, and its guards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import Error, GraphError, RunError
from tensorkiln.graph import Origin, TensorType, Value, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.printing import describe_source
from tensorkiln.graph.types import check_limits
from tensorkiln.operators.base import Op, require_dtype
from tensorkiln.operators.evaluator import compute
from tensorkiln.tensor.dtypes import Array, DType

LARGEST_TRACKED_TENSOR = 128  # elements; enough for any shape, and for its pads


class Inference(NamedTuple):
    types: list[TensorType]
    known: list[Array | None]
    guards: list[Guard]


def infer(op: Op, inputs: Sequence[Value], origin: Origin) -> Inference:
    """Raises an error that names the node and its inputs if they do not suit the operator."""
    try:
        return _infer(op, inputs)
    except Error as error:
        details = [
            f"input {port}  {value.type}  {describe_source(value)}"
            for port, value in enumerate(inputs)
        ]
        raise error.at(str(origin), *details) from None


def _infer(op: Op, inputs: Sequence[Value]) -> Inference:
    fewest, most = op.arity
    if not fewest <= len(inputs) <= most:
        wanted = fewest if len(inputs) < fewest else most
        raise GraphError(f"{op.name} takes {wanted} inputs, not {len(inputs)}")
    given = [value.type for value in inputs]
    if given:
        require_dtype(given[0], op.accepts, "the input")
    inferred = op.infer(*given)
    types = [inferred] if isinstance(inferred, TensorType) else list(inferred)
    open_guards = unproved(list(op.guards(*given)))
    for type in types:
        check_limits(type)
    known = [None] * len(types) if open_guards else _known(op, inputs, types)
    return Inference(types, list(known), open_guards + unproved(_range_guards(types, known)))


def unproved(conditions: list[Guard]) -> list[Guard]:
    for guard in conditions:
        if guard.never_holds:
            raise guards.error_for(guard.complaint())
    return [guard for guard in conditions if not guard.always_holds]


def _known(op: Op, inputs: Sequence[Value], types: list[TensorType]) -> Sequence[Array | None]:
    unknown = [None] * len(types)
    arrays = [value.known for value in inputs if value.known is not None]
    if len(arrays) < len(inputs) or not op.is_plain or not all(map(_is_small, types)):
        return unknown
    try:
        if not op.symbols and all(array.dtype != object for array in arrays):
            return compute(op, arrays, [type.dtype for type in types])
        if len(types) != 1 or types[0].dtype.is_float or not all(_is_small(v.type) for v in inputs):
            return unknown
        contents = op.contents(*arrays)
    except RunError:
        return unknown  # the node may be in a branch that is never taken
    return unknown if contents is None else [_settled(np.asarray(contents, object), types[0].dtype)]


def _is_small(type: TensorType) -> bool:
    fixed = [size for size in type.shape if isinstance(size, int)]
    return len(fixed) == type.rank and sizes.at_most(type.size, LARGEST_TRACKED_TENSOR)


def _settled(contents: Array, dtype: DType) -> Array | None:
    """Plain numbers where no symbol is left; None where the arithmetic may have wrapped around."""
    for size in contents.flat:
        if any(abs(scale) > dtype.highest for _, scale in sizes.terms_of(size)):
            return None
        low, high = sizes.bounds(size)
        fits = dtype.lowest <= low and high <= dtype.highest
        if not fits and dtype not in (DType.int32, DType.int64):
            return None
    return contents if sizes.symbols_in(contents.flat) else contents.astype(dtype.numpy)


def _range_guards(types: list[TensorType], known: Sequence[Array | None]) -> list[Guard]:
    """Shape code that is done in int32, as TensorFlow's is, must not overflow."""
    return [
        guards.at_most(sizes.maximum(size, -size), 2**31 - 1, "the size {} does not fit in int32")
        for type, contents in zip(types, known, strict=True)
        if type.dtype is DType.int32 and contents is not None and contents.dtype == object
        for size in contents.flat
    ]
