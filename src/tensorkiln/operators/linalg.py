"""Matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from tensorkiln.graph import TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards, broadcast_shapes
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
from tensorkiln.operators.quantization import centred
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import FLOATS, NUMBERS, Array, DType

_INNER_SIZES = "inner sizes differ: {} and {}"


@operator
class MatMul(Op):
    """`np.matmul`. The primitive form has two inputs of rank 2 or more."""

    accepts = NUMBERS
    samples: ClassVar[Sequence[Sample]] = (
        Sample((13, 29), (29, 83)),
        Sample((2, 1, 7, 5), (3, 5, 19)),
        Sample((3, 4, 9), (9, 33)),
        Sample((9,), (2, 9, 3)),
        Sample((4, 9), (9,)),
        Sample((2, 0), (0, 3)),
    )

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        a.require_rank(1, "the first input", or_more=True)
        b.require_rank(1, "the second input", or_more=True)
        columns = b.shape[-1:] if b.rank > 1 else ()
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType(common_dtype(a, b), batch + a.shape[-2:-1] + columns)

    def guards(self, a: TensorType, b: TensorType) -> Iterator[Guard]:
        yield guards.equal(a.shape[-1], b.shape[max(b.rank - 2, 0)], _INNER_SIZES)
        batches = [a.shape[:-2], b.shape[:-2]]
        yield from broadcast_guards(batches, broadcast_shapes(*batches))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def longest_sum(self, a: Array, b: Array) -> int:
        return int(a.shape[-1])

    def decompose(self, a: Term, b: Term) -> Term | None:
        if b.rank == 1:
            return self(a, b.unsqueeze(1)).squeeze(-1)
        return self(a.unsqueeze(0), b).squeeze(-2) if a.rank == 1 else None

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        if b.rank == 1:
            return upstream.unsqueeze(-1) * b, upstream.unsqueeze(-1) * a
        if a.rank == 1:
            return (b @ upstream.unsqueeze(-1)).squeeze(-1), a.unsqueeze(1) * upstream.unsqueeze(-2)
        d_a = upstream @ b.transposed()
        if b.rank == 2:  # one GEMM, in place of a batch of them and a sum
            a, upstream = a.merge_axes(0, a.rank - 1), upstream.merge_axes(0, y.rank - 1)
        return d_a, a.transposed() @ upstream


@operator
class ByteMatMul(MatMul):
    """uint8 by int8, summed exactly in int32, as stored graphs may spell it."""

    accepts = frozenset({DType.uint8})
    samples = (
        Sample((2, 13, 29), (np.arange(29 * 83) * 37).astype(np.int8).reshape(29, 83)),
        Sample((3, 64), np.full((64, 16), -128, np.int8)),
    )

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require_dtype(b, frozenset({DType.int8}), "the second input")
        a.require_rank(2, "the first input", or_more=True)
        b.require_rank(2, "the second input", or_more=True)
        return super().infer(a.with_dtype(DType.int32), b.with_dtype(DType.int32))

    def reference(self, a: Array, b: Array) -> Array:
        exact = a.astype(np.float64) @ b.astype(np.float64)  # NumPy's integer product is slow
        return np.asarray(exact.astype(np.int64).astype(np.int32))

    def decompose(self, a: Term, b: Term) -> Term:
        return centred(a) @ centred(b)


@operator
class Gemm(Op):
    """`alpha * a @ b + beta * c`, where either matrix may be stored transposed."""

    alpha: float = 1.0
    beta: float = 1.0
    transpose_a: bool = False
    transpose_b: bool = False
    accepts = FLOATS
    samples = (
        Sample((7, 9), (9, 21)),
        Sample((9, 7), (21, 9), (21,), alpha=0.5, beta=2.0, transpose_a=True, transpose_b=True),
    )

    def infer(self, a: TensorType, b: TensorType, c: TensorType | None = None) -> TensorType:
        a.require_rank(2, "the first input")
        b.require_rank(2, "the second input")
        shape = (a.shape[self.transpose_a], b.shape[not self.transpose_b])
        return TensorType(common_dtype(a, b, c), shape)

    def guards(self, a: TensorType, b: TensorType, c: TensorType | None = None) -> Iterator[Guard]:
        yield guards.equal(a.shape[not self.transpose_a], b.shape[self.transpose_b], _INNER_SIZES)
        if c is not None:
            yield from broadcast_guards([c.shape], self.infer(a, b).shape)

    def reference(self, a: Array, b: Array, c: Array | None = None) -> Array:
        product = (a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b)
        return np.asarray(self.alpha * product + (0 if c is None else self.beta * c))

    def longest_sum(self, a: Array, *others: Array) -> int:
        return int(a.shape[not self.transpose_a])

    def decompose(self, a: Term, b: Term, c: Term | None = None) -> Term:
        left = a.transpose(1, 0) if self.transpose_a else a
        right = b.transpose(1, 0) if self.transpose_b else b
        product = (left @ right) * self.alpha
        return product if c is None else product + (c * self.beta).expand(product.shape)


@operator
class Det(Op):
    """The determinant of each matrix in the last two axes."""

    accepts = FLOATS
    samples: ClassVar[Sequence[Sample]] = (Sample((2, 3, 3)),)

    def infer(self, x: TensorType) -> TensorType:
        x.require_rank(2, or_more=True)
        return x.with_shape(x.shape[:-2])

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield guards.equal(x.shape[-2], x.shape[-1], "a {} by {} matrix is not square")

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream.unsqueeze(-2, -1) * Cofactors()(x)


@operator
class Cofactors(Det):
    """The gradient of the determinant, and its directional derivatives along the `directions`.

    It never divides by the determinant, so it is right for singular matrices too.
    """

    samples = (Sample((2, 3, 3)), Sample((2, 3, 3), (2, 3, 3)), Sample((4, 4), (4, 4), (4, 4)))

    def infer(self, x: TensorType, *directions: TensorType) -> TensorType:
        x.require_rank(2, or_more=True)
        common_dtype(x, *directions)
        return x

    def guards(self, x: TensorType, *directions: TensorType) -> Iterator[Guard]:
        yield from super().guards(x)
        yield from broadcast_guards([it.shape for it in directions], x.shape)

    def reference(self, x: Array, *directions: Array) -> Array:
        is_finite = np.isfinite(x).all((-2, -1), keepdims=True)
        left, scales, right = np.linalg.svd(np.where(is_finite, x, 0).astype(np.float64))
        broadcast = [np.broadcast_to(it, x.shape) for it in directions]
        inner = _diagonal_cofactors(scales, [left.mT @ it @ right.mT for it in broadcast])
        sign = np.sign(np.linalg.det(left @ right))[..., None, None]
        result = np.where(is_finite, sign * (left @ inner @ right), np.nan)
        for direction in broadcast:  # it is a gradient, so 0 absorbs
            result = np.where(direction.any((-2, -1), keepdims=True), result, 0)
        return result

    def gradient(self, upstream: Term, y: Term, x: Term, *directions: Term) -> Gradients:
        """Derivatives are symmetric in their directions, so `upstream` can stand in for any."""
        others = [directions[:port] + directions[port + 1 :] for port in range(len(directions))]
        return [self(x, upstream, *it) for it in (directions, *others)]


def _diagonal_cofactors(diagonal: Array, directions: Sequence[Array]) -> Array:
    """Cofactors at a diagonal matrix, by Leibniz's formula.

    Each term takes one element of the result and one of each direction, from distinct rows and a
    permutation of those as columns, and the diagonal's elements from all the other rows.
    """
    count, size = len(directions) + 1, diagonal.shape[-1]
    others, rows = _products_of_others(diagonal, count), range(count)
    result = np.zeros((*diagonal.shape, size))
    for columns in itertools.permutations(rows):
        factors: list[Any] = [others, [..., *rows]]
        for row, direction in enumerate(directions, 1):
            factors += [direction, [..., row, columns[row]]]
        sign = (-1) ** sum(a > b for a, b in itertools.combinations(columns, 2))
        if columns[0] == 0:
            result += sign * np.einsum(*factors, [..., 0])[..., None] * np.eye(size)
        else:
            result += sign * np.einsum(*factors, [..., 0, columns[0]])
    return result


def _products_of_others(x: Array, count: int) -> Array:
    """For each tuple of `count` indices, the product of all other elements; 0 if one repeats."""
    indices: tuple[Array, ...] = np.indices(x.shape[-1:] * count, sparse=True)

    def sum_of_others(terms: Array) -> Array:
        total = terms.sum(-1).reshape(*x.shape[:-1], *[1] * count)
        return np.asarray(reduce(np.subtract, (terms[..., it] for it in indices), total))

    vanishes = sum_of_others((x == 0).astype(int)) > 0
    for one, other in itertools.combinations(indices, 2):
        vanishes |= one == other
    return np.where(vanishes, 0, np.exp(sum_of_others(np.log(np.where(x == 0, 1, x)))))
