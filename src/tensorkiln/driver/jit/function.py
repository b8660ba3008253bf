"""A Python function, with a compiled trace for each signature that it was called with."""

from __future__ import annotations

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.donation import StateUpdate
from tensorkiln.driver.jit.arguments import Arguments, TraceSpec, is_plain_object
from tensorkiln.driver.jit.captures import captures_of
from tensorkiln.driver.jit.donation import DonatingRunner, paired, report_unreachable
from tensorkiln.driver.jit.state_guards import StateGuard, arrays_closed_over
from tensorkiln.driver.lru import Lru
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.shortcuts import ShapePattern
from tensorkiln.driver.sources import BuiltGraph
from tensorkiln.errors import Error, out_of_memory, translate_exhaustion
from tensorkiln.frontend.pytrees import LEAF, TreeDef
from tensorkiln.frontend.scopes import ACTIVE, ChangedConstantLifter
from tensorkiln.garbage import fewer_collections
from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.protocol import Runner
from tensorkiln.tensor.dtypes import Array

MAX_SIGNATURES = 64  # for one function
_PROGRAMS_PER_SIGNATURE = 8
_MAX_CHECKED_TYPES = 512

_Key: TypeAlias = tuple[Any, ...]  # all that the checks of a call depend on


def _unchanged(graph: Graph) -> Graph:
    return graph


def compile_traced(
    graph: Graph, options: CompileOptions, earlier: Lru[CompiledModel] | None = None
) -> CompiledModel:
    """The graph is used up. If an `earlier` program has the same graph, nothing is compiled."""
    source = BuiltGraph(graph)
    if earlier is None or not (digest := source.digest()):
        return CompiledModel(compile_source(source, options), options)
    if program := earlier.get(digest):
        source.discard()
    else:
        earlier.put(digest, program := CompiledModel(compile_source(source, options), options))
    return program


class CompiledTrace(NamedTuple):
    """The latest trace for one signature. Its `program` takes the arguments, and then `lifted`."""

    program: CompiledModel
    runner: Runner | DonatingRunner
    shapes: ShapePattern
    results: TreeDef
    lifted: dict[str, Array]  # captured arrays that changed between traces, and so became inputs
    guard: StateGuard | None  # None if the function captures nothing
    history: Mapping[Hashable, bytes | None]  # of its constants, to tell which ones change
    programs: Lru[CompiledModel]  # of this and earlier traces, by their graphs' digests
    owners: list[weakref.ref[Any]]  # when one of these dies, no call has this signature again

    def update_for(
        self, arguments: Arguments, inputs: dict[str, Array], cancellation: Cancellation
    ) -> StateUpdate | None:
        """The context for a run, if that overwrites its inputs."""
        if not isinstance(self.runner, DonatingRunner):
            return None
        return self.runner.update_for(inputs, cancellation, arguments.donated())

    @translate_exhaustion()
    def run(self, inputs: dict[str, Array], cancellation: Cancellation) -> Any:
        _, outputs = self.program.run(inputs, cancellation)
        return self.results.unflatten(outputs.values())


