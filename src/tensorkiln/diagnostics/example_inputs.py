"""Making up the inputs that the user has not given, such that the model runs on them.

Sizes are guessed from their names, then adjusted until the graph's guards hold. Elements are
guessed from the input's name and from the nodes that read it.
"""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from numbers import Integral
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln.driver.inputs import host_inputs
from tensorkiln.errors import (
    InputError,
    OptionError,
    OptionLimitError,
    RunError,
    ShapeError,
    UnsupportedError,
)
from tensorkiln.graph import Graph, Node, Symbol, TensorType, Value, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.interface import Declaration, Interface, is_size_name
from tensorkiln.graph.printer import printable
from tensorkiln.graph.types import check_limits
from tensorkiln.operators.control import ControlFlow
from tensorkiln.operators.elementwise import Cast, Div, Equal, Log, Sqrt, Where
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import Movement
from tensorkiln.runtime.text_format import format_inputs
from tensorkiln.tensor.dtypes import Array, DType

Result = TypeVar("Result")
Choice: TypeAlias = dict[str, int]  # free sizes, by name or else by "input:axis"

_MAX_ATTEMPTS = 32
_LENGTH, _IMAGE_SIDE, _CHANNELS = 128, 224, 3
_USUAL_SIZES = (512, 256, 64, 32, 1, 1024, 224, 16, 8, 4, 3, 2, 16000)
_LARGEST_SCANNED = 1024
_SAMPLE_RATE = 16000

_BATCH = re.compile(r"batch|^(b|bs)$", re.IGNORECASE)
_SEQUENCE = re.compile(r"seq|len|time|frame|token|step", re.IGNORECASE)
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_STATE = re.compile(r"state$|^(initial_)?[hc]_?(0|in)?$", re.IGNORECASE)
_RATE = re.compile(r"^sr$|sampl\w*rate", re.IGNORECASE)
_NEEDS_POSITIVE = {(Log, 0), (Sqrt, 0), (Div, 1)}


class Example(NamedTuple, Generic[Result]):
    """All the inputs, the names of those that were `made_up`, and the result of running on them."""

    inputs: dict[str, Array]
    made_up: tuple[str, ...]
    result: Result

    @property
    def types(self) -> dict[str, str]:
        return {name: str(TensorType.of_result(array)) for name, array in self.inputs.items()}

    def describe(self) -> dict[str, str]:
        return format_inputs(self.types, self.made_up)


def run_on_example(
    interface: Interface,
    load: Callable[[], Graph],
    given: Mapping[str, object],
    sizes: Mapping[str, int] | None,
    run: Callable[[dict[str, Array]], Result],
) -> Example[Result]:
    """Try choices of free sizes until `run` succeeds. `load` is needed only for missing inputs."""
    arrays = _given_arrays(given, interface)
    free = _FreeSizes(interface, arrays, {} if sizes is None else sizes)
    if not free.missing:
        return Example(arrays, (), run(arrays))
    graph, failures = load(), []
    for choice in itertools.islice(free.choices(graph), _MAX_ATTEMPTS):
        shapes = {it.name: free.shape(it, choice) for it in free.missing}
        symbols = free.symbols(graph, choice)
        made = {it.name: _make_up_array(it, shapes[it.name], graph, symbols) for it in free.missing}
        inputs = host_inputs(arrays | made, interface)
        try:
            return Example(inputs, tuple(made), run(inputs))
        except (InputError, RunError, ShapeError) as error:
            tried = ", ".join(f"{name}={size}" for name, size in choice.items()) or "no free size"
            hint = f"the inputs were made up, with {tried}; give the inputs, or other sizes"
            failures.append(type(error)(f"{error}\n  hint: {printable(hint)}"))
    raise failures[0]


def _given_arrays(given: Mapping[str, object], interface: Interface) -> dict[str, Array]:
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dict of arrays by name, not {type(given).__name__}")
    declared = (*interface.inputs, *interface.optional)
    for container in (it for it in declared if it.is_container):
        raise UnsupportedError(f"input {container.name!r} is not a tensor, so it can only be run")
    if given.keys() - {it.name for it in declared}:
        host_inputs(dict.fromkeys(it.name for it in interface.inputs) | dict(given), interface)
    return host_inputs(given, Interface((), interface.outputs, optional=declared))


