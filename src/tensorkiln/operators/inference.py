"""Inference for one node: its result types, its guards, and its elements where they are known."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import DTypeError, Error, GraphError, RunError
from tensorkiln.graph import Origin, Size, TensorType, Value, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import check_limits, format_shape
from tensorkiln.operators.base import Op, require_dtype
from tensorkiln.tensor.dtypes import ANY, Array, DType

LARGEST_TRACKED_TENSOR = 128  # elements; enough for any shape, and for its pads
_LONGEST_FLOAT32_SUM = 4096  # terms; NumPy's longer float32 sums can drift, so those use float64
_grouped = np.frompyfunc(sizes.grouped, 1, 1)


class Inference(NamedTuple):
    types: Sequence[TensorType]
    known: Sequence[Array | None]
    guards: Sequence[Guard]


def infer(op: Op, inputs: Sequence[Value], origin: Origin) -> Inference:
    """Raises an error that names the node and its inputs if they do not suit the operator."""
    try:
        return _infer(op, inputs)
    except Error as error:
        details = [
            f"input {port}  {value.type}  {value.source}" for port, value in enumerate(inputs)
        ]
        raise error.at(str(origin), *details) from None


def _infer(op: Op, inputs: Sequence[Value]) -> Inference:
    given = tuple([value.type for value in inputs])
    may_remember = inputs and op.is_foldable and op.is_trusted and _is_light_key(op)
    types, open_guards = (_remembered if may_remember else _types_and_guards)(op, given)
    known = [None] * len(types) if open_guards else _known(op, inputs, types)
    return Inference(types, known, open_guards)


def _is_light_key(op: Op) -> bool:
    """Whether it can be hashed, and holds no vocabulary that a memo would keep beyond its model."""
    for attribute in vars(op).values():
        if isinstance(attribute, tuple) and len(attribute) > LARGEST_TRACKED_TENSOR:
            return False
    try:
        hash(op)
    except TypeError:
        return False
    return True


def _types_and_guards(
    op: Op, given: Sequence[TensorType]
) -> tuple[Sequence[TensorType], Sequence[Guard]]:
    fewest, most = op.arity
    if not fewest <= len(given) <= most:
        wanted = fewest if len(given) < fewest else most
        raise GraphError(f"{op.name} takes {wanted} inputs, not {len(given)}")
    if given and not (op.takes_strings and op.accepts is ANY):
        require_dtype(given[0], op.accepts, "the input")
    if not op.takes_strings and any(type.dtype is DType.string for type in given):
        raise DTypeError("it takes no strings")
    types = _as_list(op.infer(*given))
    open_guards = unproved(list(op.guards(*given)))
    for type in types:
        check_limits(type)
    return types, open_guards


_remembered = lru_cache(2048)(_types_and_guards)  # a model's layers are alike


def unproved(conditions: list[Guard]) -> list[Guard]:
    """The guards that are left to check at run time. Raises if one can never hold."""
    open_guards = [guard for guard in conditions if not guard.always_holds]
    for guard in open_guards:
        if guard.never_holds:
            raise guards.error_for(guard.describe())
    return open_guards


def _known(op: Op, inputs: Sequence[Value], types: Sequence[TensorType]) -> Sequence[Array | None]:
    unknown = [None] * len(types)
    arrays = [value.known for value in inputs if value.known is not None]
    if len(arrays) < len(inputs) or not op.is_foldable or not all(map(is_small, types)):
        return unknown
    if not op.symbols and all(array.dtype != object for array in arrays):
        try:
            return _unless_rounded(op, arrays, [type.dtype for type in types])
        except RunError:
            return unknown  # the node may be in a branch that is never taken
    if len(types) != 1 or types[0].dtype.is_float or not all(is_small(v.type) for v in inputs):
        return unknown
    contents, dtype = contents_of(op, arrays), types[0].dtype
    if contents is None:
        return unknown
    held = [array for x, array in zip(inputs, arrays, strict=True) if x.dtype is dtype]
    if inputs and may_wrap(contents, dtype, held):
        return unknown
    return [contents if sizes.symbols_in(contents.flat) else contents.astype(dtype.numpy)]


def _unless_rounded(op: Op, arrays: Sequence[Array], dtypes: list[DType]) -> Sequence[Array | None]:
    """A result that half precision would round stays unknown: a model keeps it in float32."""
    if not op.is_arithmetic or not any(dtype.is_half for dtype in dtypes):
        return compute(op, arrays, dtypes)
    wide = compute(op, arrays, [dtype.widened for dtype in dtypes])
    with np.errstate(over="ignore"):
        narrow = [x.astype(dtype.numpy) for x, dtype in zip(wide, dtypes, strict=True)]
    return [x if (x == exact).all() else None for x, exact in zip(narrow, wide, strict=True)]


def contents_of(op: Op, arrays: Sequence[Array]) -> Array | None:
    """`op.contents`, with any error deferred to run time."""
    try:
        contents = op.contents(*arrays)
    except (RunError, ZeroDivisionError):
        return None
    return None if contents is None else np.asarray(_grouped(contents), object)


def is_small(type: TensorType) -> bool:
    fixed = [size for size in type.shape if isinstance(size, int)]
    is_fixed = len(fixed) == type.rank and type.dtype is not DType.string
    return is_fixed and math.prod(fixed) <= LARGEST_TRACKED_TENSOR


def may_wrap(contents: Array, dtype: DType, held: Sequence[Array]) -> list[Size]:
    """The sizes in `contents` that may overflow `dtype`: sizes are exact, but tensors wrap.

    Sizes that are already `held` by tensors of this type are known to fit.
    """

    def fits(size: Size) -> bool:
        low, high = sizes.bounds(size)
        return dtype.lowest <= low and high <= dtype.highest and sizes.fits_registers(size)

    old = {size for array in held for size in array.ravel().tolist()}
    return [size for size in contents.flat if size not in old and not fits(size)]


def compute(op: Op, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
    """Evaluate an operator whose attributes hold no symbol, by its NumPy reference."""
    if op.computes:
        inputs = [x.astype(DType.of_result(x).widened.numpy, copy=False) for x in inputs]
    if op.longest_sum(*inputs) > _LONGEST_FLOAT32_SUM:
        inputs = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
    with np.errstate(all="ignore"):
        results = _as_list(op.reference(*inputs)) if op.is_trusted else _run_checked(op, inputs)
        return [np.asarray(x, dtype.numpy) for x, dtype in zip(results, dtypes, strict=True)]


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _run_checked(op: Op, inputs: Sequence[Array]) -> Sequence[Array]:
    """Run a user's reference. Native code relies on its shapes, and on its inputs not changing."""
    frozen = [Value.constant(np.asarray(array)) for array in inputs]
    types = _as_list(op.infer(*(value.type for value in frozen)))
    results = list(map(np.asarray, _as_list(op.reference(*(value.known for value in frozen)))))
    found = dict(zip(op.defines, op.measure(inputs, results), strict=True))
    wanted, shapes = [it.substitute(found).shape for it in types], [x.shape for x in results]
    if shapes != wanted or any(x.dtype == object for x in results):
        made = ", ".join(f"{x.dtype}{format_shape(x.shape)}" for x in results)
        raise RunError(f"{op.name} gave {made} in place of {', '.join(map(str, types))}")
    return results
