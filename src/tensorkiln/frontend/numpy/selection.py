"""Choosing, bounding and rounding elements, with NumPy's arguments."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.errors import OptionError
from tensorkiln.frontend.numpy.indexing import nonzero
from tensorkiln.frontend.numpy.ufuncs import isfinite, isnan, maximum, minimum, multiply, subtract
from tensorkiln.frontend.operands import Operand, as_float, dtype_of, promoted, term_of
from tensorkiln.frontend.operations import operation
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Round
from tensorkiln.tensor.dtypes import DType


@operation
def where(condition: Operand, if_true: Operand = None, if_false: Operand = None) -> Any:
    """With a condition alone, it is `nonzero`."""
    if if_true is None and if_false is None:
        return nonzero(condition)
    return term_of(condition).astype(DType.bool).where(*promoted(if_true, if_false))


@operation
def clip(
    x: Operand,
    min: Operand = None,
    max: Operand = None,
    *,
    a_min: Operand = None,
    a_max: Operand = None,
) -> Any:
    """An integer bound that the type cannot hold binds nothing."""
    if any(new is not None and old is not None for new, old in [(min, a_min), (max, a_max)]):
        raise OptionError("a bound is given twice")
    dtype, low, high = dtype_of(x), a_min if min is None else min, a_max if max is None else max
    if dtype.is_integer and type(low) is int and low < dtype.lowest:
        low = None
    if dtype.is_integer and type(high) is int and high > dtype.highest:
        high = None
    x = term_of(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@operation
def round(x: Operand, decimals: int = 0) -> Term:
    term, scale = term_of(x), 10.0 ** abs(decimals)
    if decimals >= 0:
        return Round()(term * scale) / scale if term.dtype.is_float else term
    return (Round()(as_float(term) / scale) * scale).astype(term.dtype)


@operation
def nan_to_num(
    x: Operand, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Term:
    term = term_of(x)
    if not term.dtype.is_float:
        return term
    largest = float(np.nextafter(*np.array([math.inf, 0], term.dtype.numpy)))
    finite = term.equals(math.inf).where(largest if posinf is None else posinf, term)
    finite = term.equals(-math.inf).where(-largest if neginf is None else neginf, finite)
    return term.equals(term).where(finite, nan)


@operation
def isclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    left, right = map(as_float, promoted(a, b))
    is_near = abs(subtract(left, right)) <= multiply(rtol, abs(right)) + atol
    is_close = (is_near & isfinite(right)) | left.equals(right)
    return is_close | (isnan(left) & isnan(right)) if equal_nan else is_close
