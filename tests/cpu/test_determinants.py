"""The kernel of Det."""

import numpy as np
import pytest
from native import checker, random

from tensorkiln.operators.linalg import Det
from tensorkiln.tensor.dtypes import DType


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64])
def test_any_order(dtype, cpu):
    check_on = checker(Det(), random((1, 1, 1), dtype), threads=3)
    for order in *range(11), 16, 17, 37:
        check_on(random((40, order, order), dtype))


def test_awkward_matrices():
    check_on = checker(Det(), np.eye(1))
    singular, with_nan = np.ones((12, 12)), np.eye(3)
    with_nan[2, 1] = np.nan
    assert check_on(singular)[0] == 0
    assert check_on(np.eye(10)[::-1])[0] == -1
    assert np.isnan(check_on(with_nan)[0])
    assert check_on(np.diag([1e300, 1e300, 1e-300, 1e-300, 1e-300, 1e300]))[0] == pytest.approx(1)
    assert check_on(np.diag([1e300, -1e300]))[0] == -np.inf