class _FreeSizes:
    """The free sizes of the `missing` inputs. The user or the given inputs may fix some of them."""

    def __init__(
        self, interface: Interface, given: Mapping[str, Array], chosen: Mapping[str, int]
    ) -> None:
        self.missing = [it for it in interface.inputs if it.name not in given]
        for declared in self.missing:
            if declared.shape is None:
                raise InputError(f"input {declared.name!r} declares no shape, so it must be given")
        self._inputs = {it.name: it for it in interface.inputs}
        self._given = given
        self._fixed: Choice = {
            key: given[it.name].shape[axis]
            for it in interface.inputs
            if it.name in given
            for axis, key in _free_axes(it).items()
        }
        self._fixed |= self._validate(chosen)

    def _validate(self, chosen: Mapping[str, int]) -> Choice:
        """Validate the user's sizes. A named size may also be given as "input:axis"."""
        if not isinstance(chosen, Mapping):
            raise OptionError(f"sizes must be a dict of numbers by name, not {chosen!r}")
        keys = {
            name: key
            for it in self.missing
            for axis, key in _free_axes(it).items()
            if key not in self._fixed
            for name in (key, f"{it.name}:{axis}")
        }
        for name, size in chosen.items():
            if name not in keys:
                known = ", ".join(dict.fromkeys(keys.values())) or "none"
                raise OptionError(
                    f"no input left to make up has a size {name!r}; their sizes are: {known}"
                )
            if not isinstance(size, Integral) or not 0 <= int(size) <= sizes.MAX_FREE_SIZE:
                kind = OptionLimitError if isinstance(size, Integral) and size > 0 else OptionError
                limits = f"from 0 to {sizes.MAX_FREE_SIZE}"
                raise kind(f"the size {name} must be a whole number {limits}, not {size!r}")
        return {keys[name]: int(size) for name, size in chosen.items()}

    def shape(self, declared: Declaration, choice: Choice) -> tuple[int, ...]:
        if declared.name in self._given:
            return self._given[declared.name].shape
        keys, shape = _free_axes(declared), enumerate(declared.shape or ())
        return tuple(size if isinstance(size, int) else choice[keys[axis]] for axis, size in shape)

    def symbols(self, graph: Graph, choice: Choice) -> dict[Symbol, int]:
        return {
            size: number
            for x in graph.inputs
            for size, number in zip(x.shape, self.shape(self._inputs[x.name], choice), strict=True)
            if isinstance(size, Symbol)
        }

    def choices(self, graph: Graph) -> Iterator[Choice]:
        """The likeliest first. Guards inside branches are not checked, so a run may reject one."""
        first = self._repair(graph, self._first_guess(), self._fixed)
        yield first
        seen = [first]
        open_keys = sorted(first.keys() - self._fixed.keys(), key=lambda it: (-first[it], it))
        for size in _USUAL_SIZES:
            for key in open_keys:
                choice = self._repair(graph, first | {key: size}, {key, *self._fixed})
                if choice not in seen and not self._violated(graph, choice):
                    seen.append(choice)
                    yield choice

    def _first_guess(self) -> Choice:
        """A model with a KV cache takes one new token, and its mask covers past and new tokens."""
        axes = [(it, *pair) for it in self._inputs.values() for pair in _free_axes(it).items()]
        has_cache = any(_CACHE.search(f"{it.name} {key}") for it, _, key in axes)
        choice = dict(self._fixed)
        for declared, axis, key in axes:
            choice.setdefault(key, _guess_size(declared, axis, key, has_cache))
        non_mask_keys = {key for it, _, key in axes if "mask" not in it.name.lower()}
        past = [choice[key] for it, axis, key in axes if axis and _CACHE.search(it.name)]
        new = [choice[key] for it, axis, key in axes if axis and "ids" in it.name.lower()]
        for _, axis, key in axes:
            terms = [term.strip() for term in key.split("+")]
            if key in self._fixed:
                continue
            if len(terms) > 1 and all(term.isdecimal() or term in choice for term in terms):
                choice[key] = sum(choice[it] if it in choice else int(it) for it in terms)
            elif past and axis and key not in non_mask_keys and "encoder" not in key:
                choice[key] = max(past) + max(new, default=1)
        return choice

    def _repair(self, graph: Graph, choice: Choice, fixed: Collection[str]) -> Choice:
        """Greedy search: each step satisfies one violated guard and leaves fewer violated."""
        while violated := self._violated(graph, choice):
            others = self._satisfying(graph, violated[0], choice, fixed)
            better = next(
                (it for it in others if len(self._violated(graph, it)) < len(violated)), None
            )
            if better is None:
                break
            choice = better
        return choice

    def _satisfying(
        self, graph: Graph, guard: Guard, choice: Choice, fixed: Collection[str]
    ) -> Iterator[Choice]:
        """Choices that satisfy the guard. Equal sizes, like an image's sides, first move as one."""
        keys = {
            key: None
            for x in graph.inputs
            for axis, key in _free_axes(self._inputs[x.name]).items()
            if x.shape[axis] in guard.symbols and key not in fixed
        }
        margin = sizes.evaluate(guard.margin, self.symbols(graph, choice))
        for key in sorted(keys, key=lambda it: -choice[it]):
            now = choice[key]
            equal = [other for other in keys if choice[other] == now]
            for moved in [equal, [key]] if len(equal) > 1 else [equal]:
                for size in (*_USUAL_SIZES, now - margin, now + margin, *range(_LARGEST_SCANNED)):
                    other = choice | dict.fromkeys(moved, size)
                    if size > 0 and sizes.evaluate(guard.margin, self.symbols(graph, other)) >= 0:
                        yield other

    def _violated(self, graph: Graph, choice: Choice) -> list[Guard]:
        symbols = self.symbols(graph, choice)
        decidable = (guard for guard in graph.guards if guard.symbols <= symbols.keys())
        return [guard for guard in decidable if sizes.evaluate(guard.margin, symbols) < 0]


