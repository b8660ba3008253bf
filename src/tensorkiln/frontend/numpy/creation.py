"""Making tensors, with NumPy's arguments. A size may be free, or come from data."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import DTypeError, ShapeError
from tensorkiln.frontend.operands import (
    Operand,
    integer,
    is_traced,
    require_not_negative,
    shape_of,
    size_of,
    term_of,
)
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import DType


@operation
def asarray(x: Operand, dtype: DTypeLike | None = None) -> Term:
    """Floats become integers by rounding toward zero, saturating, with NaN as 0."""
    return term_of(x, None if dtype is None else DType.of(dtype))


@operation
def full(shape: Operand, fill_value: Operand, dtype: DTypeLike | None = None) -> Term:
    return term_of(asarray(fill_value, dtype)).expand(shape_of(shape))


@operation
def zeros(shape: Operand, dtype: DTypeLike = float) -> Term:
    return term_of(full(shape, 0, dtype))


@operation
def ones(shape: Operand, dtype: DTypeLike = float) -> Term:
    return term_of(full(shape, 1, dtype))


@operation
def full_like(x: Operand, fill_value: Operand, dtype: DTypeLike | None = None) -> Term:
    like = term_of(x)
    return term_of(full(like.shape, fill_value, like.dtype.numpy if dtype is None else dtype))


@operation
def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Term:
    return term_of(full_like(x, 0, dtype))


@operation
def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Term:
    return term_of(full_like(x, 1, dtype))


@operation
def arange(
    start: Operand, stop: Operand = None, step: Operand = 1, dtype: DTypeLike | None = None
) -> Term:
    """Bounds that are traced must be integers."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not is_traced(step) and step == 0:
        raise ShapeError("the step cannot be 0")
    if not is_traced([start, stop, step]):
        return term_of(np.arange(start, stop, step, dtype=dtype))
    first, last, step = size_of(start), size_of(stop), integer(step)
    count = sizes.ceildiv(sizes.maximum(last - first if step > 0 else first - last, 0), abs(step))
    return term_of(asarray(Scope.active().writer.iota(count) * step + first, dtype))


@operation
def copy(x: Operand) -> Term:
    return term_of(x)


@operation
def one_hot(indices: Operand, classes: Operand, dtype: DTypeLike = np.float32) -> Term:
    """A new last axis, with 1 at each index. An index out of range is an error."""
    term = term_of(indices)
    if not term.dtype.is_integer:
        raise DTypeError(f"the indices must be integers, not {term.dtype}")
    term, numbers = term.astype(DType.int64), term.writer.iota(size_of(classes))
    require_not_negative(term, "index {1} is negative")
    return numbers.gather(term).unsqueeze(-1).equals(numbers).astype(DType.of(dtype))
