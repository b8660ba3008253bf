"""From a graph of primitives to a schedule. Loops and branches become labels and jumps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tensorkiln.graph import Graph, Node, Origin, Size, Symbol, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.provenance import Provenance
from tensorkiln.operators import op_of
from tensorkiln.operators.control import UNEVEN_ITEMS, ControlFlow, Loop, Switch
from tensorkiln.operators.movement import Concat, View
from tensorkiln.operators.random_numbers import NextKey
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.concatenation import concatenate_in_place
from tensorkiln.schedule.demand import outputs_needing
from tensorkiln.schedule.donation import prepare_aliases, with_aliases
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.in_place import Aliases, give_only_appended
from tensorkiln.schedule.interning import StringPorts, intern_strings
from tensorkiln.schedule.kernel_builder import build_kernels
from tensorkiln.schedule.kernels import Kernel, LoopNest, Map
from tensorkiln.schedule.layout import KERNEL_OPERATORS, Layout
from tensorkiln.schedule.long_reductions import split_long_reductions
from tensorkiln.schedule.loop_nests import simplify_loops
from tensorkiln.schedule.pipelines import form_pipelines
from tensorkiln.schedule.small_loops import fuse_rounds
from tensorkiln.schedule.steps import (
    Assign,
    Check,
    Draw,
    Jump,
    Label,
    NumpyStep,
    Read,
    Schedule,
    Step,
    Tensor,
    Transfer,
)
from tensorkiln.tensor.dtypes import DType


def schedule(
    graph: Graph,
    inputs: list[Buffer] | None = None,
    aliases: Aliases | None = None,
    pipelines: bool = True,
) -> Schedule:
    """Schedule a lowered and prepared graph, which is edited in the process.

    A nested graph gets its `inputs` from the graph around it, which also moves the outputs that
    miss their `aliases`. `pipelines` turns on the rewrites of kernels that suit only a CPU.
    """
    vocabulary, is_outermost, aliases = None, inputs is None, aliases or {}
    if inputs is None:
        vocabulary = intern_strings(graph)
        inputs = [Buffer(value.type) for value in graph.inputs]
        prepare_aliases(graph, aliases)
    fusion, checks = Fusion(graph, Layout(graph, aliases), inputs), _checks_after(graph)
    needed_by = outputs_needing(graph, aliases) if is_outermost else {}
    backwards: list[Step] = []
    pieces: list[Map] = []
    for node in reversed(graph):
        steps: list[Step] = []
        if not isinstance(node.op, KERNEL_OPERATORS):
            steps += _steps_without_kernel(fusion, node, pipelines)
        elif fusion.visit(node):
            for kernel in build_kernels(fusion, node):
                if isinstance(kernel, LoopNest):
                    fusion.track(kernel.body)
                kernel.unfused = fusion.declined[node]
                steps.append(kernel)
        if isinstance(node.op, Concat):
            pieces += (step for step in steps if isinstance(step, Map))
        for step in steps:
            step.needed_by = needed_by.get(node)
        backwards += reversed([*steps, *checks[node]])
    outputs = [fusion.tensor(value) for value in graph.outputs]
    steps = [*checks[None], *reversed(backwards)]
    if pipelines:
        state = {*inputs, *map(fusion.buffer, fusion.layout.in_place.destinations)}
        steps = concatenate_in_place(steps, pieces, {it.buffer for it in outputs}, state)
    for step in steps:
        if isinstance(step, Map) and step.depth == 0:
            simplify_loops(step)
    if pipelines:
        steps = list(split_long_reductions(steps))
        steps = form_pipelines(steps, [it.buffer for it in outputs])
    _assign_covers(graph, [it for it in steps if isinstance(it, Kernel) and it.depth == 0])
    made = Schedule(inputs, outputs, steps, vocabulary)
    return with_aliases(made, aliases, graph) if is_outermost and aliases else made


def _assign_covers(graph: Graph, kernels: list[Kernel]) -> None:
    """A node that was merged away is listed under the first kernel of the node that replaced it."""
    provenance = graph.meta.get(Provenance) or Provenance(node.origin for node in graph)
    claimed = {origin for kernel in kernels for origin in kernel.origins}
    for node in graph:
        if not isinstance(node.op, KERNEL_OPERATORS):
            claimed.add(node.origin)
        elif isinstance(node.op, View):  # if only strides are left of it, no kernel has inlined it
            source = node.inputs[0].producer or node
            for reader in node.output.readers:
                is_kernel = isinstance(reader.op, KERNEL_OPERATORS)
                provenance.merge(node.origin, (reader if is_kernel else source).origin)
    for kernel in kernels:
        kernel.covers = provenance.claim(reversed(kernel.origins), claimed)


def _checks_after(graph: Graph) -> dict[Node | None, list[Check]]:
    """Each guard follows the node that defines its last symbol. None stands for the start."""
    nodes = list(graph)
    defined = {symbol: number for number, node in enumerate(nodes) for symbol in node.op.defines}
    checks: dict[Node | None, list[Check]] = defaultdict(list)
    for guard, origin in graph.guards.items():
        last = max((defined[symbol] for symbol in guard.symbols if symbol in defined), default=None)
        checks[None if last is None else nodes[last]].append(Check(guard, origin))
    return checks


def _steps_without_kernel(fusion: Fusion, node: Node, pipelines: bool) -> list[Step]:
    op = op_of(node)
    inputs = [fusion.tensor(value) for value in node.inputs]
    results = list(map(fusion.buffer, node.outputs))
    if isinstance(op, Switch):
        return list(_branch_steps(op, node.origin, inputs, results, pipelines))
    if isinstance(op, Loop):
        return list(_loop_steps(op, node.origin, inputs, results, pipelines))
    if isinstance(op, NextKey):
        return [Draw(op.key, op.stream, op.seed)]
    free = (symbol for symbol in op.defines if symbol.low == 0)  # a signed one may be any number
    checks = [Check(guards.within_symbol_limit(symbol), node.origin) for symbol in free]
    if isinstance(op, ReadSizes):
        return [Read(op.names, inputs[0].buffer), *checks]
    ports, made = StringPorts.of(node), [Tensor(it, it.type) for it in results]
    inputs, made = _as_strings(inputs, ports.inputs), _as_strings(made, ports.results)
    return [NumpyStep(op, node.origin, inputs, made), *checks]


def _as_strings(tensors: list[Tensor], ports: tuple[int, ...]) -> list[Tensor]:
    return [
        Tensor(it.buffer, it.type.with_dtype(DType.string)) if port in ports else it
        for port, it in enumerate(tensors)
    ]


# Control flow


def _branch_steps(
    op: Switch, origin: Origin, inputs: list[Tensor], results: list[Buffer], pipelines: bool
) -> Iterator[Step]:
    index, end = sizes.fresh_symbol("branch", signed=True), Label()
    selector, *arguments = (it.buffer for it in inputs)
    aliases = {port: arguments.index(it) for port, it in enumerate(results) if it in arguments}
    yield Read((index,), selector)
    for number, branch in enumerate(op.branches):
        next_branch = Label()
        if number + 1 < len(op.branches):
            yield Jump(next_branch, index - number - 1)
        inner = schedule(branch, arguments, aliases, pipelines)
        bindings = _bindings(op, op.types, [it.type for it in inner.outputs])
        steps = [*inner.steps, *_assignment(bindings, origin)]
        yield from _nested([*steps, *_transfers([it.buffer for it in inner.outputs], results)])
        yield Jump(end)
        yield next_branch
    yield end


def _loop_steps(
    op: Loop, origin: Origin, inputs: list[Tensor], results: list[Buffer], pipelines: bool
) -> Iterator[Step]:
    """The loop-carried state is kept in the result buffers from the start."""
    keep_going, start, end = sizes.fresh_symbol("going"), Label(), Label()
    first_condition, *arguments = (it.buffer for it in inputs)
    state, stacks = results[: op.carried], results[op.carried :]
    state_types = op.result_types()[: op.carried]
    first_sizes = _bindings(op, state_types, [it.type for it in inputs[1:]])
    yield from _assignment(dict.fromkeys((*op.varying, op.rounds), 0) | first_sizes, origin)
    yield from _transfers(arguments, state)
    yield Read((keep_going,), first_condition)
    yield start
    yield Jump(end, -keep_going)

    has_fixed_shape = [sizes.symbols_in(it.shape).isdisjoint(op.varying) for it in state_types]
    aliases = {1 + port: port for port in range(op.carried) if has_fixed_shape[port]}
    made_types = [value.type for value in op.body.outputs[1:]]
    appended = give_only_appended(op)
    body = schedule(op.body, state + arguments[op.carried :], aliases, pipelines)
    condition, *outputs = body.outputs
    items = outputs[op.carried :]
    item_sizes = _bindings(op, op.items, [it.type for it in items])
    state_sizes = _bindings(op, state_types, made_types)
    steps = [*body.steps, Read((keep_going,), condition.buffer)]
    steps += [Check(_same_in_every_iteration(op, *pair), origin) for pair in item_sizes.items()]
    rounds = {op.rounds: op.rounds + 1} if op.items else {}
    kept = {port: sizes.fresh_symbol("kept") for port in appended}
    old_lengths = {kept[port]: state_types[port].shape[0] for port in appended}
    steps += _assignment(rounds | item_sizes | state_sizes | old_lengths, origin)
    written = _elide_copies(steps, [(outputs[it].buffer, state[it]) for it in aliases.values()])
    for port, (output, target) in enumerate(zip(outputs, state, strict=False)):
        if (source := written.get(output.buffer, output.buffer)) is not target:
            offset = target.type.with_size(0, kept[port]).nbytes if port in kept else 0
            steps.append(Transfer(source, target, target.type.nbytes - offset, offset))
    for item, type, stack in zip(items, op.items, stacks, strict=True):
        steps.append(Transfer(item.buffer, stack, type.nbytes, (op.rounds - 1) * type.nbytes))
    yield from _nested(fuse_rounds(steps, op, keep_going, results, origin) if pipelines else steps)
    yield Jump(start)
    yield end


def _assignment(values: dict[Symbol, Size], origin: Origin) -> list[Step]:
    large = (size for size in values.values() if sizes.bounds(size)[1] > sizes.MAX_FREE_SIZE)
    return [*(Check(guards.within_symbol_limit(size), origin) for size in large), Assign(values)]


def _elide_copies(steps: list[Step], moves: list[tuple[Buffer, Buffer]]) -> dict[Buffer, Buffer]:
    """Let a Map store the new state directly over the old, if nothing reads that afterwards."""
    last_use = {buffer: step for step in steps for buffer in (*step.reads, *step.produces)}
    positions = {step: number for number, step in enumerate(steps)}
    written = {}
    for source, target in moves:
        step, reader = last_use.get(source), last_use.get(target)
        if not isinstance(step, Map) or step.depth or step.partial or source in step.reads:
            continue
        is_dead = reader is None or positions[reader] < positions[step]
        if is_dead or (reader is step and target in step.may_overwrite):
            step.store.buffer = written[source] = target
    return written


def _same_in_every_iteration(op: Loop, symbol: Symbol, size: Size) -> Guard:
    same = guards.equal(symbol, size, UNEVEN_ITEMS)
    return Guard(sizes.maximum(-op.rounds, same.margin), same.message, same.shown)


def _bindings(
    op: ControlFlow, declared: Sequence[TensorType], actual: Sequence[TensorType]
) -> dict[Symbol, Size]:
    """The values of the symbols that the operator defines, from the actual shapes."""
    return {
        symbol: size
        for wanted, given in zip(declared, actual, strict=False)
        for symbol, size in zip(wanted.shape, given.shape, strict=True)
        if isinstance(symbol, Symbol) and symbol in op.defines
    }


def _transfers(sources: Sequence[Buffer], targets: Sequence[Buffer]) -> list[Step]:
    pairs = zip(sources, targets, strict=False)
    return [Transfer(source, it, it.type.nbytes) for source, it in pairs if source is not it]


def _nested(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        step.depth += 1
        yield step
