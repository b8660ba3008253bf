"""The discrete Fourier transform."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkiln.graph import TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import FLOATS, Array, DType

_LONGEST_BY_PRODUCT = 1024  # for a back end that has no FFT: beyond it, NumPy's beats a GEMM


@operator
class Fourier(Op):
    """Transforms `[..., samples, parts]`. The parts are (real) or (real, imaginary)."""

    inverse: bool = False
    accepts = FLOATS
    samples = (Sample((3, 10, 1)), Sample((7, 2), inverse=True))

    def infer(self, x: TensorType) -> TensorType:
        x.require_rank(2, or_more=True)
        return x.with_size(-1, 2)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield guards.at_most(1, x.shape[-2], "the signal is empty")
        yield guards.at_most(1, x.shape[-1], "the signal has no real part")
        yield guards.at_most(x.shape[-1], 2, "a complex number cannot have {} parts")

    def reference(self, x: Array) -> Array:
        signal = x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]
        spectrum = np.fft.ifft(signal) if self.inverse else np.fft.fft(signal)
        return np.stack([spectrum.real, spectrum.imag], -1)

    def decompose(self, x: Term) -> Term | None:
        length, parts = x.shape[-2:]
        if (
            not isinstance(length, int)
            or not isinstance(parts, int)
            or length > _LONGEST_BY_PRODUCT
        ):
            return None
        impulses = np.eye(length * parts).reshape(-1, length, parts)
        responses = x.writer.constant(self.reference(impulses).reshape(-1, 2 * length))
        spectrum = x.merge_axes(x.rank - 2, x.rank).astype(DType.float64) @ responses
        return spectrum.astype(x.dtype).split_axis(-1, (length, 2))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        length, parts = x.shape[-2:]
        back = Fourier(not self.inverse)(upstream).slice(-1, 0, parts)
        return back / length if self.inverse else back * length
