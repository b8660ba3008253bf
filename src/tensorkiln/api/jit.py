"""Python functions as compiled programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from tensorkiln.api.engine import Engine
from tensorkiln.api.program import Program
from tensorkiln.driver.async_run import Run
from tensorkiln.driver.donation import mark_refilled
from tensorkiln.driver.inputs import snapshot
from tensorkiln.driver.jit.arguments import Arguments, FreeAxes, TraceSpec, is_data
from tensorkiln.driver.jit.function import JitFunction, compile_traced
from tensorkiln.driver.options import checked_options
from tensorkiln.errors import translate_exhaustion
from tensorkiln.frontend.pytrees import PyTree, flatten
from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.tensor.dtypes import plain_array


def jit(
    function: Callable[..., Any] | None = None,
    *,
    free: Mapping[str, FreeAxes] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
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
        donate_argnums: Arguments whose arrays are overwritten by results of the same types, so
            that state is updated in place. Go on with the results.
        donate_argnames: The same, by name.

    The other options are those of `compile`.
    """
    options = checked_options(backend, threads, precision, cache, engine=engine)
    static = [*_listed(static_argnums), *_listed(static_argnames)]
    donated = [*_listed(donate_argnums), *_listed(donate_argnames)]

    def decorate(function: Callable[..., Any]) -> Function:
        return Function(TraceSpec(function, static, free or {}, donated), options)

    return decorate if function is None else decorate(function)


def _listed(given: int | str | Iterable[int | str] | None) -> list[int | str]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


class Function(JitFunction):
    """What `jit` gives. Called from another traced function, it is inlined."""

    @translate_exhaustion()
    def graph(self, /, *positional: Any, **named: Any) -> Graph:
        """The graph for arguments like these, for `save` or `compile`."""
        return self._transform(Arguments(self._spec, positional, named).trace()[0])

    @translate_exhaustion()
    def program(self, /, *positional: Any, **named: Any) -> Program:
        """The program for arguments like these, to be explained, profiled or saved.

        Its own runs overwrite nothing: they work on copies of the donated arguments.
        """
        trace = self._trace_for(Arguments(self._spec, positional, named))
        if trace.lifted:  # its program has inputs that the caller does not know of
            return Program(compile_traced(self.graph(*positional, **named), trace.program.options))
        return Program(trace.program)

    @translate_exhaustion()
    def run_async(self, /, *positional: Any, **named: Any) -> Run[Any]:
        """As `Program.run_async`. A compile, if one is needed, comes first.

        Donated arrays are not copied, and belong to the run until it has ended.
        """
        arguments = Arguments(self._spec, positional, named)
        trace = self._trace_for(arguments)
        inputs = arguments.arrays | trace.lifted
        update = trace.update_for(arguments, inputs, Cancellation())
        donated = {name for _, name in trace.program.options.aliases}
        inputs |= {name: snapshot(inputs[name]) for name in arguments.arrays.keys() - donated}
        return Run(partial(trace.run, inputs), update)

    def refilled(self, /, *state: PyTree) -> None:
        """Say that donated arrays, which a failed call left half written, are whole again."""
        mark_refilled(plain_array(leaf) for leaf in flatten(state)[0] if is_data(leaf))
