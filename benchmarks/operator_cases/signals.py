"""Fourier transforms."""

from functools import partial

import numpy as np

from operator_cases import Case, floats

Transform = partial(Case, tolerance=1e-3)  # ONNX Runtime is off by 1e-4 at prime lengths
HALF = "DFT<onesided=1>(x)"


def _short_time(samples, length, step):
    window = np.hanning(length).astype(np.float32)
    return Transform(
        "STFT(x, step, w)", label=f"STFT of {length}", x=floats(1, samples, 1), step=step, w=window
    )


CASES = [
    *(Transform(HALF, x=floats("100", length, 1)) for length in (400, 512, 1024, 2048, 4096, 1009)),
    *(Transform("DFT(x)", x=floats(64, length, 2)) for length in (64, 1024, 4096, 257)),
    *(Transform("DFT(x)", x=floats(1, length, 2)) for length in (512, 4096, 65536)),
    Transform("DFT(x)", x=floats(64, 512, 1)),
    Transform("DFT<inverse=1>(x)", x=floats(100, 1024, 2)),
    Transform("DFT<inverse=1, onesided=1>(x)", x=floats(100, 513, 2)),
    Transform("DFT(x, , axis)", x=floats(4, 128, 128, 2), axis=1),
    Transform("DFT(x)", x=floats(32, 256, 2, dtype="float64")),
    *(
        Transform(HALF, x=floats(rows, length, 1))
        for rows in (1, 32)
        for length in ("1024", "1009")
    ),
    _short_time("48000", 400, 160),
    _short_time("160000", 512, 160),
    _short_time("220500", 2048, 512),
    _short_time("24000", 20, 5),
]
