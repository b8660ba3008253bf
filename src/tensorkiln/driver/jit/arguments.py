"""The arguments of one call of a traced function, and the inputs that they become."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextvars import copy_context
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.driver.jit.captures import SCALARS
from tensorkiln.errors import InputError, OptionError
from tensorkiln.frontend.pytrees import Path, TreeDef, flatten, path_name
from tensorkiln.frontend.scopes import ConstantLifter
from tensorkiln.frontend.tracer import is_number
from tensorkiln.frontend.tracing import Parameter, Trace, graph_of, unique_names
from tensorkiln.graph import Graph, TensorType
from tensorkiln.graph.sizes import parse_size
from tensorkiln.tensor.dtypes import Array, DType, plain_array

FreeAxes: TypeAlias = int | Sequence[int] | Mapping[int, str | None]


class TraceSpec:
    """How a function is traced: which arguments are static or donated, and which sizes are free."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: Iterable[int | str],
        free: Mapping[str, FreeAxes],
        donated: Iterable[int | str] = (),
    ) -> None:
        if not callable(function):
            raise OptionError(f"only a function can be traced, not a {type(function).__name__}")
        if not isinstance(free, Mapping):
            raise OptionError(f"free must be a dict from arguments' names to axes, not {free!r}")
        self.function, self.free = function, {name: _axes(free[name]) for name in free}
        self._positional, takes = _parameter_names(function)

        def name_of(given: int | str, role: str) -> str:
            if not isinstance(given, int | str) or not takes(given):
                raise OptionError(f"the {role} argument {given!r} is not one of the function's")
            return self.name_at(given) if isinstance(given, int) else given

        self.static = {name_of(it, "static") for it in static}
        self.donated = {name_of(it, "donated") for it in donated}
        if both := self.static & self.donated:
            raise OptionError(f"the argument {min(both)!r} cannot be both static and donated")

    def name_at(self, position: int) -> str:
        names = self._positional
        return names[position] if -len(names) <= position < len(names) else f"arg{position}"

    def without_static(
        self,
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        keys: list[object],
        objects: list[object],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Replaces each static argument by None, and appends to `keys` and `objects` for it."""

        def kept(name: str, given: Any) -> Any:
            if name not in self.static:
                return given
            keys.append(_static_key(given, objects))
            return None

        positional = tuple(kept(self.name_at(number), x) for number, x in enumerate(arguments))
        return positional, {name: kept(name, x) for name, x in named.items()}


class Arguments:
    """`arrays` are the inputs, and `objects` the arguments that may hold state, such as `self`.

    Two calls with one `key` are traced to the same graph, unless state has changed between them.
    """

    def __init__(self, spec: TraceSpec, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        self._spec, self._count = spec, len(arguments)
        given = {spec.name_at(position): x for position, x in enumerate(arguments)}
        if twice := given.keys() & named.keys():
            raise TypeError(f"the argument {min(twice)!r} is given twice")
        given |= named
        self._names = list(given)
        self._static = {name: given.pop(name) for name in self._names if name in spec.static}
        self._leaves, self._structure = flatten(given)
        paths = self._structure.paths()
        self._traced = [number for number, leaf in enumerate(self._leaves) if is_data(leaf)]
        names = unique_names([path_name(paths[number]) for number in self._traced])
        leaves = [self._leaves[number] for number in self._traced]
        self.arrays = {name: _array(name, leaf) for name, leaf in zip(names, leaves, strict=True)}
        free = _free_axes(spec.free, [paths[number] for number in self._traced])
        self._types = list(map(_input_type, names, self.arrays.values(), leaves, free))
        others = [leaf for leaf in self._leaves if not is_data(leaf)]
        self.objects: list[object] = []
        static = tuple(_static_key(it, self.objects) for it in [*self._static.values(), *others])
        self.key = (self._count, *self._names, self._structure, *self._traced, *self._types, static)

    def donated(self) -> dict[str, object]:
        """The leaves of the donated arguments, by their inputs' names, or else by their paths."""
        names, paths = dict(zip(self._traced, self.arrays, strict=True)), self._structure.paths()
        return {
            names.get(number) or path_name(path): self._leaves[number]
            for number, path in enumerate(paths)
            if path[0] in self._spec.donated
        }

    def trace(self, lifting: ConstantLifter | None = None) -> tuple[Graph, TreeDef]:
        def on_tracers(*tracers: Any) -> Any:
            leaves = dict(enumerate(self._leaves)) | dict(zip(self._traced, tracers, strict=True))
            given = self._structure.unflatten(leaves.values()) | self._static
            positional = [given.pop(name) for name in self._names[: self._count]]
            return function(*positional, **given)

        function = self._spec.function
        parameters = [
            Parameter(TensorType(dtype, tuple(map(parse_size, shape))), weak, name)
            for name, dtype, shape, weak in self._types
        ]
        name = getattr(function, "__name__", "")
        # In a context of its own, so that an interrupt cannot leave a scope active.
        return copy_context().run(lambda: graph_of(Trace(on_tracers, parameters, name, lifting)))


def _parameter_names(function: Callable[..., Any]) -> tuple[list[str], Callable[[Any], bool]]:
    """The positional ones, and a test of whether the function takes a position or a name."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a function of NumPy's, say
        return [], lambda given: True
    positional = [it.name for it in parameters.values() if it.kind <= it.POSITIONAL_OR_KEYWORD]
    kinds = {it.kind for it in parameters.values()}

    def takes(given: int | str) -> bool:
        if not isinstance(given, int):
            return given in parameters or inspect.Parameter.VAR_KEYWORD in kinds
        is_open = inspect.Parameter.VAR_POSITIONAL in kinds
        return -len(positional) <= given and (given < len(positional) or is_open)

    return positional, takes


def _axes(given: FreeAxes) -> dict[int, str | None]:
    listed = given if isinstance(given, Collection) else [given]
    axes = dict(given) if isinstance(given, Mapping) else dict.fromkeys(listed)
    if not all(type(axis) is int and isinstance(name, str | None) for axis, name in axes.items()):
        raise OptionError(f'free axes are given as 0, (0, 1) or {{0: "batch"}}, not as {given!r}')
    return axes


def _free_axes(
    free: Mapping[str, dict[int, str | None]], paths: list[Path]
) -> list[dict[int, str | None]]:
    """A name covers all the arrays under it, unless a longer one does."""
    prefixes = [[path_name(path[:end]) for end in range(len(path), 0, -1)] for path in paths]
    for name in free.keys() - {name for names in prefixes for name in names}:
        arrays = ", ".join(repr(names[0]) for names in prefixes)
        raise OptionError(f"there is no argument {name!r}; the arrays of this call are {arrays}")
    return [next((free[name] for name in names if name in free), {}) for names in prefixes]


def is_data(leaf: object) -> bool:
    """Whether a leaf is traced. A class such as `np.float32` is not, though it has `__array__`."""
    return isinstance(leaf, int | float | complex) or hasattr(type(leaf), "__array__")


def _array(name: str, leaf: Any) -> Array:
    array = plain_array(leaf)
    if array.dtype.name not in DType.__members__ or (type(leaf) is int and array.dtype != np.int64):
        shown = f"an array of {array.dtype}" if array.ndim else repr(leaf)
        raise InputError(f"argument {name!r} cannot be traced: it is {shown}")
    return array


def _input_type(
    name: str, array: Array, leaf: object, free: Mapping[int, str | None]
) -> tuple[str, DType, tuple[int | str | None, ...], bool]:
    shape: list[int | str | None] = list(array.shape)
    for axis, size in free.items():
        if not -array.ndim <= axis < array.ndim:
            raise InputError(f"argument {name!r} has rank {array.ndim}, so no free axis {axis}")
        shape[axis] = size
    return name, DType.of(array.dtype), tuple(shape), is_number(leaf)


def is_plain_object(item: object) -> bool:
    """Such as a method's `self`. A key holds its `id`, so as not to keep it alive."""
    return type(item).__hash__ is object.__hash__ and item is not None and not is_data(item)


def _static_key(item: Any, objects: list[object]) -> Hashable:
    """1, 1.0 and True are equal, but do not trace alike."""
    if type(item) in (int, bool, str):
        return type(item).__name__, item
    leaves, structure = flatten(item)
    objects += (x for x in leaves if not isinstance(x, SCALARS))
    marks = (
        repr(x) if isinstance(x, float) else id(x) if is_plain_object(x) else x for x in leaves
    )
    key = structure, *zip(map(type, leaves), marks, strict=True)
    try:
        hash(key)
    except TypeError as error:
        raise InputError(f"an argument that is not traced must be hashable: {error}") from None
    return key
