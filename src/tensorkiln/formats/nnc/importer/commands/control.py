"""Loops and branches. A tensor that they share with their graph has a row in each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.nnc.codes import COMMANDS
from tensorkiln.formats.nnc.importer.context import Call, command
from tensorkiln.formats.nnc.importer.execution import execute
from tensorkiln.formats.nnc.importer.predicates import Site
from tensorkiln.formats.nnc.importer.scopes import Frame, Scope
from tensorkiln.formats.nnc.importer.topological_sort import running_order
from tensorkiln.formats.nnc.opaque import ANY_FORMAT, Opaque
from tensorkiln.formats.nnc.rows import OWN_COUNTER, ExecRow
from tensorkiln.graph import Graph, TensorType, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.control import Fail, Loop, Switch
from tensorkiln.operators.inliner import inline
from tensorkiln.tensor.dtypes import DType

# What precedes a loop's breakpoints is written twice, so loops there double at each level.
_MAX_LEVELS = 8


def _entered(call: Call, ref: int, frame: Frame) -> Scope:
    file, number = call.scope.file, call.scope.part.row.sub_graphs[ref - 1]
    file.visits[number] += 1
    if file.visits[number] > 2**_MAX_LEVELS:
        raise LimitError(f"over {_MAX_LEVELS} loops are nested before one another's breakpoints")
    inner = Scope(file, file.tables.graphs[number], frame, call.scope)
    inner.origin = call.scope.origin
    return inner


def _nested_frame(call: Call) -> Frame:
    return Frame(Graph(), call.scope.frame)


def _given_back(call: Call, inner: Scope) -> dict[int, int]:
    """For each of the outer graph's tensors that the command writes, the inner one's id."""
    outputs = {*call.row.outputs, *call.scope.part.bases(call.row.outputs)}
    linked = [row for row in inner.part.tensors if not row.is_dead and not row.alias_ref]
    changed = [row for row in linked if row.id in inner.written or row.assign_ref]
    return {row.p_ref - 1: row.id for row in changed if row.p_ref and row.p_ref - 1 in outputs}


def _decision(call: Call, scope: Scope, slots: Iterable[int], dtype: DType) -> Term:
    """What the command's predicate says, as a scalar."""
    scope.origin = call.scope.origin
    arguments = list(map(scope.read, slots))
    site = Site(call.row, tuple(x.type for x in arguments))
    predicate = scope.file.predicate_at(site)
    if predicate is None:
        reads, types = (ANY_FORMAT,) * len(arguments), (TensorType(dtype, ()),)
        unknown = Opaque(COMMANDS["CUSTOM"], types, reads, (0,), reason=site.request())
        return scope.writer.apply(unknown, *arguments)[0]
    if site.arguments != tuple(x.type for x in predicate.inputs) or len(predicate.outputs) != 1:
        raise FormatError("its stored predicate does not fit it")
    return inline(predicate, scope.writer, arguments)[0].reshape(()).astype(dtype)


def _finished(call: Call, results: dict[int, Term]) -> list[Term | None]:
    """Results are written here, as one may be the base of an alias among the outputs."""
    for id, term in results.items():
        call.scope.write(id, term)
    return [None] * len(call.row.outputs)


class _Round(NamedTuple):
    """NNC asks the predicate after the `head`. `sources` are by the tensors that they refill."""

    head: list[ExecRow]
    rest: list[ExecRow]
    sources: dict[int, int]

    @staticmethod
    def of(body: Scope) -> _Round:
        part, breakpoints = body.part, body.part.row.breakpoints
        head = running_order(part, breakpoints) if breakpoints else []
        head_ids = {row.id for row in head}
        rest = [row for row in body.order if row.id not in head_ids]
        refilled = [row for row in part.tensors if row.assign_ref and not row.is_dead]
        return _Round(head, rest, {row.id: row.assign_ref - 1 for row in refilled})

    def begin(self, scope: Scope) -> dict[int, Term]:
        """Run the first head, and give the tensors that one round leaves for the next."""
        # Until it is written, a carry-over's source has the first value of its destination.
        written_late = set(scope.written_by(self.rest)) - set(scope.written_by(self.head))
        for id, source in self.sources.items():
            if source in written_late:
                scope.write(source, scope.read(id))
        scope.counter = scope.writer.constant([0], DType.int64)
        execute(scope, self.head)
        return {id: scope.read(id) for id in (*self.sources, *scope.written_by(self.head))}

    def advance(self, scope: Scope, counter: Term) -> None:
        """Run the rest of a round, and the head of the next."""
        scope.counter = counter
        execute(scope, self.rest)
        carried = {id: scope.read(source) for id, source in self.sources.items()}
        for id, term in carried.items():
            scope.write(id, term)
        scope.counter = counter + 1
        execute(scope, self.head)


