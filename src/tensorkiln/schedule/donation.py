"""Aliases of the outermost graph: outputs that take the memory of inputs that the caller donates.

An output with an update chain is written in place, like a loop's state (`in_place`). Any other is
stored straight over its input if nothing needs that any more, or else is copied there at the end.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from tensorkiln.graph import Graph, Node, Origin, Size, Value, sizes
from tensorkiln.operators import Writer
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Reshape, View
from tensorkiln.operators.size_ops import Iota
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Load, Store
from tensorkiln.schedule.in_place import Aliases, sink_updates, update_chains
from tensorkiln.schedule.kernels import Kernel, Map
from tensorkiln.schedule.layout import KERNEL_OPERATORS
from tensorkiln.schedule.memory import lifetimes
from tensorkiln.schedule.primitives import Copy
from tensorkiln.schedule.reordering import hoist
from tensorkiln.schedule.steps import Jump, Label, Schedule, Step, Tensor, Transfer

_TINY_BYTES = 256  # copying so few costs nothing, and keeps a counter intact if the run fails


def prepare_aliases(graph: Graph, aliases: Aliases) -> None:
    """Before layout: guard the outputs' shapes, and check the scatters' indices early."""
    for port, number in aliases.items():
        given, origin = graph.inputs[number], Origin("Output", graph.output_names[port])
        result = Writer(graph, origin=origin).term(graph.outputs[port])
        graph.relink(graph.end, port, result.ensure_shape(given.shape).value)
    chains = update_chains(graph, aliases).values()
    sink_updates(graph, chains)
    updates = {update.node for chain in chains for update in chain}
    results = {graph.outputs[port].producer for port in aliases}
    writers = [it for it in graph if it in updates or it in results]
    scatters = [it for it in writers if it in updates and isinstance(it.op, Put)]
    first_update = next((it for it in writers if it in updates and _writes(it)), None)
    if first_update:
        _check_indices(scatters, starts=[next(filter(_writes, writers)), first_update])


def _writes(node: Node) -> bool:
    return not isinstance(node.op, Reshape)


def _check_indices(scatters: Iterable[Node], starts: list[Node]) -> None:
    """An index that is out of range then fails the run while the donated inputs are intact.

    Each check goes before the first of the `starts` that it does not depend on.
    """
    checked: dict[tuple[Value, Size], Value] = {}
    for scatter in scatters:
        x, _, *indices = scatter.inputs
        for port, (index, size) in enumerate(zip(indices, x.shape, strict=False), 2):
            if _is_in_range(index, size):
                continue
            writer = Writer.replacing(scatter)
            if (index, size) not in checked:
                positions = Copy()(writer.iota(size).gather(writer.term(index))).value
                assert positions.producer is not None
                any(hoist(positions.producer, it, _is_movable) for it in starts)
                checked[index, size] = positions
            writer.graph.relink(scatter, port, checked[index, size])


def _is_movable(node: Node) -> bool:
    return isinstance(node.op, KERNEL_OPERATORS) and not isinstance(node.op, Put)


def _is_in_range(index: Value, size: Size) -> bool:
    while index.producer and isinstance(index.producer.op, View):
        index = index.producer.inputs[0]
    if index.producer and isinstance(index.producer.op, Iota):
        return sizes.at_most(index.shape[0], size)
    if (array := index.array) is None:
        return False
    return sizes.at_most(max(int(array.max(initial=-1)) + 1, -int(array.min(initial=0))), size)


def with_aliases(schedule: Schedule, aliases: Aliases, graph: Graph) -> Schedule:
    """After scheduling: bring the outputs that are not yet in their inputs' memory there."""
    inputs, outputs, steps = schedule.inputs, schedule.outputs, schedule.steps
    moves = {outputs[port].buffer: inputs[number] for port, number in aliases.items()}
    moves = {source: target for source, target in moves.items() if source is not target}
    large = {source: it for source, it in moves.items() if not _is_tiny(it)}
    _delay_writers(steps, large)
    homes = _safe_to_overwrite(schedule, large)
    names = {buffer: value.name for buffer, value in zip(inputs, graph.inputs, strict=True)}
    copies = [_copy(source, it, names[it]) for source, it in moves.items() if source not in homes]
    outputs = [
        Tensor(inputs[aliases[port]], it.type) if port in aliases else it
        for port, it in enumerate(outputs)
    ]
    return dataclasses.replace(
        schedule, outputs=outputs, steps=steps + copies, aliases=dict(aliases), homes=homes
    )


def _is_tiny(buffer: Buffer) -> bool:
    return sizes.at_most(buffer.type.nbytes, _TINY_BYTES)


def _delay_writers(steps: list[Step], moves: dict[Buffer, Buffer]) -> None:
    """Move the kernel of each new value past the last reader of the old one, if it can wait."""
    accesses = {step: ({*step.reads}, {*step.produces}) for step in steps} if moves else {}
    last_readers = {buffer: step for step, (reads, _) in accesses.items() for buffer in reads}
    writers = {buffer: step for step, (_, writes) in accesses.items() for buffer in writes}
    positions = {step: number for number, step in enumerate(steps)}
    for source, target in moves.items():
        writer, reader = writers.get(source), last_readers.get(target)
        if not isinstance(writer, Kernel) or not reader or positions[reader] <= positions[writer]:
            continue
        first, last = positions[writer], positions[reader]
        passed, operands = steps[first + 1 : last + 1], accesses[writer][0]
        if not any(
            step.depth
            or isinstance(step, Jump | Label)
            or source in accesses[step][0]
            or not operands.isdisjoint(accesses[step][1])
            for step in passed
        ):
            steps[first : last + 1] = [*passed, writer]
            positions.update(zip(steps[first : last + 1], range(first, last + 1), strict=True))


def _safe_to_overwrite(schedule: Schedule, moves: dict[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """Those whose target is dead once the source is written, or is read only element by element."""
    steps, spans, safe = schedule.steps, lifetimes(schedule), {}
    last_read = {buffer: number for number, step in enumerate(steps) for buffer in step.reads}
    for source, target in moves.items():
        start, end = spans[source].start if source in spans else -1, last_read.get(target, -1)
        if end < start or (end == start >= 0 and target in steps[start].may_overwrite):
            safe[source] = target
    return safe


def _copy(source: Buffer, target: Buffer, name: str) -> Step:
    """A large copy is a kernel, so that threads share it and `explain` shows it."""
    if _is_tiny(target):
        return Transfer(source, target, target.type.nbytes)
    dtype, origin = target.type.dtype, Origin("Copy", name)
    index = (indexing.loop("i", target.type.size),)
    body = Store(dtype, target, operands=[Load(dtype, source, indices=index)], indices=index)
    reason = "it is copied to a donated input, whose old elements were needed until now"
    return Map(body, index, origins=[origin], unfused=reason, covers=(origin,))
