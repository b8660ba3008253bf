"""Adding up gradients. That of a few elements is added to those elements alone."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkiln.graph import Graph, Shape, Value, sizes
from tensorkiln.operators import OPERATORS, Op, Term, Writer
from tensorkiln.operators.absorbing_products import Absorbing
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.inliner import inline
from tensorkiln.operators.movement import Expand, Pad, Reshape
from tensorkiln.operators.terms import match_producer


def unbroadcast(flow: Term, shape: Shape) -> Term:
    """Undo a broadcast. A free size may be 1 or the whole, which only the run can tell."""
    if flow.rank < len(shape):
        flow = flow.expand(shape)
    if extra := flow.rank - len(shape):
        flow = flow.sum(range(extra))
    pairs = list(enumerate(zip(shape, flow.shape, strict=True)))
    if ones := [axis for axis, (size, whole) in pairs if size == 1 != whole]:
        flow = flow.sum(ones, keepdims=True)
    for axis, (size, whole) in pairs:
        if size not in (1, whole) and whole != 1:
            flow = flow.split_axis(axis, (whole // sizes.maximum(size, 1), size)).sum([axis])
    return flow.expand(shape)


def added(total: Term, flow: Term) -> Term:
    """So the way back through a loop that reads `x[i]` does not pass over all of `x` each round."""
    for dense, sparse in (total, flow), (flow, total):
        if (scatters := _scatters_of(sparse)) is not None:
            for shape, operands in reversed(scatters):
                dense = Put("add")(dense.reshape(shape), *operands)
            return dense.reshape(total.shape)
    return flow + total


def _scatters_of(flow: Term) -> list[tuple[Shape, list[Term]]] | None:
    """If a flow is zeros but for some sums: the shape and operands of each, the last first."""
    scatters = []
    while not _is_zero(flow):
        if reshape := match_producer(flow, Reshape):
            (flow,) = reshape[1]
        elif (put := match_producer(flow, Put)) and put[0].combine == "add":
            flow, *operands = put[1]
            scatters.append((flow.shape, operands))
        elif operands := _moving_window(flow):
            return [*scatters, (flow.shape, operands)]
        else:
            return None
    return scatters


def _moving_window(flow: Term) -> list[Term]:
    """The gradient of a slice that starts where the data say, as a scatter's operands."""
    pad = match_producer(flow, Pad)
    if not pad or not _is_zero(pad[1][1]):
        return []
    before, window = pad[0].before, pad[1][0]
    if all(symbol.low >= 0 for symbol in sizes.symbols_in(before)):  # sizes, not data
        return []
    count = max(axis for axis, width in enumerate(before) if width != 0) + 1
    if window.shape[count:] != flow.shape[count:]:
        return []
    starts = enumerate(before[:count])
    places = [(flow.writer.iota(window.shape[it]) + start).along(it, count) for it, start in starts]
    return [window, *places]


def _is_zero(flow: Term) -> bool:
    while spread := match_producer(flow, Expand):
        (flow,) = spread[1]
    return flow.rank == 0 and flow.value.array is not None and flow.value.array == 0


_ABSORBING = {kind.plain: kind for kind in OPERATORS.values() if issubclass(kind, Absorbing)}


@dataclass(frozen=True, slots=True)
class ChainWriter(Writer):
    """Writes a gradient rule. A product absorbs if it reads one of the `flows`.

    Those are the upstream gradients, and all that the rule has made of them so far.
    """

    flows: set[Value] = field(default_factory=set)

    def apply(self, op: Op, *operands: Term) -> list[Term]:
        if self.flows.isdisjoint(x.value for x in operands):
            return Writer.apply(self, op, *operands)
        if kind := _ABSORBING.get(type(op)):
            op = kind(**op.attributes)
        elif op.graphs:
            op = op.map_attributes(lambda it: _absorbing(it) if isinstance(it, Graph) else None)
        elif parts := parts_without_rule(op, list(operands)):
            return inline(parts, self, operands)
        results = Writer.apply(self, op, *operands)
        self.flows.update(x.value for x in results if x.dtype.is_float)
        return results


def parts_without_rule(op: Op, operands: list[Term]) -> Graph | None:
    """The decomposition of an operator that has no gradient rule, if it has one."""
    if type(op).gradient is not Op.gradient or isinstance(op, StopGradient):
        return None
    graph = Graph()
    writer = Writer(graph, origin=operands[0].writer.origin)
    made = op.decompose(*(writer.input("", x.dtype, x.shape) for x in operands))
    if made is None:
        return None
    for term in [made] if isinstance(made, Term) else made:
        graph.add_output("", term.value)
    return graph


def _absorbing(graph: Graph) -> Graph:
    """A loop's body or a branch in a user's rule. Any of its inputs may be a gradient."""
    writer = ChainWriter(Graph(graph.name))
    inputs = [writer.input(x.name, x.dtype, x.shape) for x in graph.inputs]
    writer.flows.update(x.value for x in inputs if x.dtype.is_float)
    for result in inline(graph, writer, inputs):
        writer.graph.add_output("", result.value)
    return writer.graph
