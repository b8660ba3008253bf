"""Dense functions on several ranks: `all_reduce`, and steps that divide their batch."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from tensorkiln.api.jit import Function
from tensorkiln.api.program import Program
from tensorkiln.distributed.communicator import checksum
from tensorkiln.distributed.data_parallel import shard_batch
from tensorkiln.distributed.groups import Group, group_of
from tensorkiln.distributed.sharding import BATCH, batch_axis
from tensorkiln.driver.jit.arguments import Arguments, TraceSpec
from tensorkiln.driver.jit.captures import captures_of
from tensorkiln.driver.jit.state_guards import StateGuard
from tensorkiln.driver.options import CompileOptions, checked_options
from tensorkiln.errors import OptionError, TracingError
from tensorkiln.frontend.graph_calls import apply
from tensorkiln.frontend.pytrees import PyTree, flatten, path_name
from tensorkiln.frontend.scopes import ACTIVE
from tensorkiln.graph import Graph
from tensorkiln.operators.collectives import AllReduce, Combination

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# What may differ between equal ranks' printed graphs: serial numbers, origins and addresses.
_INCIDENTAL = re.compile(r"#\d+|  # .*| at 0x\w+")


def all_reduce(x: PyTree, combine: Combination = "sum", comm: Intracomm | None = None) -> PyTree:
    """Each array combined with those of the other ranks, by default all, element by element.

    It works in a traced function, and on plain arrays. `combine` is sum, prod, max or min.
    """
    group, (leaves, structure) = group_of(comm), flatten(x)
    names = list(map(path_name, structure.paths()))
    for number in sorted(range(len(names)), key=names.__getitem__):  # dicts may differ in order
        label = f"({names[number]!r} of {len(names)})" if names[number] else ""
        leaves[number] = apply(AllReduce(group.number, combine, label), leaves[number])
    return structure.unflatten(leaves)


def data_parallel(
    step: Callable[..., Any],
    batch: str | Iterable[str] | Mapping[str, int],
    comm: Intracomm | None = None,
    *,
    static_argnames: str | Iterable[str] = (),
    threads: int | None = None,
    precision: str = "fp32",
    backend: str = "cpu",
    cache: bool = True,
) -> DataParallel:
    """From a step that is written for a whole batch, one that each rank calls with its own part.

    Args:
        batch: The arguments that hold the examples along their first axis, or a dict from such
            arguments to another axis. All other arguments must be the same on every rank.
        comm: The ranks, by default all. Each of them calls this, and each calls the result.

    The other options are those of `jit`.
    """
    group = group_of(comm)
    cores = group.communicator.cores_per_rank()
    with group.step():
        options = checked_options(backend, cores if threads is None else threads, precision, cache)
        static = [static_argnames] if isinstance(static_argnames, str) else static_argnames
        spec = TraceSpec(step, static, _batch_axes(batch))
        return DataParallel(spec, options, group)


def _batch_axes(batch: str | Iterable[str] | Mapping[str, int]) -> dict[str, dict[int, str]]:
    listed = list(batch) if isinstance(batch, Iterable) and not isinstance(batch, str) else [batch]
    axes = batch if isinstance(batch, Mapping) else {}
    if not listed or not all(isinstance(it, str) and type(axes.get(it, 0)) is int for it in listed):
        raise OptionError(f'batch is given as ("x", "y") or {{"x": 1, "y": 0}}, not as {batch!r}')
    return {name: {axes.get(name, 0): BATCH.name} for name in listed}


class DataParallel:
    """What `data_parallel` gives. A result that has the batch's axis is this rank's part."""

    def __init__(self, spec: TraceSpec, options: CompileOptions, group: Group) -> None:
        functools.update_wrapper(self, spec.function, updated=())
        self._spec, self._group, self._has_run = spec, group, False
        self._function = Function(spec, options, functools.partial(shard_batch, group=group.number))
        self._outlines: dict[Hashable, _Outline] = {}

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if ACTIVE.get() is not None:
            raise TracingError("a data-parallel step cannot be traced; make the outer function one")
        with self._group.step():
            self._require_agreement(Arguments(self._spec, arguments, named))
            results = self._function(*arguments, **named)
        self._has_run = True
        return results

    def graph(self, /, *arguments: Any, **named: Any) -> Graph:
        """The graph that each rank runs, with its `AllReduce` nodes."""
        return self._function.graph(*arguments, **named)

    def program(self, /, *arguments: Any, **named: Any) -> Program:
        """The program that each rank runs, to be explained."""
        return self._function.program(*arguments, **named)

    def _require_agreement(self, arguments: Arguments) -> None:
        """Weights are compared only once: processors may round their updates differently."""
        outline = self._outlines.get(arguments.key)
        if outline is None or not outline.guard.holds(arguments.objects):
            outline = self._outlines[arguments.key] = _Outline.of(self._spec.function, arguments)
        facts, shared, _ = outline
        compared = [] if self._has_run else shared
        contents = {
            f"the argument {name!r}": checksum([arguments.arrays[name]]) for name in compared
        }
        self._group.require_same(facts | contents)


class _Outline(NamedTuple):
    """The `facts` of a traced step, on which ranks must agree, and its `shared` arguments."""

    facts: dict[str, str]
    shared: list[str]
    guard: StateGuard

    @staticmethod
    def of(step: Callable[..., Any], arguments: Arguments) -> _Outline:
        before = captures_of(step, arguments.objects)
        graph, _ = arguments.trace()
        facts = {f"the type and shape of {x.name!r}": str(x.type) for x in graph.inputs}
        facts |= {
            "the order of the arguments and of their parts": str([x.name for x in graph.inputs]),
            "what the step reads from around it": checksum(graph.constants()),
            "what the step computes": xxh3_64_hexdigest(_INCIDENTAL.sub("", str(graph)).encode()),
        }
        shared = [x.name for x in graph.inputs if batch_axis(x.shape) is None]
        return _Outline(facts, shared, StateGuard(step, arguments.objects, before))
