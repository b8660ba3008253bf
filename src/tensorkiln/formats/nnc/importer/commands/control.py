"""Loops and branches. A tensor that a sub-graph shares with its parent has a row in each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.nnc.codes import COMMANDS
from tensorkiln.formats.nnc.importer.context import CommandContext, convert_commands, converts
from tensorkiln.formats.nnc.importer.predicates import Site
from tensorkiln.formats.nnc.importer.scopes import Frame, Scope, execution_order
from tensorkiln.formats.nnc.opaque import ANY_FORMAT, Opaque
from tensorkiln.formats.nnc.rows import OWN_COUNTER, ExecRow
from tensorkiln.graph import Graph, TensorType, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.control import Fail, Loop, Switch
from tensorkiln.operators.inliner import inline
from tensorkiln.tensor.dtypes import DType

# The commands before a breakpoint are converted twice, so nested loops there double per level.
_MAX_LEVELS = 8


def _enter(cmd: CommandContext, ref: int, frame: Frame) -> Scope:
    file, number = cmd.scope.file, cmd.scope.nnc_graph.row.sub_graphs[ref - 1]
    file.visits[number] += 1
    if file.visits[number] > 2**_MAX_LEVELS:
        raise LimitError(f"over {_MAX_LEVELS} loops are nested before one another's breakpoints")
    inner = Scope(file, file.tables.graphs[number], frame, cmd.scope)
    inner.origin = cmd.scope.origin
    return inner


def _returned_tensors(cmd: CommandContext, inner: Scope) -> dict[int, int]:
    """The id in the sub-graph of each tensor that the command writes, by its id in the parent."""
    outputs = {*cmd.row.outputs, *cmd.scope.nnc_graph.bases(cmd.row.outputs)}
    linked = [row for row in inner.nnc_graph.tensors if not row.is_dead and not row.alias_ref]
    changed = [row for row in linked if row.id in inner.written or row.assign_ref]
    return {row.p_ref - 1: row.id for row in changed if row.p_ref and row.p_ref - 1 in outputs}


def _predicate_result(
    cmd: CommandContext, scope: Scope, slots: Iterable[int], dtype: DType
) -> Term:
    """The result of the command's predicate, as a scalar."""
    scope.origin = cmd.scope.origin
    arguments = list(map(scope.read, slots))
    site = Site(cmd.row, tuple(x.type for x in arguments))
    predicate = scope.file.predicate_at(site)
    if predicate is None:
        reads, types = (ANY_FORMAT,) * len(arguments), (TensorType(dtype, ()),)
        unknown = Opaque(COMMANDS["CUSTOM"], types, reads, (0,), reason=site.request())
        return scope.writer.apply(unknown, *arguments)[0]
    if site.arguments != tuple(x.type for x in predicate.inputs) or len(predicate.outputs) != 1:
        raise FormatError("its stored predicate does not fit it")
    return inline(predicate, scope.writer, arguments)[0].reshape(()).astype(dtype)


def _write_results(cmd: CommandContext, results: dict[int, Term]) -> list[Term | None]:
    """Results are written here, as one may be the base of an alias among the outputs."""
    for id, term in results.items():
        cmd.scope.write(id, term)
    return [None] * len(cmd.row.outputs)


class _Iteration(NamedTuple):
    """The predicate runs between `head` and `rest`. `sources` maps carry-overs to their sources."""

    head: list[ExecRow]
    rest: list[ExecRow]
    sources: dict[int, int]

    @staticmethod
    def of(body: Scope) -> _Iteration:
        nnc_graph, breakpoints = body.nnc_graph, body.nnc_graph.row.breakpoints
        head = execution_order(nnc_graph, breakpoints) if breakpoints else []
        head_ids = {row.id for row in head}
        rest = [row for row in body.order if row.id not in head_ids]
        refilled = [row for row in nnc_graph.tensors if row.assign_ref and not row.is_dead]
        return _Iteration(head, rest, {row.id: row.assign_ref - 1 for row in refilled})

    def begin(self, scope: Scope) -> dict[int, Term]:
        """Run the first head, and return the initial values of the loop-carried tensors."""
        # Until it is written, a carry-over's source has the first value of its destination.
        written_late = set(scope.written_by(self.rest)) - set(scope.written_by(self.head))
        for id, source in self.sources.items():
            if source in written_late:
                scope.write(source, scope.read(id))
        scope.counter = scope.writer.constant([0], DType.int64)
        convert_commands(scope, self.head)
        return {id: scope.read(id) for id in (*self.sources, *scope.written_by(self.head))}

    def advance(self, scope: Scope, counter: Term) -> None:
        """Run the rest of an iteration, and the head of the next."""
        scope.counter = counter
        convert_commands(scope, self.rest)
        carried = {id: scope.read(source) for id, source in self.sources.items()}
        for id, term in carried.items():
            scope.write(id, term)
        scope.counter = counter + 1
        convert_commands(scope, self.head)


