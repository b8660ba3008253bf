"""Converting between numbers and 8-bit floats, which a graph holds as their bits in uint8."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.tensors import CodeType
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Bitcast, Max, Round, ShiftRight
from tensorkiln.tensor.dtypes import Array, DType

_SIGN = 0x80
_MANTISSA_BITS, _BIAS = 23, 127  # of float32


def _numbers(codes: CodeType) -> Array:
    """What each of the 256 codes stands for. Those below the sign bit rise from 0."""
    import ml_dtypes  # slow to import, and rarely needed

    dtype: type[np.generic] = getattr(ml_dtypes, str(codes).replace("float8", "float8_"))
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def from_float8(x: Term, codes: CodeType) -> Term:
    """As float32. A tensor of any other type is left as it is."""
    return x.writer.constant(_numbers(codes)).gather(x.astype(DType.int32)) if codes.float8 else x


def to_float8(ctx: NodeContext, x: Term, codes: CodeType, saturate: int) -> Term:
    """Ties round to even. Unless it saturates, an overflow gives infinity, or else NaN."""
    numbers, x = _numbers(codes), x.astype(DType.float32)
    highest = int(np.flatnonzero(np.isfinite(numbers[:_SIGN]))[-1])
    has_one_zero = math.isnan(numbers[_SIGN])
    code = _rounded_magnitude(abs(x), numbers)
    code = (code > highest).where(highest if saturate else highest + 1, code).astype(DType.int32)
    is_negative = Bitcast(DType.int32)(x) < 0
    code = (is_negative & (code > 0) if has_one_zero else is_negative).where(code | _SIGN, code)
    y = x.equals(x).where(code, _SIGN if has_one_zero else _SIGN - 1).astype(DType.uint8)
    ctx.scope.model.record_type(y.value, codes)
    return y


def _rounded_magnitude(x: Term, numbers: Array) -> Term:
    """The nearest code as a float, as though the exponent had no upper limit."""
    per_binade = int(np.count_nonzero((numbers >= 1) & (numbers < 2)))
    lowest = _BIAS + int(math.log2(numbers[per_binade]))  # subnormals share this exponent
    exponent = Max()(ShiftRight()(Bitcast(DType.int32)(x), _MANTISSA_BITS), lowest)
    binade = Bitcast(DType.float32)(exponent * 2**_MANTISSA_BITS)
    steps = (x < math.inf).where(Round()(x / binade * per_binade), 0)
    return steps + ((exponent - lowest) * per_binade).astype(DType.float32)
