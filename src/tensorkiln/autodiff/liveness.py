"""Which of a loop's values lie between a variable and a result that has a gradient.

The others, such as a stopping test, carry none, so the way back neither tapes nor runs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from tensorkiln.graph import Graph, Value
from tensorkiln.operators.control import Loop, StopGradient


def live_inputs(loop: Loop, varied: Sequence[bool], wanted: Sequence[bool]) -> list[bool]:
    """For each input of the body, given the inputs that are varied and the results wanted."""
    sources = _sources(loop.body)[1:]
    feeds = [(source, port) for port in range(loop.carried) for source in sources[port]]
    forwards = _reached(set(compress(range(len(varied)), varied)), feeds)
    ends = set(compress(range(loop.carried), wanted))
    ends.update(*compress(sources[loop.carried :], wanted[loop.carried :]))
    backwards = _reached(ends, [(port, source) for source, port in feeds])
    return [port in forwards and port in backwards for port in range(len(varied))]


def _sources(graph: Graph) -> list[frozenset[int]]:
    """For each output, the inputs that it depends on by way of floats alone."""
    sources: dict[Value, frozenset[int]] = {
        value: frozenset([port]) for port, value in enumerate(graph.inputs) if value.dtype.is_float
    }
    for node in graph:
        if not isinstance(node.op, StopGradient):
            joined = frozenset[int]().union(*(sources.get(value, ()) for value in node.inputs))
            sources.update((value, joined) for value in node.outputs if value.dtype.is_float)
    return [sources.get(value, frozenset()) for value in graph.outputs]


def _reached(start: set[int], edges: Sequence[tuple[int, int]]) -> set[int]:
    while more := {target for source, target in edges if source in start} - start:
        start |= more
    return start
