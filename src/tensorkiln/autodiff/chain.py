"""The chain rule's products, in which 0 absorbs, whichever operator's rule writes them.

So a gradient of 0, as of the side of a `where` that is not chosen, stays 0 at any slope.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkiln.graph import Graph, Value
from tensorkiln.operators import OPERATORS, Op, Term, Writer
from tensorkiln.operators.absorbing_products import Absorbing
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.inliner import inline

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
