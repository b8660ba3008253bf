"""Python functions as compiled programs."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.api.engine import Engine
from tensorkiln.api.program import Program
from tensorkiln.driver.async_run import Run
from tensorkiln.driver.build import build_graph
from tensorkiln.driver.captures import captures_of
from tensorkiln.driver.inputs import snapshot
from tensorkiln.driver.options import Recipe, no_progress
from tensorkiln.driver.signatures import Call, FreeAxes, Signature, is_plain_object
from tensorkiln.driver.state_guards import StateGuard
from tensorkiln.errors import Error, UnsupportedError, out_of_memory, translate_exhaustion
from tensorkiln.formats.documents import encode
from tensorkiln.frontend.pytrees import LEAF, TreeDef
from tensorkiln.frontend.scopes import ACTIVE, ChangedConstantLifter
from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.protocol import Options, Runner
from tensorkiln.tensor.dtypes import Array

MAX_SIGNATURES = 64  # for one function
_PROGRAMS_PER_SIGNATURE = 8
_REMEMBERED_CALLS = 512


def jit(
    function: Callable[..., Any] | None = None,
    *,
    free: Mapping[str, FreeAxes] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    backend: str = "cpu",
    threads: int | None = None,
    precision: str = "fp32",
    cache: bool = True,
    engine: Engine | None = None,
) -> Any:
    """Trace a NumPy-style function, and compile it once for each signature that it is called with.

    It is traced again when a variable that it reads is rebound, or an object's attribute changes.

    Args:
        free: Axes whose sizes cost no compile, by argument: `{"x": 0}`, or `{"x": {0: "batch"}}`
            to say that the sizes of one name are equal.
        static_argnums: Arguments that stay Python values, and are part of the signature.
        static_argnames: The same, by name.

    The other options are those of `compile`.
    """
    recipe = Recipe.checked(backend, Options(threads, precision), None, cache, engine)
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)

    def decorate(function: Callable[..., Any]) -> Function:
        return Function(Signature(function, [*numbers, *names], free or {}), recipe)

    return decorate if function is None else decorate(function)


class _Traced(NamedTuple):
    """The latest trace for one signature. Its `program` takes the arguments, and then `lifted`."""

    program: Program
    runner: Runner
    results: TreeDef
    lifted: dict[str, Array]
    guard: StateGuard | None  # None if the function captures nothing
    history: Mapping[Hashable, bytes | None]  # of its constants
    programs: Mapping[bytes, tuple[Program, Runner]]  # the latest, by their graphs' digests
    owners: list[weakref.ref[Any]]  # when one of these dies, no call has this signature again


class Function:
    """What `jit` gives. In another traced function it is simply traced again."""

    def __init__(self, signature: Signature, recipe: Recipe) -> None:
        functools.update_wrapper(self, signature.function, updated=())
        self._signature, self._recipe = signature, recipe
        self._traces: Mapping[Hashable, _Traced] = {}
        self._checked: dict[Hashable, _Traced] = {}  # by the exact types of calls that have run

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if ACTIVE.get() is not None:
            return self._signature.function(*arguments, **named)
        arrays: list[Array] = []
        objects: list[object] = []
        parts: list[object] = [not named]
        given: Any = (arguments, named) if named else arguments
        if self._signature.static:
            given = self._signature.without_static(arguments, named, parts, objects)
        is_plain = _describe(given, arrays, parts, objects)
        key = tuple(parts) if is_plain else None
        traced = self._checked.get(key)
        if traced is None:
            return self._check_and_run(arguments, named, key)
        if traced.guard is not None:
            if not traced.guard.holds(objects):
                return self._check_and_run(arguments, named, key)
            arrays += traced.lifted.values()
        try:
            outputs = traced.runner.run(arrays, NEVER)
        except MemoryError as error:
            raise out_of_memory(error) from None
        return outputs[0] if traced.results is LEAF else traced.results.unflatten(outputs)

    @translate_exhaustion()
    def graph(self, /, *arguments: Any, **named: Any) -> Graph:
        """The graph for arguments like these, for `save` or `compile`."""
        return self._prepared(Call(self._signature, arguments, named).trace()[0])

    @translate_exhaustion()
    def program(self, /, *arguments: Any, **named: Any) -> Program:
        """The program for arguments like these, to be explained, profiled or saved."""
        call = Call(self._signature, arguments, named)
        traced = self._traced(call)
        return self._compiled(call.trace()[0])[0] if traced.lifted else traced.program

    @translate_exhaustion()
    def run_async(self, /, *arguments: Any, **named: Any) -> Run[Any]:
        """As `Program.run_async`. A compile, if one is needed, comes first."""
        call = Call(self._signature, arguments, named)
        traced = self._traced(call)
        inputs = {name: snapshot(array) for name, array in call.arrays.items()} | traced.lifted

        def work(cancellation: Cancellation) -> Any:
            return traced.results.unflatten(traced.program._run(inputs, cancellation).values())

        return Run(work)

    def _prepared(self, graph: Graph) -> Graph:
        """What is compiled for a traced graph."""
        return graph

    @translate_exhaustion()
    def _check_and_run(self, arguments: Any, named: Mapping[str, Any], key: Hashable) -> Any:
        call = Call(self._signature, arguments, named)
        traced = self._traced(call)
        outputs = traced.program.run(call.arrays | traced.lifted)
        is_native = all(array.dtype.isnative for array in call.arrays.values())
        if key is not None and is_native:
            if len(self._checked) >= _REMEMBERED_CALLS:
                self._checked = {}
            self._checked[key] = traced
        return traced.results.unflatten(outputs.values())

    def _traced(self, call: Call) -> _Traced:
        """State is replaced, never edited, so threads need no lock."""
        earlier = self._traces.get(call.key)
        if earlier and (earlier.guard is None or earlier.guard.holds(call.objects)):
            return earlier
        traced = self._trace(call, earlier)
        others = [it for it in self._traces.items() if it[0] != call.key]
        if earlier or len(others) >= MAX_SIGNATURES:
            self._checked = {}
        self._traces = dict([*others, (call.key, traced)][-MAX_SIGNATURES:])
        return traced

    def _trace(self, call: Call, earlier: _Traced | None) -> _Traced:
        """After a change of state the graph is mostly the same again, with other inputs."""
        function = self._signature.function
        before = captures_of(function, call.objects)
        lifting = ChangedConstantLifter(earlier.history if earlier else {})
        try:
            graph, results = call.trace(lifting)
        except Error:
            if not lifting.arrays:
                raise
            lifting.arrays.clear()  # one of them may have to be known, as a size must
            graph, results = call.trace()
        guard = StateGuard(function, call.objects, before) or None
        programs = dict(earlier.programs) if earlier else {}
        if guard and (digest := digest_of(graph)):
            compiled = programs.pop(digest, None) or self._compiled(graph)
            programs = dict([*programs.items(), (digest, compiled)][-_PROGRAMS_PER_SIGNATURE:])
        else:
            compiled = self._compiled(graph)
        mortal = (it for it in call.objects if is_plain_object(it) and type(it).__weakrefoffset__)
        owners = [weakref.ref(it, self._forget_the_dead) for it in mortal]
        return _Traced(*compiled, results, lifting.arrays, guard, lifting.history, programs, owners)

    def _compiled(self, graph: Graph) -> tuple[Program, Runner]:
        variants = build_graph(self._prepared(graph), self._recipe, no_progress)
        assert variants.default is not None
        return Program(variants), variants.default.runner

    def _forget_the_dead(self, dead: weakref.ref[Any]) -> None:
        """Their programs hold copies of their weights."""
        traces = self._traces.items()
        self._traces = {
            key: it for key, it in traces if all(ref() is not None for ref in it.owners)
        }
        self._checked = {}


def digest_of(graph: Graph) -> bytes | None:
    """Equal for graphs that can share a program. One with a user's operator has none."""
    try:
        return encode(graph).digest()
    except UnsupportedError:
        return None


def _describe(tree: Any, arrays: list[Array], parts: list[object], objects: list[object]) -> bool:
    """List a container's inputs, and all that their checks depend on, unless some need more."""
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
            and _describe(item, arrays, parts, objects)
        ):
            return False
    return True
