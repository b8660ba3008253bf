"""The kernel of the Fourier transform."""

import numpy as np
import pytest
from native import checker, kinds, random
from onnx_runtime import assert_agrees, node_model

from tensorkiln.graph.sizes import fresh_symbol
from tensorkiln.operators.fourier import Fourier
from tensorkiln.tensor.dtypes import DType


@pytest.mark.parametrize(("dtype", "inverse"), [(DType.float32, False), (DType.float64, True)])
def test_free_lengths(dtype, inverse, cpu):
    check_on = checker(Fourier(inverse), random((1, 1, 1), dtype), threads=3)
    for length in *range(1, 40), 77, 97, 400, 1024, 2310, 4099, 40000:
        for rows, parts in (1, 2), (3, 1), (19 if length < 5000 else 0, 2):
            check_on(random((rows, length, parts), dtype))


def test_fixed_lengths_of_real_signals(cpu):
    def spectra(*signals):
        return [Fourier(inverse=number == 3)(it) for number, it in enumerate(signals)]

    lengths, rows = (2, 9, 14, 60, 74, 8192), fresh_symbol()
    shapes = [(rows, length, 1) for length in lengths]
    check_on = checker(spectra, *[random((1, 1, 1))] * len(lengths), shapes=shapes)
    for count in 1, 5, 35:
        results = check_on(*(random((count, length, 1)) for length in lengths))
        assert not results[-1][:, [0, 4096], 1].any()


def test_a_signal_depends_on_no_other():
    x = random((21, 48, 1))
    check_on = checker(Fourier(), x, shapes=[(fresh_symbol(), 48, 1)])
    (alone,) = check_on(x[17:18])
    x[16] = np.nan
    np.testing.assert_array_equal(check_on(x)[0][17], alone[0])


def test_half_a_spectrum_is_not_mirrored():
    source, feeds = node_model("DFT", {"x": random((3, 64, 1))}, onesided=1)
    for dimension, size in zip(
        source.graph.input[0].type.tensor_type.shape.dim, (3, 64, 1), strict=True
    ):
        dimension.dim_value = size
    assert kinds(assert_agrees(source, feeds)) == ["fourier"]
