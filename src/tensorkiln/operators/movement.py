"""Index maps: operators that rearrange elements without computing on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Shape, Size, TensorType, Value, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators.base import Op, Sample, common_dtype, operator
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import Array


class Movement(Op):
    computes = False
    takes_strings = True

    def contents(self, *inputs: Array) -> Array | None:
        if self.symbols:
            return None
        return np.asarray(self.reference(*(x.astype(object) for x in inputs)), object)


class View(Movement):
    """An index map with one input, which a reader can look through at no cost."""


def not_negative(shape: Iterable[Size]) -> Iterator[Guard]:
    return (guards.at_most(0, size, "the size {1} is negative") for size in shape)


@operator
class Reshape(View):
    shape: Shape
    samples = (
        Sample((6, 35), shape=(2, 3, 5, 7)),
        Sample((4, 9), shape=(6, 1, 6)),
        Sample((0, 3), shape=(5, 0)),
    )

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from not_negative(self.shape)
        yield guards.equal(x.size, sizes.product(self.shape), "cannot reshape {} elements into {}")

    def reference(self, x: Array) -> Array:
        return x.reshape(sizes.fixed(self.shape))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream.reshape(x.shape)


@operator
class Transpose(View):
    """Axis `i` of the result is axis `perm[i]` of the input."""

    perm: tuple[int, ...]
    samples = (Sample((19, 37), perm=(1, 0)), Sample((2, 3, 5, 17), perm=(2, 0, 1, 3)))

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.perm) != list(range(x.rank)):
            raise ShapeError(f"{list(self.perm)} is not a permutation of {x.rank} axes")
        return x.with_shape(x.shape[axis] for axis in self.perm)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream.transpose(*map(self.perm.index, range(x.rank)))


@operator
class Expand(View):
    shape: Shape
    samples = (Sample((3, 1), shape=(2, 3, 37)), Sample((), shape=(5,)), Sample((1,), shape=(0,)))

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from not_negative(self.shape)
        yield from broadcast_guards([x.shape], self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, sizes.fixed(self.shape))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream


@operator
class Slice(View):
    """`count` elements along an axis, from `start`, `step` apart."""

    axis: int
    start: Size
    count: Size
    step: Size = 1
    samples = (
        Sample((4, 41), axis=1, start=3, count=35),
        Sample((4, 41), axis=-1, start=40, count=21, step=-2),
        Sample((9, 5), axis=0, start=1, count=3, step=3),
        Sample((3, 5), axis=0, start=3, count=0),
    )

    def infer(self, x: TensorType) -> TensorType:
        return x.with_size(self.axis, self.count)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from not_negative([self.count])
        size = x.shape[self.axis]
        last = self.start + (self.count - 1) * self.step
        first, last = (self.start, last) if sizes.at_most(0, self.step) else (last, self.start)
        inside = sizes.minimum(first, size - 1 - last)
        if not isinstance(self.step, int):
            inside = sizes.minimum(inside, last, size - 1 - first)
        message = "cannot take {} elements from position {} of {}"
        yield Guard(sizes.maximum(inside, -self.count), message, (self.count, self.start, size))

    def reference(self, x: Array) -> Array:
        start, count, step = sizes.fixed((self.start, self.count, self.step))
        before = (slice(None),) * (self.axis % x.ndim)
        return x[*before, start :: step or 1][*before, :count]

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        if self.step not in (1, -1):
            indices = x.writer.iota(self.count) * self.step + self.start
            zeros = x.zeros().moveaxis(self.axis, 0)
            rows = upstream.moveaxis(self.axis, 0)
            return Put(distinct=True)(zeros, rows, indices).moveaxis(0, self.axis)
        first = self.start if self.step == 1 else self.start - self.count + 1
        padding = x.shape[self.axis] - self.count
        before = sizes.clamp(first, 0, padding)  # an empty slice may start anywhere
        forwards = upstream if self.step == 1 else upstream.flip(self.axis)
        return forwards.pad_axis(self.axis, before, padding - before)


@operator
class Pad(Movement):
    """Pads axis `i` with `before[i]` and `after[i]` copies of a scalar."""

    before: Shape
    after: Shape
    samples = (
        Sample((3, 21), (), before=(1, 18), after=(2, 3)),
        Sample((0, 2), (), before=(1, 0), after=(1, 0)),
    )

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        fill.require_rank(0, "the fill")
        if not len(self.before) == len(self.after) == x.rank:
            raise ShapeError(f"padding must be given for each of {x.rank} axes")
        shape = map(sizes.total, zip(self.before, x.shape, self.after, strict=True))
        return TensorType(common_dtype(x, fill), tuple(map(sizes.grouped, shape)))

    def guards(self, x: TensorType, fill: TensorType) -> Iterator[Guard]:
        return not_negative(self.before + self.after)

    def reference(self, x: Array, fill: Array) -> Array:
        before, after = sizes.fixed(self.before), sizes.fixed(self.after)
        result = np.full(tuple(map(sum, zip(before, x.shape, after, strict=True))), fill, x.dtype)
        result[tuple(slice(n, n + size) for n, size in zip(before, x.shape, strict=True))] = x
        return result

    def gradient(self, upstream: Term, y: Term, x: Term, fill: Term) -> Gradients:
        inner = upstream
        for axis, (before, size) in enumerate(zip(self.before, x.shape, strict=True)):
            inner = inner.slice(axis, before, size)
        return inner, upstream * self(x.zeros(), 1)


@operator
class Concat(Movement):
    axis: int
    samples = (
        Sample((2, 19), (2, 0), (2, 5), (2, 33), axis=-1),
        Sample((2, 37), (3, 37), axis=0),
    )

    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        common_dtype(first, *others)
        axis = first.axis(self.axis)
        for x in others:
            x.require_rank(first.rank, "every input")
        ends = sizes.running_totals(x.shape[axis] for x in (first, *others))
        return first.with_size(axis, ends[-1])

    def guards(self, first: TensorType, *others: TensorType) -> Iterator[Guard]:
        for x in others:
            for axis, (size, wanted) in enumerate(zip(x.shape, first.shape, strict=True)):
                if axis != first.axis(self.axis):
                    yield guards.equal(wanted, size, f"sizes on axis {axis} differ: {{}} and {{}}")

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def gradient(self, upstream: Term, y: Term, *inputs: Term) -> Gradients:
        counts = [x.shape[self.axis] for x in inputs]
        spans = zip(sizes.running_totals(counts), counts, strict=False)
        return [upstream.slice(self.axis, start, count) for start, count in spans]


def appended_pieces(value: Value) -> list[Value]:
    """The value that a chain of concatenations on axis 0 starts from, and then what they add."""
    added: list[Value] = []
    while (node := value.producer) and node.op == Concat(0):
        value = node.inputs[0]
        added += reversed(node.inputs[1:])
    return [value, *reversed(added)]
