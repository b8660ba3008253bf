"""The elementwise operators as C expressions. None has undefined behaviour, or can trap."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.operators import elementwise as ops
from tensorkiln.operators.absorbing_products import AbsorbingDiv, AbsorbingMul
from tensorkiln.tensor.dtypes import Array, DType

_FUNCTIONS = {"Round": "rint", "Abs": "fabs", "Rem": "fmod"}  # the others have C's names
_INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "And": "&", "Or": "|", "Xor": "^"}
_COMPARISONS = {"Equal": "==", "Less": "<", "LessOrEqual": "<="}


def _is_c_float(dtype: DType) -> bool:
    """Half-precision values are only moved and cast, so they are held as their bits."""
    return dtype.is_float and not dtype.is_half


def type_of(dtype: DType) -> str:
    if _is_c_float(dtype):
        return "float" if dtype is DType.float32 else "double"
    return f"{'i' if dtype.kind == 'signed' else 'u'}{dtype.bits}"


def literal(dtype: DType, value: Array | float) -> str:
    number: Any = np.asarray(value, dtype.numpy)
    bits = f"{number.view(f'u{dtype.itemsize}').item():#x}u"
    if _is_c_float(dtype):
        suffix = "f" if dtype is DType.float32 else ""
        exact = f"({np.format_float_scientific(number[()], trim='0')}{suffix})"
        return exact if np.isfinite(number) else f"f{dtype.bits}_of_bits((u{dtype.bits}){bits})"
    is_small = not dtype.is_half and abs(int(number)) < 2**31
    return f"({type_of(dtype)}){int(number) if is_small else bits}"


def apply(op: ops.Elementwise, dtype: DType, *operands: str) -> str:
    """`dtype` is the first operand's. Operands are names or literals, so they may be repeated."""
    match op:
        case ops.Where():
            return "{} ? {} : {}".format(*operands)
        case ops.Cast():
            return cast(operands[0], dtype, op.to)
        case ops.Bitcast():
            return _reinterpreted(operands[0], dtype, op.to)
        case ops.Comparison():
            return f" {_COMPARISONS[op.name]} ".join(operands)
        case AbsorbingMul():
            return "{0} == 0 || {1} == 0 ? 0 : {0} * {1}".format(*operands)
        case AbsorbingDiv():
            return "{0} == 0 || isinf({1}) ? 0 : {0} / {1}".format(*operands)
        case ops.Max() | ops.Min():
            a, b = operands
            beats = f"{b} {'>' if isinstance(op, ops.Max) else '<'} {a}"
            return f"{beats}{f' || {b} != {b}' if dtype.is_float else ''} ? {b} : {a}"
    return _on_floats(op, *operands) if dtype.is_float else _on_integers(op, dtype, *operands)


def multiply_add(dtype: DType, a: str, b: str, total: str) -> str:
    if dtype.is_float:
        return f"fma({a}, {b}, {total})"
    wrapping = _wrapping(dtype)
    return f"({type_of(dtype)})({wrapping}{a} * {wrapping}{b} + {wrapping}{total})"


def _on_floats(op: ops.Elementwise, *operands: str) -> str:
    if isinstance(op, ops.Neg):
        return f"-{operands[0]}"
    if op.name in _INFIX:
        return f" {_INFIX[op.name]} ".join(operands)
    return f"{_FUNCTIONS.get(op.name, op.name.lower())}({', '.join(operands)})"


def _wrapping(dtype: DType) -> str:
    """A cast to a type whose overflow C defines."""
    return f"(u{max(dtype.bits, 32)})"


def _on_integers(op: ops.Elementwise, dtype: DType, a: str, b: str = "") -> str:
    type = f"({type_of(dtype)})"
    wrapping = _wrapping(dtype)
    is_signed = dtype.kind == "signed"
    negated, is_in_width = f"{type}(0 - {wrapping}{a})", f"{wrapping}{b} < {dtype.bits}"
    match op:
        case ops.Neg():
            return negated
        case ops.Abs():
            return f"{a} < 0 ? {negated} : {a}" if is_signed else a
        case ops.Not():
            return f"!{a}" if dtype is DType.bool else f"{type}~{a}"
        case ops.Add() if dtype is DType.bool:
            return f"{a} | {b}"
        case ops.Div() | ops.Rem():
            infix, by_minus_one = ("/", negated) if isinstance(op, ops.Div) else ("%", "0")
            overflowing = f"{b} == -1 ? {by_minus_one} : " if is_signed else ""
            return f"{b} == 0 ? 0 : {overflowing}{a} {infix} {b}"
        case ops.ShiftLeft():
            return f"{is_in_width} ? {type}({wrapping}{a} << {b}) : 0"
        case ops.ShiftRight():
            return f"{is_in_width} ? {a} >> {b} : {f'{a} >> {dtype.bits - 1}' if is_signed else 0}"
    return f"{type}({wrapping}{a} {_INFIX[op.name]} {wrapping}{b})"


def cast(x: str, source: DType, target: DType) -> str:
    if source is target:
        return x
    if source.is_half:
        return cast(f"from_{source}({x})", DType.float32, target)
    if target.is_half:
        return f"to_{target}({cast(x, source, DType.float32)})"
    if target is DType.bool:
        return f"{x} != 0"
    converted = f"({type_of(target)}){x}"
    if target.is_float or not source.is_float:
        return converted
    low, high = literal(source, target.lowest), literal(source, target.highest + 1)
    lowest, highest = literal(target, target.lowest), literal(target, target.highest)
    return f"{x} != {x} ? 0 : {x} <= {low} ? {lowest} : {x} >= {high} ? {highest} : {converted}"


def _reinterpreted(x: str, source: DType, target: DType) -> str:
    if _is_c_float(source):
        x = f"bits_of_f{source.bits}({x})"
    if _is_c_float(target):
        return f"f{target.bits}_of_bits({x})"
    return f"({type_of(target)}){x}"
