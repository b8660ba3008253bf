"""Winograd's minimal filtering: the transforms of filters, inputs and outputs, for 3 taps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.tensor.dtypes import Array


@dataclass(frozen=True)
class Transform:
    """The 1-D transforms F(n, 3), which take `n + 2` multiplications for `n` outputs.

    They evaluate polynomials at 0, at infinity, and at plus and minus each of the `points`.
    """

    points: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.points)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def _denominators(self) -> list[float]:
        """Of Lagrange's interpolation, at each of the finite points."""
        finite = self._finite_points
        return [math.prod(at - other for other in finite if other != at) for at in finite]

    @property
    def _finite_points(self) -> list[float]:
        return [0, *(point * sign for point in self.points for sign in (1, -1))]

    @property
    def _filter_matrix(self) -> Array:
        powers = np.vander(self._finite_points, 3, increasing=True)
        return np.vstack([powers / np.c_[self._denominators], [0, 0, 1]])

    @property
    def filter_transform(self) -> Array:
        """The matrix that takes a filter's nine taps to `inputs**2` positions."""
        return np.kron(self._filter_matrix, self._filter_matrix).astype(np.float32)

    def transform_inputs(self, line: Sequence[Val]) -> list[Val]:
        ends = _polynomial_with_roots(self.points)
        results = [_dot(ends, line[0::2])]
        for point in self.points:
            others = _polynomial_with_roots([other for other in self.points if other != point])
            even, odd = _dot(others, line[2::2]), _dot(others, line[1::2])
            results += [odd.multiply_add(point, even), odd.multiply_add(-point, even)]
        return [*results, _dot(ends, line[1::2])]

    def transform_outputs(self, line: Sequence[Val]) -> list[Val]:
        pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = [
            _dot([point**power for point in self.points], by_parity[power % 2])
            for power in range(self.outputs)
        ]
        return [results[0] + line[0], *results[1:-1], results[-1] + line[-1]]


@dataclass(frozen=True)
class IntegerTransform(Transform):
    """The same without fractions, and so exact. Transformed bytes fit in int16.

    Filters are multiplied by the common denominator, and `unscaled` divides the outputs by it. The
    point at infinity gets a part of that factor, its `boost`, only with the outputs.
    """

    boost: int = 1

    @property
    def _factor(self) -> int:
        return math.lcm(*map(int, self._denominators))

    @property
    def _shift(self) -> int:
        """The power of two in the factor of a 2-D transform."""
        return 2 * ((self._factor & -self._factor).bit_length() - 1)

    @property
    def largest_output(self) -> int:
        """Sums may wrap around on the way, but the result must keep its top bits."""
        return (1 << 31 - self._shift) - 1

    @property
    def _filter_matrix(self) -> Array:
        matrix: Array = np.rint(super()._filter_matrix * self._factor)
        matrix[-1] /= self.boost
        return matrix

    def transform_outputs(self, line: Sequence[Val]) -> list[Val]:
        return super().transform_outputs([*line[:-1], line[-1] * self.boost])

    def unscaled(self, output: Val) -> Val:
        """An exact division: by an odd number, that is a multiplication modulo 2**32."""
        odd = self._factor**2 >> self._shift
        return (output * pow(odd, -1, 2**32)).binary("ashr", self._shift)


# These points lose about four times less to rounding than the usual 1 and 2.
FLOAT_TRANSFORMS = (Transform((1,)), Transform((0.625, 1.5)))
INTEGER_TRANSFORMS = (IntegerTransform((1,)), IntegerTransform((1, 2), boost=4))


def _polynomial_with_roots(points: Sequence[float]) -> list[float]:
    """The coefficients, lowest power first, of the polynomial whose roots are `points**2`."""
    return list(np.atleast_1d(np.poly(np.square(points)))[::-1])


def _dot(weights: Sequence[float], values: Sequence[Val]) -> Val:
    *others, (last_weight, last) = zip(weights, values, strict=False)
    total = last * last_weight
    for weight, value in others:
        total = value.multiply_add(weight, total)
    return total