@converts("WHILE")
def loop(cmd: CommandContext) -> list[Term | None]:
    """Loop rotation: the first head is peeled, and the body is the rest, then the next head."""
    first = _enter(cmd, cmd.row.graph_ref[0], cmd.scope.frame)
    body = _enter(cmd, cmd.row.graph_ref[0], Frame(Graph(), cmd.scope.frame))
    iteration = _Iteration.of(body)
    graph = body.frame.graph
    returned = _returned_tensors(cmd, body)
    start = iteration.begin(first)
    condition = _predicate_result(cmd, first, cmd.row.p_while_inputs, DType.bool)

    body.formats = first.formats
    counter = _parameter(body, first.read(OWN_COUNTER).type)
    state = {id: _parameter(body, term.type) for id, term in start.items()}
    for id, term in state.items():
        body.write(id, term)
    iteration.advance(body, counter)
    next_condition = _predicate_result(cmd, body, cmd.row.p_while_inputs, DType.bool)

    # A result that no iteration reads is loop-carried too.
    for id in returned.values():
        if id not in state:
            type = body.read(id).type
            start[id] = first.prior_contents(id, type).reshape(type.shape)
            state[id] = _parameter(body, type)
    for term in (next_condition, *map(body.read, (OWN_COUNTER, *state))):
        graph.add_output("", term.value)
    graph.inputs = [counter.value, *(it.value for it in state.values())]
    graph.inputs += body.frame.captured.values()

    writer = cmd.scope.writer
    repeat = Loop(graph, (), sizes.fresh_symbol("rounds"))
    operands = (first.read(OWN_COUNTER), *start.values(), *map(writer.term, body.frame.captured))
    final = dict(zip(state, writer.apply(repeat, condition, *operands)[1:], strict=True))
    cmd.scope.formats |= {outer: body.format_of(inner) for outer, inner in returned.items()}
    return _write_results(cmd, {outer: final[inner] for outer, inner in returned.items()})


def _parameter(scope: Scope, type: TensorType) -> Term:
    return scope.writer.input("", type.dtype, type.shape)


@converts("CASE_OF")
def branch(cmd: CommandContext) -> list[Term | None]:
    """The switch has two more branches: the first for a negative index, the last for a high one."""
    scope, row, count = cmd.scope, cmd.row, len(cmd.row.graph_ref)
    arguments = row.inputs[row.case_of_argument_offset or 0 :][: row.case_of_argument_size or 0]
    index = _predicate_result(cmd, scope, arguments, DType.int64)
    frames = [Frame(Graph(), cmd.scope.frame) for _ in range(count + 2)]
    supplied: list[dict[int, Term]] = [{}]
    for ref, frame in zip(row.graph_ref, frames[1:], strict=False):
        inner = _enter(cmd, ref, frame)
        convert_commands(inner, inner.order)
        returned = _returned_tensors(cmd, inner)
        supplied.append({outer: inner.read(id) for outer, id in returned.items()})
        scope.formats |= {outer: inner.format_of(id) for outer, id in returned.items()}

    found = {id: term.type for terms in supplied for id, term in terms.items()}
    outputs = dict.fromkeys([*scope.nnc_graph.bases(row.outputs), *found])
    defaults = {id: _default(scope, id, found.get(id)) for id in outputs}
    for frame, terms in zip(frames, supplied, strict=False):
        writer = Writer(frame.graph, origin=scope.origin)
        for id, default in defaults.items():
            result = writer.term(frame.capture(terms.get(id) or default))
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
    return _write_results(cmd, dict(zip(defaults, results, strict=True)))


def _default(scope: Scope, id: int, type: TensorType | None) -> Term:
    bypass_ref = scope.nnc_graph.tensors[id].bypass_ref
    return scope.read(bypass_ref - 1) if bypass_ref else scope.prior_contents(id, type)
