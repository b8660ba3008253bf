"""A schedule as a diagram: each kernel is an outline around the model's nodes that it covers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tensorkiln.graph import Graph, Origin, Symbol
from tensorkiln.graph.drawing import Box, Diagram
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Kernel, compute_steps
from tensorkiln.schedule.steps import Jump, NumpyStep, Read, Schedule, Step, Transfer

_BoxPath: TypeAlias = tuple[Box, ...]  # the scopes around a box, outermost first, and then the box


class KernelGraph:
    """`boxes` has a box for each compute step, in order. The caller labels them."""

    def __init__(self, graph: Graph, schedule: Schedule, sizes: Mapping[Symbol, int]) -> None:
        self.diagram, self.boxes = Diagram(), list[Box]()
        self.sources: dict[Box, list[Box]] = {}  # the steps and inputs that each step reads
        self._predecessors = _predecessors(graph)
        self._writers: dict[Buffer, dict[_BoxPath, None]] = defaultdict(dict)
        self._scopes: _BoxPath = ()
        self._condition: list[Buffer] = []
        for value, buffer in zip(graph.inputs, schedule.inputs, strict=True):
            port = Box("port", value.name, str(value.type.substitute(sizes)))
            self._writers[buffer][self._add(port, [])] = None
        self._add_steps(schedule)
        for name, output in zip(graph.output_names, schedule.outputs, strict=True):
            self._add(Box("port", name, str(output.type.substitute(sizes))), [output.buffer])

    def _add_steps(self, schedule: Schedule) -> None:
        computing, visited = set(compute_steps(schedule)), set[Step]()
        for step in schedule.steps:
            if isinstance(step, Jump) and step.target in visited:
                self._scopes[-1].title = "loop"
            visited.add(step)
            self._enter(step.depth)
            if isinstance(step, Kernel | NumpyStep) and step in computing:
                self._add_step(step)
            elif isinstance(step, Transfer):
                self._writers[step.target] |= self._writers[step.source]
            elif isinstance(step, Read):
                self._condition = step.reads
        self._enter(0)

    def _enter(self, depth: int) -> None:
        self._scopes = self._scopes[:depth]
        while len(self._scopes) < depth:
            self._scopes = self._add(Box("scope", "branch", inner=Diagram()), self._condition)

    def _add_step(self, step: Kernel | NumpyStep) -> None:
        covered = step.covers if isinstance(step, Kernel) else [step.origin]
        box = Box("kernel", "", inner=self._parts(covered))
        self.boxes.append(box)
        self.sources[box] = [path[-1] for path in self._writers_of(step.reads)]
        path = self._add(box, step.reads)
        for buffer in step.produces:
            self._writers[buffer][path] = None

    def _parts(self, origins: Sequence[Origin]) -> Diagram:
        diagram, boxes = Diagram(), dict[Origin, Box]()
        for origin in origins:
            sources = [boxes[it] for it in self._predecessors[origin] if it in boxes]
            part = Box(
                "part", origin.operator, origin.name or origin.source.split(" ")[0], [str(origin)]
            )
            boxes[origin] = diagram.add(part, *sources)
        return diagram

    def _add(self, box: Box, reads: Iterable[Buffer]) -> _BoxPath:
        """An edge that would cross the border of a scope is attached to that scope instead."""
        path = (*self._scopes, box)
        self._diagram_in(self._scopes).add(box)
        for source in self._writers_of(reads):
            level = next(n for n, scope in enumerate(source) if scope is not path[n])
            self._diagram_in(path[:level]).links[source[level], path[level]] = None
        return path

    def _writers_of(self, buffers: Iterable[Buffer]) -> list[_BoxPath]:
        return list(dict.fromkeys(path for buffer in buffers for path in self._writers[buffer]))

    def _diagram_in(self, scopes: _BoxPath) -> Diagram:
        inner = scopes[-1].inner if scopes else self.diagram
        assert inner is not None
        return inner


def _predecessors(graph: Graph) -> dict[Origin, dict[Origin, None]]:
    """For each of the model's nodes, the nodes whose results it reads."""
    predecessors: dict[Origin, dict[Origin, None]] = defaultdict(dict)
    for node in (node for part in graph.walk() for node in part):
        predecessors[node.origin] |= dict.fromkeys(
            it.producer.origin for it in node.inputs if it.producer
        )
    return predecessors
