"""Finding the Python state that a function may read: closures, globals and objects' attributes.

The search follows the names in the function's bytecode, and in that of each function and method
that it reaches. It runs none of the user's code, and does not enter the globals of libraries.
"""

from __future__ import annotations

import array
import dis
import functools
import inspect
import operator
import re
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.graph import Graph
from tensorkiln.graph.ir import Traced
from tensorkiln.operators import Op

Read: TypeAlias = Callable[[Any, Any], Any]  # takes an owner and a key
Part: TypeAlias = tuple[Read, Any]

MISSING = object()
SCALARS = (type(None), int, float, complex, str, bytes, np.number, np.bool_)
MAPPINGS = (dict, types.MappingProxyType)
SEQUENCES = (list, tuple, deque)
CONTAINERS = (*MAPPINGS, *SEQUENCES, set, frozenset)
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

MANY_ITEMS = 1024
_FEW_ITEMS = 16
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ["stdlib", "purelib", "platlib"]))
_READS_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_CALL_WITH_A_NAME = re.compile(
    r"(?P<before>LOAD_GLOBAL LOAD_(FAST|FAST_BORROW|DEREF|GLOBAL) (LOAD_ATTR )*)"
    r"LOAD_CONST (LOAD_CONST |LOAD_SMALL_INT )?(PRE)?CALL\b"
)
_LONGEST_CALL = 8  # instructions
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
# Python calls special methods that no code names. These ones compute no result of a trace.
_BOOKKEEPING = {
    *_CONSTRUCTORS,
    *("__repr__", "__str__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__del__"),
    *("__getstate__", "__setstate__", "__init_subclass__"),
}


class Capture(NamedTuple):
    """`read(owner, key)` gave the value. The owner is a position among the values found before."""

    owner: int
    read: Read
    key: Hashable
    value: Any
    first: int  # the position at which this same object was first found


def captures_of(function: Callable[..., Any], objects: Sequence[object]) -> list[Capture]:
    """Positions 0 and 1 are the function and the list of objects. The captures follow, from 2."""
    return _Search(function, objects).captures


def is_array(value: object) -> bool:
    """Whether NumPy can read its elements in place."""
    if issubclass(type(value), np.ndarray | bytearray | array.array):
        return True
    try:
        device, _ = type(value).__dlpack_device__(value)  # type: ignore[attr-defined]
        return bool(device == 1) and np.asarray(value) is not None
    except (AttributeError, TypeError, RuntimeError):  # as for a tensor that records gradients
        return False


