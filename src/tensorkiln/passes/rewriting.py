"""The driver for rewrites: local rules that give a node's result in a better way.

A rule only adds nodes, and only its own node is replaced. So no rule can lose a value that
something else reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tensorkiln.errors import PassError
from tensorkiln.graph import Graph, Node
from tensorkiln.operators import Op, Term, Writer

Kind = TypeVar("Kind", bound=Op)


@dataclass(frozen=True)
class Declined:
    """A rule's pattern matched, but applying it could change the result."""

    reason: str


Outcome: TypeAlias = "Term | Declined | None"
Rule: TypeAlias = Callable[..., Outcome]
Decorated = TypeVar("Decorated", bound=Rule)


class Rewrites:
    """A pass made of rules. A rule takes an operator and its inputs."""

    def __init__(self) -> None:
        self._rules: dict[type, list[Rule]] = defaultdict(list)

    def on(self, *kinds: type[Op]) -> Callable[[Decorated], Decorated]:
        def register(rule: Decorated) -> Decorated:
            for kind in kinds:
                self._rules[kind].append(rule)
            return rule

        return register

    def __call__(self, graph: Graph) -> None:
        for node in graph:
            for rule in self._rules.get(type(node.op), ()):
                if _apply(rule, graph, node):
                    break


def _apply(rule: Rule, graph: Graph, node: Node) -> bool:
    outcome = rule(node.op, *map(Writer.replacing(node).term, node.inputs))
    if isinstance(outcome, Declined):
        node.meta.set(outcome)
    if not isinstance(outcome, Term):
        return False
    old = node.output.type
    if (outcome.dtype, outcome.rank) != (old.dtype, old.rank):
        raise PassError(f"{node.origin}: {rule.__name__} made {outcome.type} out of {old}")
    graph.replace(node, [outcome.reshape(old.shape).value])
    return True


def made_by(term: Term, kind: type[Kind]) -> tuple[Kind, list[Term]] | None:
    """The operator and inputs that make a term, if the operator is of this kind."""
    node = term.value.producer
    if node is None or not isinstance(node.op, kind):
        return None
    return node.op, list(map(term.writer.term, node.inputs))


def scalar_of(term: Term) -> float | None:
    """The one number in a constant of one element."""
    array = term.value.array
    return None if array is None or array.size != 1 else array.item()
