"""Python functions as compiled programs."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.api.building import build_graph
from tensorkiln.api.engine import Engine
from tensorkiln.api.program import Program, out_of_memory
from tensorkiln.api.recipe import Recipe, no_progress
from tensorkiln.api.runs import Run
from tensorkiln.api.signatures import Call, FreeAxes, Signature, is_data
from tensorkiln.frontend.scopes import ACTIVE
from tensorkiln.frontend.tracing import graph_of
from tensorkiln.frontend.trees import LEAF, Structure
from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.protocol import Options, Runner
from tensorkiln.tensor.dtypes import Array

MAX_PROGRAMS = 64  # for one function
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


class _Compiled(NamedTuple):
    program: Program
    runner: Runner
    results: Structure


class Function:
    """What `jit` gives. In another traced function it is simply traced again."""

    def __init__(self, signature: Signature, recipe: Recipe) -> None:
        functools.update_wrapper(self, signature.function, updated=())
        self._signature, self._recipe = signature, recipe
        self._programs: Mapping[Hashable, _Compiled] = {}
        self._checked: dict[Hashable, _Compiled] = {}  # by the exact types of calls that have run

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if ACTIVE.get() is not None:
            return self._signature.function(*arguments, **named)
        arrays: list[Array] = []
        parts: list[object] = [not named]
        given: Any = (arguments, named) if named else arguments
        if self._signature.static:
            given = self._signature.without_static(arguments, named, parts)
        is_plain = _describe(given, arrays, parts)
        key = tuple(parts) if is_plain else None
        compiled = self._checked.get(key)
        if compiled is None:
            return self._check_and_run(Call(self._signature, arguments, named), key)
        try:
            outputs = compiled.runner.run(arrays, NEVER)
        except MemoryError as error:
            raise out_of_memory(error) from None
        return outputs[0] if compiled.results is LEAF else compiled.results.filled(outputs)

    def graph(self, /, *arguments: Any, **named: Any) -> Graph:
        """The graph for arguments like these, for `save` or `compile`."""
        return self._graph_of(Call(self._signature, arguments, named))[0]

    def program(self, /, *arguments: Any, **named: Any) -> Program:
        """The program for arguments like these, to be explained, profiled or saved."""
        return self._compiled(Call(self._signature, arguments, named)).program

    def run_async(self, /, *arguments: Any, **named: Any) -> Run[Any]:
        """As `Program.run_async`. A compile, if one is needed, comes first."""
        call = Call(self._signature, arguments, named)
        program, _, results = self._compiled(call)
        inputs = {name: array.copy() for name, array in call.arrays.items()}

        def work(cancellation: Cancellation) -> Any:
            return results.filled(program._run(inputs, cancellation).values())

        return Run(work)

    def _graph_of(self, call: Call) -> tuple[Graph, Structure]:
        return graph_of(call.trace())

    def _check_and_run(self, call: Call, key: Hashable) -> Any:
        compiled = self._compiled(call)
        outputs = compiled.program.run(call.arrays)
        is_native = all(array.dtype.isnative for array in call.arrays.values())
        if key is not None and is_native:
            if len(self._checked) >= _REMEMBERED_CALLS:
                self._checked = {}
            self._checked[key] = compiled
        return compiled.results.filled(outputs.values())

    def _compiled(self, call: Call) -> _Compiled:
        """State is replaced, never edited, so threads need no lock."""
        if (compiled := self._programs.get(call.key)) is None:
            graph, results = self._graph_of(call)
            variants = build_graph(graph, self._recipe, no_progress)
            assert variants.default is not None
            compiled = _Compiled(Program(variants), variants.default.runner, results)
            if len(self._programs) >= MAX_PROGRAMS:
                self._checked = {}
            self._programs = dict([*self._programs.items(), (call.key, compiled)][-MAX_PROGRAMS:])
        return compiled


def _describe(tree: Any, arrays: list[Array], parts: list[object]) -> bool:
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
        elif item is None or kind is str or _is_plain_object(item):
            parts += kind, item
        elif not (
            (kind is dict or isinstance(item, tuple | list)) and _describe(item, arrays, parts)
        ):
            return False
    return True


def _is_plain_object(item: object) -> bool:
    """Such as a method's `self`."""
    return type(item).__hash__ is object.__hash__ and not is_data(item)