class _Search:
    def __init__(self, function: Callable[..., Any], objects: Sequence[object]) -> None:
        self.captures: list[Capture] = []
        self._found = {id(function): 0}
        self._done: set[tuple[int, Read, Hashable]] = set()
        self._names: set[str] = set()  # of all the attributes that the code found so far reads
        self._optional: set[str] = set()  # of those that it asks for, and that may appear later
        self._package = _package_of(inspect.unwrap(function))
        owners: list[tuple[int, Any]] = [(0, function)]
        for position in range(len(objects)):
            owners += self._capture(1, objects, operator.getitem, position)
        known = -1
        # Code that is found later may read more of an object.
        while known < len(self._names) + len(self._optional):
            known = len(self._names) + len(self._optional)
            for position, owner in owners:  # which grows meanwhile
                for read, key in list(self._parts(owner)):
                    owners += self._capture(position, owner, read, key)

    def _capture(self, place: int, owner: Any, read: Read, key: Any) -> list[tuple[int, Any]]:
        """`place` is the owner's position. Gives the position and value of a new object."""
        if (place, read, key) in self._done:
            return []
        self._done.add((place, read, key))
        value, position = read(owner, key), len(self.captures) + 2
        if type(value) in weakref.ProxyTypes:  # which mimics its object, and raises once dead
            self.captures.append(Capture(place, read, key, value, position))
            return self._capture(position, value, _proxied, None)
        is_library = inspect.ismodule(value) and self._is_library(value)
        if is_library and read in (_global, _module):
            return []  # as for `np`, so that a plain function has nothing to check
        is_leaf = is_library or value is MISSING or read in (keys, items)
        is_leaf |= isinstance(value, (*SCALARS, Traced))
        first = position if is_leaf else self._found.setdefault(id(value), position)
        self.captures.append(Capture(place, read, key, value, first))
        if read is not _class_of and inspect.isclass(value) and not self._is_library(value):
            self._names |= _CONSTRUCTORS
        return [(position, value)] if first == position and not is_leaf else []

    def _parts(self, value: Any) -> Iterator[Part]:
        if isinstance(value, CONTAINERS):
            yield from _items_of(value)
        if names := WRAPPERS.get(type(value)):
            yield from ((getattr, name) for name in names)
        elif isinstance(value, Graph):
            yield getattr, "edits"
        elif isinstance(value, weakref.ref | ContextVar):
            yield _referent, None
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._names.add("getattr")
        elif is_array(value):
            yield from [(_elements, None)] if np.asarray(value).dtype == object else []
        elif inspect.isfunction(value) and not self._is_library(value):
            yield from self._code_parts(value)
            yield from self._attributes(value)
        elif not self._is_library(type(value)):
            yield _class_of, None
            yield from self._attributes(value)
        elif "__wrapped__" in _attributes_of(value):
            yield _own, "__wrapped__"
        elif not inspect.isfunction(value):
            yield from self._attributes(value)

    def _code_parts(self, function: types.FunctionType) -> Iterator[Part]:
        names = _names_in(function.__code__)
        self._optional |= names.optional
        self._names |= names.attributes | names.optional | (names.globals & _READS_ANY_ATTRIBUTE)
        yield from ((_global, it) for it in sorted(names.globals) if it in function.__globals__)
        yield from ((_module, name) for name in sorted(names.modules))
        yield from ((_cell, number) for number in range(len(function.__closure__ or ())))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not all(isinstance(it, SCALARS) for it in defaults):
            yield from [(getattr, "__defaults__"), (getattr, "__kwdefaults__")]

    def _attributes(self, value: Any) -> Iterator[Part]:
        """Of an instance, a class, a function or a module. A name may hide one of a base class."""
        if inspect.isclass(value) and self._is_library(value):
            return
        classes = (value if inspect.isclass(value) else type(value)).__mro__
        own, ours = _attributes_of(value), [it for it in classes if not self._is_library(it)]
        inherited = {name: it for kind in reversed(ours) for name, it in vars(kind).items()}
        wanted = set(self._names)
        if not wanted.isdisjoint(_READS_ANY_ATTRIBUTE) or self._has_unseen_reader(classes):
            wanted |= {name for name in [*own, *inherited] if not name.startswith("__")}
            yield _attribute_count, None
        elif "__getattr__" in inherited:  # a new attribute would take its place
            yield _attribute_count, None
        if inspect.isclass(value):
            special = (name for name in own if name.startswith("__") and name not in _BOOKKEEPING)
            wanted |= {name for name in special if inspect.isfunction(own[name])}
            yield from [(getattr, "__bases__")] if len(ours) > 1 else []
        elif slots := [it for kind in classes for it in vars(kind).values() if _is_slot(it)]:
            yield from ((_slot, it.__name__) for it in slots if it.__name__ in wanted)
        if _has_attributes(value):
            listed = [*own, *inherited, *sorted(self._optional)]
            yield from ((_own, name) for name in listed if name in wanted)

    def _has_unseen_reader(self, classes: Sequence[type]) -> bool:
        """Whether a library's method, whose code is not followed, may read any attribute."""
        called = self._names - _CONSTRUCTORS | {"__call__", "__getitem__", "__getattr__"}
        return Op in classes or any(
            isinstance(vars(kind)[name], types.FunctionType | property)
            for kind in classes
            if self._is_library(kind) and _package_of(kind) not in ("logging", "enum")
            for name in vars(kind).keys() & called
        )

    def _is_library(self, definition: Any) -> bool:
        """Of a module, class or function. The traced function's own package never is."""
        package = _package_of(definition)
        if package in ("tensorkiln", "numpy", "builtins", *sys.builtin_module_names):
            return True
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package != self._package and file.startswith(_LIBRARY_FOLDERS)


def _package_of(definition: Any) -> str:
    """A decorator gives its wrapper another function's `__module__`, but not its globals."""
    if inspect.isfunction(definition):
        name = definition.__globals__.get("__name__")
    else:
        name = getattr(definition, "__name__" if inspect.ismodule(definition) else "__module__", "")
    return str(name).partition(".")[0]


