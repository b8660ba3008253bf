"""Loops, branches and gradients, which join a function that is being traced, or run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.jit.arguments import Arguments, TraceSpec
from tensorkiln.driver.jit.function import compile_traced
from tensorkiln.driver.lru import Lru
from tensorkiln.driver.options import CompileOptions
from tensorkiln.errors import OptionError, translate_exhaustion
from tensorkiln.frontend import control_flow
from tensorkiln.frontend.gradients import differentiate, differentiate_graph
from tensorkiln.frontend.operands import Operand
from tensorkiln.frontend.pytrees import PyTree
from tensorkiln.frontend.scopes import ACTIVE, ConstantLifter
from tensorkiln.graph import Graph

_programs = Lru[CompiledModel](32)  # of calls outside `jit`, by their graphs' digests


def while_loop(
    cond: Callable[[PyTree], Operand], body: Callable[[PyTree], PyTree], state: PyTree
) -> PyTree:
    """`while cond(state): state = body(state)`, natively. The state keeps its types and shapes."""
    return _traced(lambda state: control_flow.while_loop(cond, body, state), state)


def switch(index: Operand, branches: Sequence[Callable[..., PyTree]], *arguments: PyTree) -> PyTree:
    """`branches[index](*arguments)`, natively. An index out of range picks the nearest branch."""
    return _traced(
        lambda index, given: control_flow.switch(index, branches, *given), index, arguments
    )


def value_and_grad(
    function: Callable[..., Any] | Graph,
    argnums: int | str | Iterable[int] | Iterable[str] = 0,
    has_aux: bool = False,
    *,
    output: str | None = None,
) -> Any:
    """As `grad`, but what it gives has the function's value first."""
    if isinstance(function, Graph):
        return _of_graph(function, argnums, has_aux, output, with_value=True)
    if not callable(function):
        raise OptionError(f"only a function or a graph has a gradient, not {function!r}")
    if output is not None:
        raise OptionError("output= is for graphs; a function must give the one number itself")
    positions = list(argnums) if isinstance(argnums, Iterable) else [argnums]

    @functools.wraps(function, updated=())
    def with_gradient(*arguments: Any, **named: Any) -> Any:
        chosen = _positions(positions, len(arguments))

        def on_variables(variables: PyTree) -> Any:
            given = dict(enumerate(arguments)) | dict(zip(chosen, variables, strict=True))
            return function(*given.values(), **named)

        def both(variables: PyTree) -> Any:
            return differentiate(on_variables, variables, has_aux)

        value, gradients = _traced(both, tuple(arguments[position] for position in chosen))
        return value, gradients if isinstance(argnums, Iterable) else gradients[0]

    return with_gradient


def grad(
    function: Callable[..., Any] | Graph,
    argnums: int | str | Iterable[int] | Iterable[str] = 0,
    has_aux: bool = False,
    *,
    output: str | None = None,
) -> Any:
    """The function that gives a function's gradient, or the graph that gives a graph's.

    Args:
        argnums: The argument to differentiate by, or a tuple of them. For a graph, the names
            of weights or inputs; each gets an output "d_NAME".
        has_aux: The function gives `(value, rest)`, and the new one `(gradient, rest)`.
        output: Which output of a graph is the loss, if it has several.
    """
    if isinstance(function, Graph):
        return _of_graph(function, argnums, has_aux, output, with_value=False)
    with_value = value_and_grad(function, argnums, has_aux, output=output)

    @functools.wraps(function, updated=())
    def gradient(*arguments: Any, **named: Any) -> Any:
        value, gradients = with_value(*arguments, **named)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _of_graph(
    graph: Graph,
    chosen: int | str | Iterable[int | str],
    has_aux: bool,
    output: str | None,
    with_value: bool,
) -> Graph:
    """A number stands for that input."""
    if has_aux:
        raise OptionError("has_aux is for functions; name a graph's loss with output=")
    inputs = [value.name for value in graph.inputs]
    names = [
        it if isinstance(it, str) else inputs[_positions([it], len(inputs))[0]]
        for it in ([chosen] if isinstance(chosen, int | str) else chosen)
    ]
    return differentiate_graph(graph, names, output, with_value)


def _positions(given: Sequence[Any], count: int) -> list[int]:
    if not all(isinstance(it, int) and -count <= it < count for it in given):
        raise OptionError(f"argnums is {list(given)}, but {count} arguments are given by position")
    positions = [it % count for it in given]
    if len(set(positions)) < len(positions):
        raise OptionError(f"argnums names an argument twice: {list(given)}")
    return positions


@translate_exhaustion()
def _traced(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Outside `jit` every call is traced anew, so that it sees the current values of its closure.

    Those arrays become inputs, so the graph usually stays the same and its program is reused.
    """
    if ACTIVE.get() is not None:
        return function(*arguments)
    traced, lifting = Arguments(TraceSpec(function, (), {}), arguments, {}), ConstantLifter()
    graph, results = traced.trace(lifting)
    program = compile_traced(graph, CompileOptions(), _programs)
    _, outputs = program.run(traced.arrays | lifting.arrays)
    return results.unflatten(outputs.values())
