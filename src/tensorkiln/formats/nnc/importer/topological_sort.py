"""Which of a graph's commands run, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc.rows import ExecRow, SymbolicGraph


def running_order(part: SymbolicGraph, stops: Iterable[int] = ()) -> list[ExecRow]:
    """The commands on a path from a source to one of the `stops`, or else to a destination."""
    live = {row.id: row for row in part.execs if not row.is_dead}
    following = {id: [it for it in row.outgoings if it in live] for id, row in live.items()}
    preceding: dict[int, list[int]] = {id: [] for id in live}
    for id, others in following.items():
        for other in others:
            preceding[other].append(id)
    running = _reached(part.row.sources or live, following)
    running &= _reached(stops or part.row.destinations or live, preceding)
    rows = [row for id, row in live.items() if id in running]
    sorter = TopologicalSorter({row.id: preceding[row.id] for row in rows})
    for reader, writer in _dependencies(part, rows):
        sorter.add(reader, writer)
    try:
        return [live[id] for id in sorter.static_order() if id in running]
    except CycleError as error:
        cycle = error.args[1]
        raise FormatError(f"{live[cycle[0]]}: the commands {cycle} form a cycle") from None


def _reached(starts: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    pending = [id for id in starts if id in edges]
    seen = set(pending)
    while pending:
        new = set(edges[pending.pop()]) - seen
        seen |= new
        pending += new
    return seen


def _dependencies(part: SymbolicGraph, rows: list[ExecRow]) -> Iterable[tuple[int, int]]:
    """Readers and their writers, which `outgoings` should say too. Two aliases may not overlap."""
    writers: dict[int, list[int]] = defaultdict(list)
    writers_of_parts: dict[int, list[int]] = defaultdict(list)
    for row in rows:
        for id in (id for id in row.outputs if id >= 0):
            writers[id].append(row.id)
            if part.tensors[id].alias_ref:
                writers_of_parts[part.tensors[id].base].append(row.id)
    for row in rows:
        for id in (id for id in row.inputs if id >= 0):
            tensor = part.tensors[id]
            others = writers[tensor.base] if tensor.alias_ref else writers_of_parts[id]
            yield from ((row.id, it) for it in (*writers[id], *others) if it != row.id)