class _Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    optional: set[str]  # attributes, as in `getattr(self, "bias", None)`
    modules: set[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    """Those that it reads or imports, in nested functions too. Those that it only sets are not."""
    names, instructions = _Names(set(), set(), set(), set()), list(dis.get_instructions(code))
    for position, instruction in enumerate(instructions):
        if optional := _asked_for(instructions[position : position + _LONGEST_CALL]):
            names.optional.add(optional)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.attributes.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.modules.add(instruction.argval)
        elif instruction.opname == "MATCH_CLASS":  # a pattern's attributes are not among the names
            names.attributes.add("getattr")
    for nested in filter(inspect.iscode, code.co_consts):
        for ours, theirs in zip(names, _names_in(nested), strict=True):
            ours |= theirs
    return names


def _asked_for(instructions: list[dis.Instruction]) -> str | None:
    """The attribute, if these begin with a `getattr` or `hasattr` that spells out its name."""
    if instructions[0].argval not in ("getattr", "hasattr"):
        return None
    call = _CALL_WITH_A_NAME.match(" ".join(it.opname for it in instructions))
    return str(instructions[len(call["before"].split())].argval) if call else None


def _items_of(container: Any) -> Iterator[Part]:
    """A table of numbers or strings is read as a whole. So is a data set, which is not entered."""
    listed = items(container, None)
    is_table = len(listed) > _FEW_ITEMS and all(isinstance(it, SCALARS) for it in listed)
    yield keys, None
    if is_table or len(listed) > MANY_ITEMS:
        yield items, None
    elif isinstance(container, MAPPINGS):
        yield from ((_entry, key) for key in keys(container, None))
    elif isinstance(container, SEQUENCES):
        yield from ((_item, position) for position in range(len(container)))


def _is_slot(member: object) -> bool:
    return inspect.ismemberdescriptor(member) and hasattr(member.__objclass__, "__slots__")


def _has_attributes(value: object) -> bool:
    return bool(type(value).__dictoffset__) or isinstance(value, threading.local)


def _attributes_of(value: object) -> Mapping[str, Any]:
    return vars(value) if _has_attributes(value) else {}


# Ways to read a part of an object


def keys(container: Any, _: None) -> tuple[Any, ...]:
    """For a sequence, its length."""
    return (len(container),) if isinstance(container, SEQUENCES) else tuple(container)


def items(container: Any, _: None) -> tuple[Any, ...]:
    return tuple(container.values() if isinstance(container, MAPPINGS) else container)


def _attribute_count(value: object, _: None) -> int:
    return len(_attributes_of(value))


def _entry(mapping: Mapping[Any, Any], key: Hashable) -> Any:
    return mapping.get(key, MISSING)


def _item(sequence: Sequence[Any], position: int) -> Any:
    return sequence[position] if position < len(sequence) else MISSING


def _own(value: object, name: str) -> Any:
    return value.__dict__.get(name, MISSING)


def _slot(value: object, name: str) -> Any:
    return getattr(value, name, MISSING)


def _elements(objects: Any, _: None) -> list[Any]:
    return list(np.asarray(objects).flat)


def _referent(reference: weakref.ref[Any] | ContextVar[Any], _: None) -> Any:
    return reference.get(MISSING) if isinstance(reference, ContextVar) else reference()


def _proxied(proxy: Any, _: None) -> Any:
    """A proxy has no call that gives its object, but the methods that it gives are bound to it."""
    try:
        return getattr(proxy.__repr__, "__self__", MISSING)
    except ReferenceError:
        return MISSING


def _class_of(value: object, _: None) -> type:
    return type(value)


def _global(function: types.FunctionType, name: str) -> Any:
    return function.__globals__.get(name, MISSING)


def _module(function: types.FunctionType, name: str) -> Any:
    return sys.modules.get(name, MISSING)


def _cell(function: Any, number: int) -> Any:
    try:
        return function.__closure__[number].cell_contents
    except ValueError:  # the variable is not bound yet
        return MISSING


VARIABLE_READS = (_global, _cell)
ITEM_READS = (_entry, _item)