def _free_axes(declared: Declaration) -> dict[int, str]:
    return {
        axis: size if size and is_size_name(size) else f"{declared.name}:{axis}"
        for axis, size in enumerate(declared.shape or ())
        if not isinstance(size, int)
    }


def _guess_size(declared: Declaration, axis: int, key: str, has_cache: bool) -> int:
    rank, name = len(declared.shape or ()), key if key in (declared.shape or ()) else ""
    is_leading = axis == 0 and rank > 1 and not _SEQUENCE.search(name)
    if _BATCH.search(name) or is_leading or _STATE.search(declared.name):
        return 1
    if _CACHE.search(declared.name):
        return _LENGTH - 1
    if declared.dtype and declared.dtype.is_integer and declared.dtype.bits > 8:
        return 1 if has_cache and "encoder" not in key else _LENGTH
    if rank == 4:
        has_channels = _CHANNELS in (declared.shape or ())[1:]
        return _CHANNELS if axis == 1 and not has_channels else _IMAGE_SIDE
    return _LENGTH


def _make_up_array(
    declared: Declaration, shape: tuple[int, ...], graph: Graph, symbols: Mapping[Symbol, int]
) -> Array:
    """Deterministic: the generator is seeded with the input's name."""
    dtype, name = declared.dtype or DType.float32, declared.name.lower()
    check_limits(TensorType(dtype, shape))
    generator = np.random.default_rng(zlib.crc32(ascii(name).encode()))
    uses = [use for value in graph.inputs if value.name == declared.name for use in _uses(value)]
    if "mask" in name or dtype is DType.bool:
        return np.ones(shape, dtype.numpy)
    if dtype is DType.string:
        return np.full(shape, "some text", object)
    if dtype.is_integer:
        limits = [limit for use in uses if (limit := _index_limit(*use, symbols))]
        limit = min(*limits, int(dtype.highest) + 1) if limits else None
        return _integers(name, TensorType(dtype, shape), limit, uses, generator)
    numbers: Array = generator.standard_normal(shape, np.float32)
    is_factor = not shape or "scale" in name
    if is_factor or any((type(node.op), port) in _NEEDS_POSITIVE for node, port in uses):
        numbers = np.abs(numbers) + 0.5
    return np.asarray(numbers, dtype.numpy)


def _integers(
    name: str,
    type: TensorType,
    limit: int | None,
    uses: list[tuple[Node, int]],
    generator: np.random.Generator,
) -> Array:
    """The default is 1, which suits counts, lengths and most indices."""
    shape, dtype = sizes.fixed(type.shape), type.dtype.numpy
    if name in ("axis", "axes"):
        return np.arange(math.prod(shape), dtype=dtype).reshape(shape)
    if "position" in name and shape:
        positions = np.arange(shape[-1]) % (limit or max(shape[-1], 1))
        return np.broadcast_to(positions, shape).astype(dtype)
    if limit or (type.dtype is DType.uint8 and type.rank > 1):
        return np.asarray(generator.integers(0, limit or 256, shape, dtype))
    expected = list(_compared_with(uses)) if type.size == 1 else []
    usual = [_SAMPLE_RATE] if _RATE.search(name) else []
    return np.full(shape, [*expected, *usual, 1][0]).astype(dtype)


def _uses(start: Value) -> Iterator[tuple[Node, int]]:
    """The uses of a value, followed through the nodes that only forward its elements."""
    values, seen = [start], {start}
    for value in values:
        for node, port in value.uses:
            yield node, port
            onward = [it for it in _forwarded_to(node, port) if it not in seen]
            values += onward
            seen.update(onward)


def _forwarded_to(node: Node, port: int) -> list[Value]:
    if isinstance(node.op, ControlFlow):
        return [nested.inputs[port - 1] for nested in node.op.graphs if port > 0]
    is_data = port == 0 if isinstance(node.op, Gather) else port > 0 and isinstance(node.op, Where)
    return [node.output] if is_data or isinstance(node.op, Movement | Cast) else []


def _index_limit(node: Node, port: int, symbols: Mapping[Symbol, int]) -> int | None:
    """The size of the axis that this input of a node indexes, if it does and that is known."""
    first_index = 2 if isinstance(node.op, Put) else 1
    if not isinstance(node.op, Gather | Take | Put) or port < first_index:
        return None
    axis = node.op.axis if isinstance(node.op, Gather) else port - first_index
    size = sizes.substitute(node.inputs[0].shape[axis], symbols)
    return size if isinstance(size, int) else None


def _compared_with(uses: list[tuple[Node, int]]) -> Iterator[int]:
    """Constants that the input is tested against: given `rate == 16000`, that is a good rate."""
    for node, port in uses:
        other = node.inputs[1 - port].array if isinstance(node.op, Equal) else None
        if other is not None and other.size == 1 and other.item() > 0:
            yield int(other.item())
