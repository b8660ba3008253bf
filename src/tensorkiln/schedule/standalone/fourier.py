"""The fast Fourier transform. Its tables are ordinary tensors, which fold if the length is fixed.

A length with a large prime factor is transformed by Bluestein's method: as a convolution with a
*chirp*, which two transforms of a greater length compute.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorkiln.graph import Size, TensorType, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.elementwise import Cos, Min, Rem, ShiftRight
from tensorkiln.operators.fourier import Fourier
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.operators.terms import concatenate
from tensorkiln.passes.rewriter import Outcome
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone
from tensorkiln.tensor.dtypes import Array, DType

# Lengths that are this short, or that divide this number, need no chirp.
_SHORT, _SMOOTH = 32, 2**22 * 3**5 * 5**6 * 7**2 * 11 * 13
_PADDED_LENGTHS = np.outer(2 ** np.arange(3, 31), [8, 9, 10, 12, 15]).ravel()
_ROUNDING = 1e-14  # of a cosine that should be 0


@dataclass(frozen=True)
class FastFourier(Standalone):
    """`Fourier`, given the roots of unity, and for Bluestein's method a chirp and its spectrum.

    Those three are `[length, 2]`. If the roots are as many as the samples, the others are unused. A
    real signal has an even length and no chirp, and gives only the first half of its spectrum.
    """

    inverse: bool = False
    arity = (2, 4)

    def infer(self, x: TensorType, *tables: TensorType) -> TensorType:
        *batch, length, parts = x.shape
        return x.with_shape((*batch, length // 2 + 1 if parts == 1 else length, 2))

    def reference(self, x: Array, *tables: Array) -> Array:
        spectrum = Fourier(self.inverse).reference(x)
        return spectrum[..., : x.shape[-2] // 2 + 1, :] if x.shape[-1] == 1 else spectrum


@own_kernels.on(Fourier)
def transform_by_factors(op: Fourier, x: Term) -> Outcome:
    writer, (length, parts) = x.writer, x.shape[-2:]
    padded, transform = _padded_length(writer, length), FastFourier(op.inverse)
    roots = _phasors(writer, padded, x.dtype)
    if parts == 1 and padded == length and length % 2 == 0:
        half, mirrored = transform(x, roots), length // 2 - 1
        conjugates = half.slice(-2, mirrored, mirrored, -1) * writer.constant([1, -1], x.dtype)
        return concatenate([half, conjugates], -2)
    x = x.pad_axis(-1, 0, 2 - parts).reshape((*x.shape[:-1], 2))
    if padded == length:
        return transform(x, roots)
    copies = sizes.clamp(padded - length, 0, 1)  # a free length may turn out to need none
    chirp = _phasors(writer, copies * padded, x.dtype, length).reshape((copies, padded, 2))
    return transform(x, roots, chirp, FastFourier()(chirp, roots))


def _padded_length(writer: Writer, length: Size) -> Size:
    """The length of the transforms that the kernel carries out."""
    if isinstance(length, int):
        is_direct = length <= _SHORT or _SMOOTH % length == 0
        return length if is_direct else int(_PADDED_LENGTHS[2 * length <= _PADDED_LENGTHS].min())
    given, choices = writer.sizes([length], ()), writer.constant(_PADDED_LENGTHS)
    enough = (choices >= given * 2).where(choices, choices.dtype.highest).min([0])
    needs_no_chirp = (given <= _SHORT) | Rem()(_SMOOTH, given).equals(0)
    padded = sizes.fresh_symbol("padded")
    ReadSizes((padded,)).results(needs_no_chirp.where(given, enough))
    return padded


def _phasors(writer: Writer, count: Size, dtype: DType, chirp_length: Size | None = None) -> Term:
    """`exp(-2πi j / count)` for each `j`; or the chirp `exp(-πi j² / length)`, wrapped around."""
    numbers = writer.iota(2 * count)  # flat, since a last axis of 2 would not fill a vector
    places, part = ShiftRight()(numbers, 1), (numbers & 1).astype(DType.float64)
    steps, period = places, count
    if chirp_length is not None:
        places, period = Min()(places, places.coerce(count) - places), 2 * chirp_length
        steps = Rem()(places * places, period)
    parts = Cos()((steps.astype(DType.float64) / period + part / 4) * math.tau)
    is_kept = abs(parts) > _ROUNDING
    if chirp_length is not None:
        is_kept &= places < chirp_length
    return is_kept.where(parts, 0).astype(dtype).reshape((count, 2))