class JitFunction:
    """`transform` rewrites each traced graph before it is compiled."""

    def __init__(
        self,
        spec: TraceSpec,
        options: CompileOptions,
        transform: Callable[[Graph], Graph] = _unchanged,
    ) -> None:
        functools.update_wrapper(self, spec.function, updated=())
        self._spec, self._options, self._transform = spec, options, transform
        self._traces = Lru[CompiledTrace](MAX_SIGNATURES)
        self._checked: dict[Hashable, CompiledTrace] = {}  # by exact types that have run

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Arguments of types that have run before go straight to the runner, unchecked."""
        if ACTIVE.get() is not None:
            return self._spec.function(*positional, **named)
        arrays: list[Array] = []
        objects: list[object] = []
        parts: list[object] = [not named]
        given: Any = (positional, named) if named else positional
        if self._spec.static:
            given = self._spec.without_static(positional, named, parts, objects)
        key = tuple(parts) if _collect(given, arrays, parts, objects) else None
        trace = self._checked.get(key)
        if trace is None and (trace := self._for_new_sizes(arrays, key)) is None:
            return self._check_and_run(positional, named, key)
        if trace.guard is not None:
            if not trace.guard.holds(objects):
                return self._check_and_run(positional, named, key)
            arrays += trace.lifted.values()
        try:
            outputs = trace.runner.run(arrays, NEVER)
        except MemoryError as error:
            raise out_of_memory(error) from None
        return outputs[0] if trace.results is LEAF else trace.results.unflatten(outputs)

    @translate_exhaustion()
    def _check_and_run(self, positional: Any, named: Mapping[str, Any], key: _Key | None) -> Any:
        arguments = Arguments(self._spec, positional, named)
        trace = self._trace_for(arguments)
        inputs = arguments.arrays | trace.lifted
        with trace.update_for(arguments, inputs, NEVER) or nullcontext(NEVER) as cancellation:
            results = trace.run(inputs, cancellation)
        if key is not None and all(array.dtype.isnative for array in arguments.arrays.values()):
            self._remember(key, _without_sizes(key), trace)
        return results

    def _for_new_sizes(self, arrays: list[Array], key: _Key | None) -> CompiledTrace | None:
        """The trace of an earlier call from which this one differs only in its free sizes."""
        if key is None or not (trace := self._checked.get(kind := _without_sizes(key))):
            return None
        if not trace.shapes.admits([*arrays, *trace.lifted.values()]):
            return None
        self._remember(key, kind, trace)
        return trace

    def _remember(self, key: _Key, kind: Hashable, trace: CompiledTrace) -> None:
        if len(self._checked) >= _MAX_CHECKED_TYPES:
            self._checked.clear()
        self._checked[key] = self._checked[kind] = trace

    def _trace_for(self, arguments: Arguments) -> CompiledTrace:
        if self._spec.donated:
            report_unreachable(arguments.donated())
        earlier = self._traces.get(arguments.key)
        if earlier and (earlier.guard is None or earlier.guard.holds(arguments.objects)):
            return earlier
        trace = self._trace(arguments, earlier)
        if self._traces.put(arguments.key, trace):
            self._checked.clear()  # which would keep the displaced trace in use
        return trace

    @fewer_collections()
    def _trace(self, arguments: Arguments, earlier: CompiledTrace | None) -> CompiledTrace:
        """After a change of state, the graph is usually the same again, with more inputs."""
        function, objects = self._spec.function, arguments.objects
        before = captures_of(function, objects)
        lifting = ChangedConstantLifter(earlier.history if earlier else {})
        try:
            graph, results = arguments.trace(lifting)
        except Error:
            if not lifting.arrays:
                raise
            lifting.arrays.clear()  # one of them may have to be a constant, as a size must
            graph, results = arguments.trace()
        guard = StateGuard(function, objects, before) or None
        programs = earlier.programs if earlier else Lru[CompiledModel](_PROGRAMS_PER_SIGNATURE)
        reusable = programs if guard else None  # without state, there is no second trace
        graph = self._transform(graph)
        aliases = paired(graph, arguments.donated()) if self._spec.donated else ()
        options = dataclasses.replace(self._options, aliases=aliases)
        program = compile_traced(graph, options, reusable)
        assert program.default is not None
        mortal = (it for it in objects if is_plain_object(it) and type(it).__weakrefoffset__)
        owners = [weakref.ref(it, self._drop_orphans) for it in mortal]
        runner: Runner | DonatingRunner = program.default.runner
        if aliases:
            runner = DonatingRunner(program, arrays_closed_over(before))
        shapes = ShapePattern(program.default, program.default.signature.inputs)
        state = lifting.arrays, guard, lifting.history
        return CompiledTrace(program, runner, shapes, results, *state, programs, owners)

    def _drop_orphans(self, dead: weakref.ref[Any]) -> None:
        """The traces of an object that has died hold copies of its weights."""
        traces = self._traces.items()
        alive = [(key, it) for key, it in traces if all(ref() is not None for ref in it.owners)]
        self._traces = Lru(MAX_SIGNATURES, alive)
        self._checked.clear()


def _without_sizes(key: _Key) -> Hashable:
    """In a key, a shape follows each dtype."""
    return key[:1], *[len(it) if isinstance(last, np.dtype) else it for last, it in pairwise(key)]


def _collect(tree: Any, arrays: list[Array], parts: list[object], objects: list[object]) -> bool:
    """Append a pytree's inputs to `arrays`, and all that their checks depend on to `parts`.

    False if a leaf needs converting first, and so the slow path.
    """
    if type(tree) is dict:
        parts.append(tuple(tree))
        tree = tree.values()
    else:
        parts += type(tree), len(tree)
    for item in tree:
        kind = type(item)
        if kind is np.ndarray:
            flags = item.flags
            if not (flags.c_contiguous and flags.aligned):
                return False
            arrays.append(item)
            parts += item.dtype, item.shape
        elif kind is float or kind is bool or (kind is int and -(2**63) <= item < 2**63):
            arrays.append(np.array(item))
            parts.append(kind.__name__)
        elif isinstance(item, np.number):
            arrays.append(np.array(item))
            parts += item.dtype, ()
        elif item is None or kind is str:
            parts += kind, item
        elif is_plain_object(item):
            objects.append(item)
            parts += kind, id(item)
        elif not (
            (kind is dict or isinstance(item, tuple | list))
            and _collect(item, arrays, parts, objects)
        ):
            return False
    return True
