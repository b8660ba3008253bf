"""Numbers as text, written and read as ONNX Runtime does with C's library."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial

from tensorkiln.errors import DTypeError, RunError
from tensorkiln.tensor.dtypes import DType

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_INTEGER = re.compile(r"\s*([+-]?)0*(\d+)", re.ASCII)
_FLOAT = re.compile(
    r"""\s* [+-]? (?: (?P<hex> 0x (?: [\da-f]+ \.? [\da-f]* | \. [\da-f]+ ) (?: p [+-]? \d+ )? )
                    | (?P<decimal> (?: \d+ \.? \d* | \. \d+ ) (?: e [+-]? \d+ )? )
                    | inf | nan )""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_MAX_DIGITS = 20  # of a 64-bit integer


def formatted(number: float) -> str:
    if isinstance(number, int):
        return f"{number:d}"
    text = f"{number:.8g}"
    return _SPECIAL.get(text, text)


def parser(dtype: DType) -> Callable[[str], float]:
    """Reads the number that a text starts with, as `strtod`, `strtoll` and `strtoull` do."""
    if dtype not in (DType.float64, DType.int64, DType.uint64):
        raise DTypeError(f"text is read as float64, int64 or uint64, and not as {dtype}")
    return _float if dtype.is_float else partial(_integer, dtype)


def _float(text: str) -> float:
    if not (found := _FLOAT.match(text)):
        raise RunError(f"{text!r} is not a number")
    try:
        number = float.fromhex(found[0]) if found["hex"] else float(found[0])
    except OverflowError:
        number = math.inf
    if math.isinf(number) and found.lastgroup:
        raise RunError(f"{text!r} is out of range for float64")
    return number


def _integer(dtype: DType, text: str) -> int:
    if not (found := _INTEGER.match(text)):
        raise RunError(f"{text!r} is not an integer")
    number = int(found[1] + found[2][: _MAX_DIGITS + 1])
    if dtype is DType.uint64 and -(2**64) < number < 0:
        return number + 2**64
    if not dtype.lowest <= number <= dtype.highest:
        raise RunError(f"{text!r} is out of range for {dtype}")
    return number
