"""Packing constant weights into panels, at once or in the background."""

import numpy as np
import pytest

from tensorkiln.backends.cpu.gemm import packing
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.runtime import background
from tensorkiln.runtime.background import Background

NR = 16


def random_weights(shape, dtype):
    return np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "kr"), [(np.float32, 1), (np.int8, 4)])
@pytest.mark.parametrize("columns", [5, NR, 300 * NR + 3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_panels_hold_the_columns_and_then_zeros(dtype, kr, columns, is_transposed, monkeypatch):
    monkeypatch.setattr(packing, "_BYTES_PER_JOB", 2**19)
    weights = random_weights((2, 3, 40, columns), dtype)
    given = np.ascontiguousarray(weights.swapaxes(2, 3)).swapaxes(2, 3)
    with Background() as jobs:
        panels = WeightPacker(jobs).pack(given if is_transposed else weights, NR, kr).data
    padded = np.pad(weights, [(0, 0)] * 3 + [(0, -columns % NR)])
    expected = padded.reshape(2, 3, -1, kr, padded.shape[-1] // NR, NR).transpose(0, 4, 1, 2, 5, 3)
    assert np.array_equal(panels, expected)


def test_an_equal_copy_shares_panels_that_are_still_to_be_packed(monkeypatch):
    monkeypatch.setattr(background, "start_thread", lambda work: False)
    weights = random_weights((1, 1, 512, 512), np.float32)
    with Background() as jobs:
        packer = WeightPacker(jobs)
        assert packer.pack(weights, NR, 1) is packer.pack(weights.copy(), NR, 1)
