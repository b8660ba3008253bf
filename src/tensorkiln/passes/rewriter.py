"""The driver for peephole rewrites: local rules that compute a node's result in a better way.

A rule only adds nodes, and only the matched node is replaced, so no rule can remove a value that
something else reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from tensorkiln.errors import PassError
from tensorkiln.graph import Graph, Node, Operator, Origin
from tensorkiln.operators import Op, Term, Writer


@dataclass(frozen=True)
class Declined:
    """A rule's pattern matched, but applying it could change the result."""

    reason: str


class Refusal(NamedTuple):
    """Metadata: the last rule that declined a node."""

    rule: str
    origin: Origin
    op: Operator
    reason: str


class Rewritten(NamedTuple):
    rule: str
    origin: Origin


Outcome: TypeAlias = "Term | Declined | None"
Rule: TypeAlias = Callable[..., Outcome]
Decorated = TypeVar("Decorated", bound=Rule)


class Rewrites:
    """A pass made of rules. A rule takes an operator and its inputs."""

    def __init__(self) -> None:
        self._rules: dict[type, list[Rule]] = defaultdict(list)

    @property
    def kinds(self) -> tuple[type[Op], ...]:
        """The operators that some rule is for."""
        return tuple(self._rules)

    def on(self, *kinds: type[Op]) -> Callable[[Decorated], Decorated]:
        def register(rule: Decorated) -> Decorated:
            for kind in kinds:
                self._rules[kind].append(rule)
            return rule

        return register

    def __call__(self, graph: Graph) -> None:
        for _ in self.one_by_one(graph):
            pass

    def one_by_one(self, graph: Graph) -> Iterator[Rewritten]:
        """Apply the rules lazily, so that a caller can stop after any rewrite."""
        for node in graph:
            if not (rules := self._rules.get(type(node.op))):
                continue
            inputs = list(map(Writer.replacing(node).term, node.inputs))
            for rule in rules:
                if _apply(rule, graph, node, inputs):
                    yield Rewritten(rule.__name__, node.origin)
                    break


def refusals(graph: Graph) -> Iterator[Refusal]:
    """The refusals that still apply. A node may have inherited one from a node that it replaced."""
    for node in (node for part in graph.walk() for node in part):
        if (refusal := node.meta.get(Refusal)) and refusal.op is node.op:
            yield refusal


def _apply(rule: Rule, graph: Graph, node: Node, inputs: list[Term]) -> bool:
    outcome = rule(node.op, *inputs)
    if isinstance(outcome, Declined):
        node.meta.set(Refusal(rule.__name__, node.origin, node.op, outcome.reason))
    if not isinstance(outcome, Term):
        return False
    old = node.output.type
    if (outcome.dtype, outcome.rank) != (old.dtype, old.rank):
        raise PassError(f"{node.origin}: {rule.__name__} made {outcome.type} out of {old}")
    graph.replace(node, [outcome.reshape(old.shape).value])
    return True


def scalar_of(term: Term) -> float | None:
    """The one number in a constant of one element."""
    array = term.value.array
    return None if array is None or array.size != 1 else array.item()
