"""A set of LLVM functions, each of which can be compiled, and cached, on its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

import xxhash

from tensorkiln.runtime.target import Target


class Input(NamedTuple):
    """An int64 that a function loads as it starts. Each caller has one of the `values` there."""

    name: str
    load: str
    values: tuple[Hashable, ...]


class Definition(NamedTuple):
    """A function's text. `callees` has the declaration of each function that it calls."""

    head: str  # with `@$` for its name
    inputs: list[Input]
    body: str
    callees: dict[str, str]

    def text(self, name: str) -> str:
        """An input is not loaded if it is the same number for all callers, or equals another."""
        lines = [self.head.replace("@$", f"@{name}")]
        loaded: dict[Hashable, str] = {}
        for it in self.inputs:
            first = it.values[0]
            if isinstance(first, int) and all(value == first for value in it.values):
                lines.append(f"{it.name} = add i64 {first:d}, 0")
            elif it.values in loaded:
                lines.append(f"{it.name} = add i64 {loaded[it.values]}, 0")
            else:
                lines.append(it.load)
                loaded[it.values] = it.name
        return "\n".join([*lines, self.body])


class Definable(Protocol):
    def definition(self) -> Definition: ...


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._functions: dict[str, Definition] = {}
        self._helpers: dict[Hashable, str] = {}
        self._helper_counts = Counter[str]()

    def __str__(self) -> str:
        return self._text(self._functions)

    def units(self) -> list[str]:
        """The text of a module for each function."""
        return [self._text([name]) for name in self._functions]

    def only(self, name: str) -> Module:
        """A module with just this function and its callees."""
        part, pending = Module(self.target), [name]
        for callee in pending:
            if callee in self._functions and callee not in part._functions:
                part._functions[callee] = self._functions[callee]
                pending += self._functions[callee].callees
        return part

    def define(self, function: Definable, name: str) -> None:
        self._functions[name] = function.definition()

    def merge(self, function: Definable, stem: str) -> str:
        """Define a function, unless one differs only in its inputs' values. Gives its name."""
        new = function.definition()
        text = "".join([new.head, *(it.load for it in new.inputs), new.body])
        name = f"{stem}_{xxhash.xxh3_128_hexdigest(text.encode())}"
        if old := self._functions.get(name):
            pairs = zip(old.inputs, new.inputs, strict=True)
            new = new._replace(inputs=[a._replace(values=a.values + b.values) for a, b in pairs])
        self._functions[name] = new
        return name

    def helper(self, name: str, write: Callable[[], Definable], key: Hashable = None) -> str:
        """Define a shared function on first use, and return its name. Each `key` gets its own."""
        if (name, key) not in self._helpers:
            unique = name if key is None else f"{name}_{self._helper_counts[name]}"
            self._helpers[name, key] = unique
            self._helper_counts[name] += 1
            self.define(write(), unique)
        return self._helpers[name, key]

    def _text(self, names: Iterable[str]) -> str:
        defined = {name: self._functions[name] for name in names}
        callees = {name: line for it in defined.values() for name, line in it.callees.items()}
        lines = [f'target triple = "{self.target.triple}"']
        lines += [line for name, line in callees.items() if name not in defined]
        lines += [it.text(name) for name, it in defined.items()]
        lines.append(f'attributes #0 = {{ nounwind "tune-cpu"="{self.target.cpu}" }}')
        return "\n".join(lines)
