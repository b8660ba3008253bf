"""Weights are stored once: a constant that a packed weight can rebuild only refers to it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.errors import FormatError
from tensorkiln.formats.documents import Document
from tensorkiln.tensor.dtypes import Array, DType, holds_every_value

_FORMS = ("plain", "panels", "transposed panels")
_LARGEST_UNSHARED = 1024  # bytes
_PLAIN_PIECE = 2**16  # elements


@dataclass(frozen=True)
class WeightReference:
    """A lazy array, which `np.asarray` unpacks from the program's weight of this `number`.

    Bytes get an `offset` added, modulo 256: a kernel may have needed another zero point or sign.
    """

    weight: Array
    number: int
    form: str
    dtype: DType
    shape: tuple[int, ...]
    offset: int = 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        try:
            if self.form == "plain":
                return self._converted(_numbers(self.weight).reshape(self.shape))
            if self.form not in _FORMS or math.prod(self.shape) > self.weight.size:
                raise ValueError
            array = np.empty(self.shape, self.dtype.numpy)
            for packed, part in self._pieces(array):
                part[...] = self._converted(packed)
            return array
        except (TypeError, ValueError, ZeroDivisionError):
            raise FormatError(f"weight {self.number} is not in the form {self.form!r}") from None

    def equals(self, array: Array) -> bool:
        """Compares bytes, piece by piece, so that a mismatch costs little."""
        bits = np.dtype(f"u{array.itemsize}")
        return all(
            _is_same_view(packed, part)
            or np.array_equal(self._converted(packed).view(bits), part.view(bits))
            for packed, part in self._pieces(array)
        )

    def _converted(self, part: Array) -> Array:
        with np.errstate(all="ignore"):  # a candidate that does not match may overflow
            shifted = part.astype(np.uint8) + np.uint8(self.offset) if self.offset else part
            return shifted.astype(self.dtype.numpy, copy=False)

    def _pieces(self, array: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the weight, each with the view of the array that has the same elements.

        Panels undo the packing of `backends/cpu/gemm/packing.py`.
        """
        weight = _numbers(self.weight)
        if self.form == "plain":
            for start in range(0, array.size, _PLAIN_PIECE):
                piece = slice(start, start + _PLAIN_PIECE)
                yield weight.reshape(-1)[piece], array.reshape(-1)[piece]
            return
        matrices, panels, taps, steps, width, group = weight.shape
        if self.form == "panels":
            grouped = array.reshape(matrices, taps, steps, group, -1).swapaxes(3, 4)
        else:
            grouped = array.reshape(matrices, -1, steps, group, taps).transpose(0, 4, 2, 1, 3)
        if math.ceil(grouped.shape[3] / width) != panels:
            raise ValueError("the panels do not hold so many columns")
        for panel in range(panels):
            part = grouped[..., panel * width : (panel + 1) * width, :]
            yield weight[:, panel, ..., : part.shape[3], :], part


def with_references(document: Document, weights: Sequence[Array]) -> Document:
    """The document with a `WeightReference` for each array that a weight can rebuild.

    Each is compared byte for byte, so none relies on how the compiler treats a weight.
    """
    numbers = list(map(_numbers, weights))
    by_first_element = defaultdict(list)  # every form keeps the first element first
    for number, weight in enumerate(numbers):
        if weight.size:
            by_first_element[weight.item(0)].append(number)
    byte_panels = [n for n, it in enumerate(numbers) if it.ndim == 6 and it.size and _is_bytes(it)]

    def candidates(array: Array) -> Iterator[tuple[int, int]]:
        """Weights that start as the array does, each with the offset that it needs."""
        for number in by_first_element[array.item(0)]:
            if holds_every_value(DType.of(numbers[number].dtype), DType.of(array.dtype)):
                yield number, 0
        for number in byte_panels if _is_bytes(array) else ():
            yield number, (array.item(0) - numbers[number].item(0)) % 256

    def shared(given: ArrayLike) -> ArrayLike:
        if isinstance(given, WeightReference) and _is_among(given, weights):
            return given
        array = np.asarray(given)
        if array.nbytes <= _LARGEST_UNSHARED:
            return array
        for number, offset in candidates(array):
            for form in _possible_forms(array, numbers[number]):
                reference = WeightReference(
                    weights[number], number, form, DType.of(array.dtype), array.shape, offset
                )
                if reference.equals(np.ascontiguousarray(array, reference.dtype.numpy)):
                    return reference
        return array

    return Document(document.text, tuple(map(shared, document.arrays)))


def _is_among(reference: WeightReference, weights: Sequence[Array]) -> bool:
    return 0 <= reference.number < len(weights) and weights[reference.number] is reference.weight


def _is_same_view(one: Array, other: Array) -> bool:
    """Then nothing need be read, which for a mapped weight would mean the disk."""
    return one.dtype == other.dtype and one.__array_interface__ == other.__array_interface__


def _is_bytes(array: Array) -> bool:
    return array.dtype in (np.int8, np.uint8)


def _numbers(weight: Array) -> Array:
    """Panels of bfloat16 are kept as their bits, which load without importing that type."""
    is_bits = weight.ndim == 6 and weight.dtype == np.uint16
    return weight.view(DType.bfloat16.numpy) if is_bits else weight


def _possible_forms(array: Array, weight: Array) -> Sequence[str]:
    if weight.ndim == 6:
        _, panels, _, _, width, _ = weight.shape
        columns, rest = divmod(array.size, weight.size // (panels * width))
        if not rest and math.ceil(columns / width) == panels:
            return _FORMS[1:]
    return _FORMS[:1] if array.size == weight.size else ()
