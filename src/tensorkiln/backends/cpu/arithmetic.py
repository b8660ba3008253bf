"""Code for the elementwise operators. No operand can make it trap."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu import casts, transcendental
from tensorkiln.backends.cpu.llvm import F64, I32, I64, Type, Val
from tensorkiln.operators import elementwise as ops
from tensorkiln.operators.absorbing_products import AbsorbingDiv, AbsorbingMul
from tensorkiln.operators.quantization import Dequantize, Quantize
from tensorkiln.operators.random_numbers import Threefry, threefry
from tensorkiln.tensor.dtypes import FLOATS, DType

_INTRINSICS = {"Floor": "floor", "Ceil": "ceil", "Round": "rint", "Sqrt": "sqrt"}
_PREFIXES = {"float": "o", "signed": "s", "unsigned": "u", "bool": "u"}  # of LLVM's predicates
_BITWISE = {"And": "and", "Or": "or", "Xor": "xor"}


def apply(op: ops.Elementwise, dtype: DType, *operands: Val) -> Val:
    """`dtype` is the first operand's."""
    if isinstance(op, ops.Where):
        return operands[0].select(*operands[1:])
    if len(operands) == 1:
        return _unary(op, dtype, *operands)
    return _binary(op, dtype, *operands)


def cycles(op: ops.Elementwise) -> int:
    """The estimated cost of one vector."""
    if isinstance(op, ops.Unary) and op.accepts == FLOATS and op.name not in _INTRINSICS:
        return 10
    if isinstance(op, ops.Pow | ops.Rem):
        return 100
    if isinstance(op, Threefry):
        return 40
    if isinstance(op, Dequantize):
        return 3
    return 5 if isinstance(op, ops.Div | AbsorbingDiv | Quantize) else 1


def _unary(op: ops.Elementwise, dtype: DType, x: Val) -> Val:
    match op:
        case ops.Cast():
            return casts.cast(x, dtype, op.to)
        case ops.Bitcast():
            return x.viewed(casts.register_type(op.to))
        case ops.Neg():
            return -x
        case ops.Abs():
            return x if dtype.kind == "unsigned" else abs(x)
        case ops.Not():
            return ~x
    if op.name in _INTRINSICS:
        return x.intrinsic(_INTRINSICS[op.name])
    return transcendental.evaluate(op.name.lower(), x)


def _binary(op: ops.Elementwise, dtype: DType, a: Val, b: Val) -> Val:
    prefix = _PREFIXES[dtype.kind]
    match op:
        case ops.Add():
            return a | b if dtype is DType.bool else a + b
        case ops.Sub():
            return a - b
        case ops.Mul():
            return a * b
        case ops.Div():
            return a / b if dtype.is_float else _divide("div", prefix, a, b)
        case AbsorbingMul():
            return (a.equals(0) | b.equals(0)).select(0, a * b)
        case AbsorbingDiv():
            return (a.equals(0) | abs(b).equals(math.inf)).select(0, a / b)
        case ops.Rem() if dtype.is_float:
            return transcendental.evaluate("fmod", a, b)
        case ops.Rem():
            return _divide("rem", prefix, a, b)
        case ops.Pow():
            return transcendental.evaluate("pow", a, b)
        case ops.Max() | ops.Min():
            return _extreme(prefix + ("lt" if isinstance(op, ops.Max) else "gt"), a, b)
        case ops.ShiftLeft():
            return b.compare("ult", dtype.bits).select(a << b, 0)
        case ops.ShiftRight() if dtype.kind == "signed":
            return a.binary("ashr", b.intrinsic("umin", dtype.bits - 1))
        case ops.ShiftRight():
            return b.compare("ult", dtype.bits).select(a >> b, 0)
        case Threefry():
            return _threefry(a, b)
        case ops.Equal():
            return a.equals(b)
        case ops.Less():
            return a.compare(f"{prefix}lt", b)
        case ops.LessOrEqual():
            return a.compare(f"{prefix}le", b)
    return a.binary(_BITWISE[op.name], b)


def _threefry(key: Val, counter: Val) -> Val:
    words = [[(it >> 32).resized(I32), it.resized(I32)] for it in (key, counter)]
    high, low = threefry(words[0], words[1], lambda x, by: x.intrinsic("fshl", x, by))
    return high.resized(I64, signed=False) << 32 | low.resized(I64, signed=False)


def _extreme(loses: str, a: Val, b: Val) -> Val:
    """The maximum or minimum, or NaN if either is. `loses` is the predicate of the other one."""
    extreme = a.compare(loses, b).select(b, a)
    if not a.type.is_float:
        return extreme
    if not b.name.startswith("%") or not a.function.target.is_x86:
        return b.is_nan().select(b, extreme)
    # The two orders differ only in the sign of a zero, or if one gives NaN, which survives an OR.
    # That is three quick instructions, where a test for NaN would go through a mask register.
    bits = Type(f"i{a.type.bits}")
    swapped = abs(b.compare(loses, a).select(a, b))
    return (extreme.viewed(bits) | swapped.viewed(bits)).viewed(a.type.scalar)


def _divide(instruction: str, prefix: str, a: Val, b: Val) -> Val:
    """Integer "div" or "rem", guarded: the processor traps on x / 0 and on lowest / -1."""
    is_minus_one = b.equals(-1 if prefix == "s" else 0)
    divisor = (b.equals(0) | is_minus_one).select(1, b)
    if a.type.bits <= 32 and b.lanes > 1:  # exact in float64, and no processor divides such vectors
        wide, wide_divisor = (it.convert(f"{prefix}itofp", F64) for it in (a, divisor))
        quotient = (wide / wide_divisor).convert(f"fpto{prefix}i", a.type.scalar)
        result = quotient if instruction == "div" else a - quotient * divisor
    else:
        result = a.binary(prefix + instruction, divisor)
    return b.equals(0).select(0, is_minus_one.select(-a if instruction == "div" else 0, result))
