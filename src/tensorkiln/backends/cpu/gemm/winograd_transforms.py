"""Winograd's transforms, with which a 3-tap filter takes `n + 2` products for `n` outputs.

They evaluate polynomials at 0, at infinity, and at pairs of opposite points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.llvm import Type, Val
from tensorkiln.tensor.dtypes import Array


@dataclass(frozen=True)
class Transform:
    """`points` has the positive one of each pair."""

    points: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.points)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    def of_filters(self, filters: Array) -> Array:
        """From `[1, 9, channels, columns]` to as many taps as a square has inputs."""
        finite = [0, *(point * sign for point in self.points for sign in (1, -1))]
        scales = [np.prod([at - other for other in finite if other != at]) for at in finite]
        matrix = np.vstack([np.vander(finite, 3, increasing=True) / np.c_[scales], [0, 0, 1]])
        made = np.kron(matrix, matrix) @ filters.reshape(9, -1)
        return made.astype(filters.dtype).reshape(1, -1, *filters.shape[2:])

    def of_inputs(self, line: Sequence[Val]) -> list[Val]:
        ends = _with_square_roots(self.points)
        results = [_weighted(ends, line[0::2])]
        for point in self.points:
            others = _with_square_roots([other for other in self.points if other != point])
            even, odd = _weighted(others, line[2::2]), _weighted(others, line[1::2])
            results += [odd.multiply_add(point, even), odd.multiply_add(-point, even)]
        return [*results, _weighted(ends, line[1::2])]

    def of_sums(self, line: Sequence[Val]) -> list[Val]:
        pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = [
            _weighted([point**power for point in self.points], by_parity[power % 2])
            for power in range(self.outputs)
        ]
        return [results[0] + line[0], *results[1:-1], results[-1] + line[-1]]


# These points lose about four times less to rounding than the usual 1 and 2.
TRANSFORMS = (Transform((1,)), Transform((0.625, 1.5)))


def over_square(
    transform: Callable[[Sequence[Val]], list[Val]],
    side: int,
    vector: Type,
    load: Callable[[Val], Val],
    store: Callable[[Val, Val], None],
    room: Val,
) -> None:
    """Down the columns, then along the rows. Elements are loaded and stored by their numbers."""
    f = room.function
    with f.loop(0, side) as x:
        column = transform([load(x + y * side) for y in range(side)])
        for y, value in enumerate(column):
            f.store(value, room.offset(vector, x + y * side))
    with f.loop(0, len(column)) as number:
        row = [f.load(vector, room.offset(vector, number * side + n)) for n in range(side)]
        for place, value in enumerate(transform(row)):
            store(number * len(column) + place, value)


def _with_square_roots(points: Sequence[float]) -> list[float]:
    """The polynomial whose roots are the squares of these, lowest power first."""
    return list(np.polynomial.polynomial.polyfromroots(np.square(points)))


def _weighted(weights: Sequence[float], values: Sequence[Val]) -> Val:
    *others, (last_weight, last) = zip(weights, values, strict=False)
    total = last * last_weight
    for weight, value in others:
        total = value.multiply_add(weight, total)
    return total
