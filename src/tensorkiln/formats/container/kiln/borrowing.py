"""Weights are stored once: a constant that can be had from a packed weight only refers to it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.errors import FormatError
from tensorkiln.formats.documents import Document
from tensorkiln.tensor.dtypes import Array, DType, holds_every_value
from tensorkiln.tensor.memory import raw_bytes

_FORMS = ("plain", "panels", "transposed panels")
_WORTH_BORROWING = 1024  # bytes


@dataclass(frozen=True)
class Borrowed:
    """Stands for an array, which NumPy makes from the program's weight of this `number`."""

    weight: Array
    number: int
    form: str
    dtype: DType
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        try:
            with np.errstate(all="ignore"):  # a loan that is only tried out may overflow
                return self.elements().reshape(self.shape).astype(self.dtype.numpy, copy=False)
        except (TypeError, ValueError, ZeroDivisionError):
            raise FormatError(f"weight {self.number} is not in the form {self.form!r}") from None

    def elements(self) -> Array:
        """Undoes the packing of `backends/cpu/packing.py`, if the weight is in panels."""
        if self.form not in _FORMS:
            raise ValueError(f"there is no form {self.form!r}")
        if self.form == "plain":
            return _numbers(self.weight)
        matrices, panels, taps, steps, width, group = self.weight.shape
        shape = (matrices, taps, steps * group, panels * width)
        columns = math.prod(self.shape) // math.prod(shape[:-1])
        matrix = _numbers(self.weight).transpose(0, 2, 3, 5, 1, 4).reshape(shape)[..., :columns]
        return matrix if self.form == "panels" else matrix.swapaxes(1, 3)


def borrowing(document: Document, weights: Sequence[Array]) -> Document:
    """The document with a `Borrowed` for each array that one of the weights can give back.

    Each is checked byte for byte, so none rests on how the compiler treats a weight.
    """
    weights = list(map(_numbers, weights))
    by_first_element = defaultdict(list)  # every form keeps the first element first
    for number, weight in enumerate(weights):
        if weight.size:
            by_first_element[weight.item(0)].append(number)

    def borrowed(array: Array) -> ArrayLike:
        if array.nbytes <= _WORTH_BORROWING:
            return array
        for number in by_first_element[array.item(0)]:
            for form in _possible_forms(array, weights[number]):
                loan = Borrowed(weights[number], number, form, DType.of(array.dtype), array.shape)
                if np.array_equal(raw_bytes(np.asarray(loan)), raw_bytes(array)):
                    return loan
        return array

    return Document(document.text, tuple(borrowed(np.asarray(it)) for it in document.arrays))


def _numbers(weight: Array) -> Array:
    """Panels of bfloat16 are kept as their bits, which load without importing that type."""
    is_bits = weight.ndim == 6 and weight.dtype == np.uint16
    return weight.view(DType.bfloat16.numpy) if is_bits else weight


def _possible_forms(array: Array, weight: Array) -> Sequence[str]:
    if not holds_every_value(DType.of(weight.dtype), DType.of(array.dtype)):
        return ()
    if weight.ndim == 6:
        _, panels, _, _, width, _ = weight.shape
        columns, rest = divmod(array.size, weight.size // (panels * width))
        if not rest and math.ceil(columns / width) == panels:
            return _FORMS[1:]
    return _FORMS[:1] if array.size == weight.size else ()
