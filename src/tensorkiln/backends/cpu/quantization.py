"""Code for Quantize and Dequantize, which most often meet in the epilogue of a product."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.llvm import I32, Val
from tensorkiln.operators.elementwise import Add
from tensorkiln.operators.quantization import Dequantize, Quantize
from tensorkiln.schedule.formulas import Apply, Formula
from tensorkiln.tensor.dtypes import DType

Evaluate: TypeAlias = Callable[[Formula], Val]

# Adding this rounds a float32 to an integer, which is then in the low bits of the sum.
ROUNDER = 1.5 * 2**23


def code_for(formula: Apply, value: Evaluate) -> Val | None:
    """None for the formulas that have nothing to do with quantisation."""
    if isinstance(formula.op, Quantize):
        zero = value(formula.operands[2])
        return _rounded(formula, value).viewed(I32).resized(zero.type.scalar) + zero
    if isinstance(formula.op, Dequantize):
        return _steps(formula, value) * value(formula.operands[1])
    if isinstance(formula.op, Add):
        for term, addend in formula.operands, formula.operands[::-1]:
            if isinstance(term, Apply) and isinstance(term.op, Dequantize):
                return _steps(term, value).multiply_add(value(term.operands[1]), value(addend))
    return None


def _rounded(quantize: Apply, value: Evaluate) -> Val:
    """ROUNDER, plus the code less its zero point."""
    assert isinstance(quantize.op, Quantize)
    x, scale, zero = quantize.operands
    steps, offset = value(x) / value(scale), _as(DType.float32, zero, value)
    lowest, highest = (limit - offset for limit in quantize.op.limits(zero.dtype))
    return (steps > lowest).select(steps, lowest).min(highest) + ROUNDER


def _steps(dequantize: Apply, value: Evaluate) -> Val:
    """The codes less their zero point, in the result's type."""
    codes, _, zero = dequantize.operands
    is_round_trip = isinstance(codes, Apply) and isinstance(codes.op, Quantize)
    if is_round_trip and dequantize.dtype.is_float and zero.dtype is codes.dtype:
        assert isinstance(codes, Apply)
        shift = _as(DType.float32, zero, value) - _as(DType.float32, codes.operands[2], value)
        return _rounded(codes, value) - (shift + ROUNDER)  # the codes never become integers
    wide = Dequantize.difference_type(codes.dtype, zero.dtype)
    return casts.cast(_as(wide, codes, value) - _as(wide, zero, value), wide, dequantize.dtype)


def _as(dtype: DType, formula: Formula, value: Evaluate) -> Val:
    return casts.cast(value(formula), formula.dtype, dtype)