@command("WHILE")
def loop(call: Call) -> list[Term | None]:
    """The first head runs before the loop, whose body is the rest of a round and the next head."""
    first = _entered(call, call.row.graph_ref[0], call.scope.frame)
    body = _entered(call, call.row.graph_ref[0], _nested_frame(call))
    round = _Round.of(body)
    graph = body.frame.graph
    given_back = _given_back(call, body)
    start = round.begin(first)
    going = _decision(call, first, call.row.p_while_inputs, DType.bool)

    body.formats = first.formats
    counter = _parameter(body, first.read(OWN_COUNTER).type)
    state = {id: _parameter(body, term.type) for id, term in start.items()}
    for id, term in state.items():
        body.write(id, term)
    round.advance(body, counter)
    goes_on = _decision(call, body, call.row.p_while_inputs, DType.bool)

    # A result that no round reads is part of the state too.
    for id in given_back.values():
        if id not in state:
            type = body.read(id).type
            start[id] = first.background(id, type).reshape(type.shape)
            state[id] = _parameter(body, type)
    for term in (goes_on, *map(body.read, (OWN_COUNTER, *state))):
        graph.add_output("", term.value)
    graph.inputs = [counter.value, *(it.value for it in state.values())]
    graph.inputs += body.frame.captured.values()

    writer = call.scope.writer
    repeat = Loop(graph, (), sizes.fresh_symbol("rounds"))
    operands = (first.read(OWN_COUNTER), *start.values(), *map(writer.term, body.frame.captured))
    final = dict(zip(state, writer.apply(repeat, going, *operands)[1:], strict=True))
    call.scope.formats |= {outer: body.format_of(inner) for outer, inner in given_back.items()}
    return _finished(call, {outer: final[inner] for outer, inner in given_back.items()})


def _parameter(scope: Scope, type: TensorType) -> Term:
    return scope.writer.input("", type.dtype, type.shape)


@command("CASE_OF")
def branch(call: Call) -> list[Term | None]:
    """The switch has two more branches: the first for a negative index, the last for a high one."""
    scope, row, count = call.scope, call.row, len(call.row.graph_ref)
    arguments = row.inputs[row.case_of_argument_offset or 0 :][: row.case_of_argument_size or 0]
    index = _decision(call, scope, arguments, DType.int64)
    frames = [_nested_frame(call) for _ in range(count + 2)]
    supplied: list[dict[int, Term]] = [{}]
    for ref, frame in zip(row.graph_ref, frames[1:], strict=False):
        inner = _entered(call, ref, frame)
        execute(inner, inner.order)
        given_back = _given_back(call, inner)
        supplied.append({outer: inner.read(id) for outer, id in given_back.items()})
        scope.formats |= {outer: inner.format_of(id) for outer, id in given_back.items()}

    found = {id: term.type for terms in supplied for id, term in terms.items()}
    outputs = dict.fromkeys([*scope.part.bases(row.outputs), *found])
    defaults = {id: _default(scope, id, found.get(id)) for id in outputs}
    for frame, terms in zip(frames, supplied, strict=False):
        writer = Writer(frame.graph, origin=scope.origin)
        for id, default in defaults.items():
            result = writer.term(frame.reach(terms.get(id) or default))
            frame.graph.add_output("", result.reshape(default.shape).value)
    types = tuple(default.type for default in defaults.values())
    failure = Fail(f"its predicate chose a branch beyond the {count} that there are", types)
    for result in Writer(frames[-1].graph, origin=scope.origin).apply(failure):
        frames[-1].graph.add_output("", result.value)

    shared = list(dict.fromkeys(value for frame in frames for value in frame.captured))
    for frame in frames:
        frame.graph.inputs = list(map(frame.parameter_for, shared))
    switch = Switch(tuple(frame.graph for frame in frames), types)
    results = scope.writer.apply(switch, index.clip(-1, count) + 1, *map(scope.writer.term, shared))
    return _finished(call, dict(zip(defaults, results, strict=True)))


def _default(scope: Scope, id: int, type: TensorType | None) -> Term:
    bypass_ref = scope.part.tensors[id].bypass_ref
    return scope.read(bypass_ref - 1) if bypass_ref else scope.background(id, type)
