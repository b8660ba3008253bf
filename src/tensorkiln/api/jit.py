"""Python functions as compiled programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorkiln.api.engine import Engine
from tensorkiln.api.program import Program
from tensorkiln.driver.async_run import Run
from tensorkiln.driver.inputs import snapshot
from tensorkiln.driver.jit.arguments import Arguments, FreeAxes, TraceSpec
from tensorkiln.driver.jit.function import JitFunction, compile_traced
from tensorkiln.driver.options import checked_options
from tensorkiln.errors import translate_exhaustion
from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import Cancellation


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
    options = checked_options(backend, threads, precision, cache, engine=engine)
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)

    def decorate(function: Callable[..., Any]) -> Function:
        return Function(TraceSpec(function, [*numbers, *names], free or {}), options)

    return decorate if function is None else decorate(function)


class Function(JitFunction):
    """What `jit` gives. Called from another traced function, it is inlined."""

    @translate_exhaustion()
    def graph(self, /, *positional: Any, **named: Any) -> Graph:
        """The graph for arguments like these, for `save` or `compile`."""
        return self._transform(Arguments(self._spec, positional, named).trace()[0])

    @translate_exhaustion()
    def program(self, /, *positional: Any, **named: Any) -> Program:
        """The program for arguments like these, to be explained, profiled or saved."""
        trace = self._trace_for(Arguments(self._spec, positional, named))
        if trace.lifted:  # its program has inputs that the caller does not know of
            return Program(compile_traced(self.graph(*positional, **named), self._options))
        return Program(trace.program)

    @translate_exhaustion()
    def run_async(self, /, *positional: Any, **named: Any) -> Run[Any]:
        """As `Program.run_async`. A compile, if one is needed, comes first."""
        arguments = Arguments(self._spec, positional, named)
        trace = self._trace_for(arguments)
        inputs = {name: snapshot(array) for name, array in arguments.arrays.items()} | trace.lifted

        @translate_exhaustion()
        def work(cancellation: Cancellation) -> Any:
            _, outputs = trace.program.run(inputs, cancellation)
            return trace.results.unflatten(outputs.values())

        return Run(work)
