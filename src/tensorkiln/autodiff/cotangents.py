"""Arithmetic on cotangents: reducing them to shape, summing them, and multiplying by them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.graph import Graph, Shape, Value, sizes
from tensorkiln.operators import OPERATORS, Op, Term, Writer
from tensorkiln.operators.absorbing_products import Absorbing
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.inliner import inline
from tensorkiln.operators.movement import Expand, Pad, Reshape
from tensorkiln.operators.terms import match_producer

Cotangents: TypeAlias = Sequence[Term | None]  # None stands for zero
Pullback: TypeAlias = Callable[[Writer, Cotangents], Cotangents]  # from results' to inputs'


def unbroadcast(cotangent: Term, shape: Shape) -> Term:
    """Sum over the axes that were broadcast. Whether a free size is 1 is known only at run time."""
    if cotangent.rank < len(shape):
        cotangent = cotangent.expand(shape)
    if extra := cotangent.rank - len(shape):
        cotangent = cotangent.sum(range(extra))
    pairs = list(enumerate(zip(shape, cotangent.shape, strict=True)))
    if ones := [axis for axis, (size, whole) in pairs if size == 1 != whole]:
        cotangent = cotangent.sum(ones, keepdims=True)
    for axis, (size, whole) in pairs:
        if size not in (1, whole) and whole != 1:
            cotangent = cotangent.split_axis(axis, (whole // sizes.maximum(size, 1), size)).sum(
                [axis]
            )
    return cotangent.expand(shape)


def accumulate(total: Term, cotangent: Term) -> Term:
    """Add two cotangents, by scattering if one is sparse.

    The backward pass of a loop that reads `x[i]` then does not touch all of `x` in each iteration.
    """
    for dense, sparse in (total, cotangent), (cotangent, total):
        if (scatters := _as_scatter_adds(sparse)) is not None:
            for shape, operands in reversed(scatters):
                dense = Put("add")(dense.reshape(shape), *operands)
            return dense.reshape(total.shape)
    return cotangent + total


def _as_scatter_adds(cotangent: Term) -> list[tuple[Shape, list[Term]]] | None:
    """If this is scatter-adds into zeros: the shape and operands of each, the last first."""
    scatters = []
    while not _is_zero(cotangent):
        if reshape := match_producer(cotangent, Reshape):
            (cotangent,) = reshape[1]
        elif (put := match_producer(cotangent, Put)) and put[0].combine == "add":
            cotangent, *operands = put[1]
            scatters.append((cotangent.shape, operands))
        elif operands := _dynamic_slice_scatter(cotangent):
            return [*scatters, (cotangent.shape, operands)]
        else:
            return None
    return scatters


def _dynamic_slice_scatter(cotangent: Term) -> list[Term]:
    """A scatter's operands, if this is the gradient of a slice with a data-dependent start."""
    pad = match_producer(cotangent, Pad)
    if not pad or not _is_zero(pad[1][1]):
        return []
    before, window = pad[0].before, pad[1][0]
    if all(symbol.low >= 0 for symbol in sizes.symbols_in(before)):  # data are signed symbols
        return []
    count = max(axis for axis, width in enumerate(before) if width != 0) + 1
    if window.shape[count:] != cotangent.shape[count:]:
        return []
    starts = enumerate(before[:count])
    indices = [
        (cotangent.writer.iota(window.shape[it]) + start).along(it, count) for it, start in starts
    ]
    return [window, *indices]


def _is_zero(cotangent: Term) -> bool:
    while expand := match_producer(cotangent, Expand):
        (cotangent,) = expand[1]
    return cotangent.rank == 0 and cotangent.value.array is not None and cotangent.value.array == 0


_ABSORBING = {kind.plain: kind for kind in OPERATORS.values() if issubclass(kind, Absorbing)}


@dataclass(frozen=True, slots=True)
class ChainWriter(Writer):
    """Writes a VJP rule so that 0 absorbs infinity and NaN in each product with a cotangent.

    A zero cotangent, as for the side of a `where` that is not chosen, then stays 0 at any slope.
    `cotangents` holds the incoming ones and every value that the rule has derived from them.
    """

    cotangents: set[Value] = field(default_factory=set)

    def apply(self, op: Op, *operands: Term) -> list[Term]:
        if self.cotangents.isdisjoint(x.value for x in operands):
            return Writer.apply(self, op, *operands)
        if kind := _ABSORBING.get(type(op)):
            op = kind(**op.attributes)
        elif op.graphs:
            op = op.map_attributes(lambda it: _absorbing(it) if isinstance(it, Graph) else None)
        elif decomposition := decomposition_for_gradient(op, list(operands)):
            return inline(decomposition, self, operands)
        results = Writer.apply(self, op, *operands)
        self.cotangents.update(x.value for x in results if x.dtype.is_float)
        return results


def decomposition_for_gradient(op: Op, operands: list[Term]) -> Graph | None:
    """The decomposition of an operator that has no gradient rule, if it has one."""
    if type(op).gradient is not Op.gradient or isinstance(op, StopGradient):
        return None
    writer = Writer(Graph(), origin=operands[0].writer.origin)
    made = op.decompose(*(writer.input("", x.dtype, x.shape) for x in operands))
    return None if made is None else writer.finish([made] if isinstance(made, Term) else made)


def _absorbing(graph: Graph) -> Graph:
    """Rewrite a loop body or branch in a user's rule. Any of its inputs may be a cotangent."""
    writer = ChainWriter(Graph(graph.name))
    inputs = [writer.input(x.name, x.dtype, x.shape) for x in graph.inputs]
    writer.cotangents.update(x.value for x in inputs if x.dtype.is_float)
    return writer.finish(inline(graph, writer, inputs))
