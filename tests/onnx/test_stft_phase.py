"""The phase that vocoders such as Kokoro's take of a short-time Fourier transform."""

import numpy as np
from onnx_models import floats
from onnx_runtime import assert_agrees, node_model


def test_a_negative_real_bin_has_the_phase_that_the_model_was_trained_on(backend):
    inputs = {"x": floats(1, 200), "step": 5, "window": np.hanning(20).astype(np.float32)}
    source, feeds = node_model("STFT", inputs, stored=["step", "window"])
    (spectrum,) = assert_agrees(source, feeds, backend).run(feeds).values()
    real, imaginary = spectrum[0, :, [0, 10]].T
    exported_atan2 = (
        np.arctan(imaginary / real) + (real < 0) * np.where(imaginary > 0, 1, -1) * np.pi
    )
    np.testing.assert_allclose(exported_atan2, np.angle(real), atol=1e-6)
    assert (real < 0).any(axis=0).all()
