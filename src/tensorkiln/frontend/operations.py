"""Making a function on terms into one that users call, on traced values or on plain arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from tensorkiln.errors import TracingError
from tensorkiln.frontend import tracer
from tensorkiln.frontend.pytrees import Tree, flatten, tree_map
from tensorkiln.frontend.scopes import ACTIVE, Scope
from tensorkiln.operators import Term
from tensorkiln.operators.evaluator import Evaluator

Arguments = ParamSpec("Arguments")

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(function: Callable[Arguments, Tree]) -> Callable[Arguments, Any]:
    """A function of `tk.ops`, which NumPy's of the same name stands for."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Any:
        def work() -> Tree:
            _require_fit(signature, arguments, named)
            return function(*arguments, **named)

        return performed(function.__name__, work)

    OPERATIONS[function.__name__] = call
    return call


def performed(name: str, work: Callable[[], Tree]) -> Tree:
    """Its terms become tracers. Outside a traced function it is evaluated at once, in NumPy."""
    if (scope := ACTIVE.get()) is None:
        with Scope(name).entered() as scope:
            results = performed(name, work)
        return _evaluated(scope, results)
    with scope.doing(name):
        return tree_map(_as_tracer, work())


def _require_fit(
    signature: inspect.Signature, arguments: Sequence[Any], named: Mapping[str, Any]
) -> None:
    """NumPy's functions have options that these lack."""
    try:
        signature.bind(*arguments, **named)
    except TypeError as error:
        raise TracingError(f"{error}; it takes {', '.join(signature.parameters)}") from None


def _as_tracer(result: Any) -> Any:
    return tracer.Tracer(result.value, Scope.active()) if isinstance(result, Term) else result


def _evaluated(scope: Scope, results: Tree) -> Tree:
    tracers, structure = flatten(results)
    for result in tracers:
        scope.graph.add_output("", result.value)
    arrays = Evaluator().run(scope.graph, [], {})
    scope.graph.dismantle()
    return structure.filled(map(np.array, arrays))
