"""From a graph of primitives to a schedule."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from tensorkiln.graph import Graph, Node, Value, guards
from tensorkiln.operators import op_of
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.control import ScheduleGraph, branch_steps, loop_steps
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.in_place import Homes
from tensorkiln.schedule.kernel_roots import draft_kernels
from tensorkiln.schedule.kernels import Map
from tensorkiln.schedule.layout import KERNEL_OPERATORS, Layout
from tensorkiln.schedule.loops import simplify_loops
from tensorkiln.schedule.pipelines import with_pipelines
from tensorkiln.schedule.steps import Check, Foreign, Read, Schedule, Step, Tensor


def schedule(
    graph: Graph,
    inputs: list[Buffer] | None = None,
    homes: Homes | None = None,
    pipelines: bool = True,
) -> Schedule:
    """The graph must be lowered and prepared. It is edited on the way.

    `pipelines` keep rows in one core's cache, which is of no use to a GPU.
    """
    if inputs is None:
        inputs = [Buffer(value.type) for value in graph.inputs]
    fusion, checks = Fusion(graph, Layout(graph, homes or {}), inputs), _checks_after(graph)
    backwards: list[Step] = []
    for node in reversed(graph):
        steps: list[Step] = []
        if not isinstance(node.op, KERNEL_OPERATORS):
            steps += _steps_without_kernel(fusion, node, partial(schedule, pipelines=pipelines))
        elif fusion.visit(node):
            for kernel in draft_kernels(fusion, node):
                kernel.unfused = fusion.declined[node]
                steps.append(kernel)
        backwards += reversed([*steps, *checks[node]])
    for step in backwards:
        if isinstance(step, Map) and step.depth == 0:
            simplify_loops(step)
    outputs = [_tensor(fusion, value) for value in graph.outputs]
    steps = [*checks[None], *reversed(backwards)]
    if pipelines:
        steps = with_pipelines(steps, [it.buffer for it in outputs])
    return Schedule(inputs, outputs, steps)


def _checks_after(graph: Graph) -> dict[Node | None, list[Check]]:
    """A guard is checked as soon as its symbols have values; under None, at the start."""
    nodes = list(graph)
    defined = {symbol: number for number, node in enumerate(nodes) for symbol in node.op.defines}
    checks: dict[Node | None, list[Check]] = defaultdict(list)
    for guard, origin in graph.guards.items():
        last = max((defined[symbol] for symbol in guard.symbols if symbol in defined), default=None)
        checks[None if last is None else nodes[last]].append(Check(guard, origin))
    return checks


def _tensor(fusion: Fusion, value: Value) -> Tensor:
    return Tensor(fusion.buffer(fusion.layout.base(value)), value.type)


def _steps_without_kernel(fusion: Fusion, node: Node, nested: ScheduleGraph) -> list[Step]:
    op = op_of(node)
    inputs = [_tensor(fusion, value) for value in node.inputs]
    sources, results = [it.buffer for it in inputs], list(map(fusion.buffer, node.outputs))
    if isinstance(op, Switch):
        return list(branch_steps(op, node.origin, sources, results, nested))
    if isinstance(op, Loop):
        types = [it.type for it in inputs]
        return list(loop_steps(op, node.origin, types, sources, results, nested))
    free = (symbol for symbol in op.defines if symbol.low == 0)  # a signed one may be any number
    checks = [Check(guards.fits_a_free_size(symbol), node.origin) for symbol in free]
    if isinstance(op, ReadSizes):
        return [Read(op.names, sources[0]), *checks]
    return [Foreign(op, node.origin, inputs, results), *checks]
