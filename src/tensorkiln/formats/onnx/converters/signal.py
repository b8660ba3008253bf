"""Fourier transforms, window functions and mel filters."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.errors import LimitError, ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Cos
from tensorkiln.operators.fourier import Fourier
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import Unfold, Window
from tensorkiln.tensor.dtypes import DType

_MAX_MEL_BANDS = 2**16
_COSINE_WEIGHTS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),  # until opset 29 made them attributes
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


def _with_length(x: Term, length: Size) -> Term:
    """Signals of `[..., samples, parts]`, cut or padded to a length."""
    kept = sizes.minimum(x.shape[-2], length)
    return x.slice(-2, 0, kept).pad_axis(-2, 0, length - kept)


@converts("DFT")
def dft(
    ctx: NodeContext,
    x: Term,
    dft_length: Term | None = None,
    axis: Term | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Term:
    along = x.type.axis(-2 if axis is None else ctx.integer(axis))
    if along == x.rank - 1:
        raise ShapeError("the last axis holds the real and imaginary parts")
    signals = x.moveaxis(along, -2)
    length = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = length if dft_length is None else ctx.dimension(ctx.size(dft_length))
    if inverse and onesided:
        half = _with_length(signals, length // 2 + 1)
        mirrored = half.slice(-2, (length - 1) // 2, (length - 1) // 2, -1)
        whole = concatenate([half, mirrored * ctx.writer.constant([1, -1], x.dtype)], -2)
        return Fourier(inverse=True)(whole).slice(-1, 0, 1).moveaxis(-2, along)
    spectrum = Fourier(bool(inverse))(_with_length(signals, length))
    return (spectrum.slice(-2, 0, length // 2 + 1) if onesided else spectrum).moveaxis(-2, along)


@converts("STFT")
def stft(
    ctx: NodeContext,
    signal: Term,
    frame_step: Term,
    window: Term | None = None,
    frame_length: Term | None = None,
    *,
    onesided: int,
) -> Term:
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    default = window.shape[0] if window else signal.shape[1]
    length = ctx.integer(frame_length) if frame_length else ctx.fixed(default)
    unfold = Unfold((Window(length, ctx.integer(frame_step)),))
    frames = unfold(signal.transpose(0, 2, 1)).transpose(0, 2, 3, 1)
    spectrum = Fourier()(frames * window.unsqueeze(1) if window else frames)
    spectrum = spectrum.slice(2, 0, length // 2 + 1) if onesided else spectrum
    is_real = signal.shape[2] == 1
    return (
        _with_principal_phase(spectrum, length) if is_real and length & (length - 1) else spectrum
    )


def _with_principal_phase(spectrum: Term, length: int) -> Term:
    """The bins that are exactly real get an imaginary part, far below rounding, of the other sign.

    PyTorch exports atan2 in a form that gives -pi for a negative real number, where the model was
    trained on +pi. In ONNX Runtime rounding hides that, unless the length is a power of two.
    """
    real, imaginary = spectrum.slice(3, 0, 1), spectrum.slice(3, 1, 1)
    is_real = (spectrum.positions(2) * 2 % length).equals(0)
    return concatenate([real, is_real.where(real * -(2.0**-60), imaginary)], 3)


@converts(*_COSINE_WEIGHTS)
def cosine_window(
    ctx: NodeContext,
    size: Term,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float | None = None,
    beta: float = 0.0,
) -> Term:
    dtype, length = element_type(output_datatype), ctx.dimension(ctx.size(size))
    places = ctx.writer.iota(length).astype(dtype if dtype is DType.float64 else DType.float32)
    angles = places * math.tau / (length if periodic else length - 1)
    level, *weights = _COSINE_WEIGHTS[ctx.op_type] if alpha is None else (alpha, -beta)
    waves = [Cos()(angles * harmonic) * weight for harmonic, weight in enumerate(weights, 1)]
    return sum(reversed(waves), angles.coerce(level)).astype(dtype)


@converts("MelWeightMatrix")
def mel_weights(ctx: NodeContext, *inputs: Term, output_datatype: int) -> Term:
    bands, length, rate = map(ctx.integer, inputs[:3])
    if min(bands, length, rate) < 1:
        raise ShapeError("the bands, the length and the sample rate must be positive")
    if bands > _MAX_MEL_BANDS:
        raise LimitError(f"{bands} bands are beyond the limit of {_MAX_MEL_BANDS}")
    low, high = (2595 * np.log10(1 + float(ctx.constant(it).item()) / 700) for it in inputs[3:])
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, centre, right = (ctx.writer.constant(edges[n : n + bands]) for n in range(3))
    bins = ctx.writer.iota(length // 2 + 1).astype(DType.float64).unsqueeze(1)
    slopes = (bins < centre).where(
        (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    weights = bins.equals(centre).where(1, ((bins > left) & (bins < right)).where(slopes, 0))
    return weights.astype(element_type(output_datatype))
