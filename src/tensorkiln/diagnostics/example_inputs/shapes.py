"""Choosing free sizes: likely ones by their names, mended until the graph's guards hold."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral
from typing import TypeAlias

from tensorkiln.errors import InputError, OptionError, OptionLimitError
from tensorkiln.graph import Graph, Symbol, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.interface import Declaration, Interface, names_a_size
from tensorkiln.tensor.dtypes import Array

Choice: TypeAlias = dict[str, int]  # by the size's name, or by "input:axis" if it has none

_LENGTH, _IMAGE_SIDE, _CHANNELS = 128, 224, 3
_USUAL_SIZES = (512, 256, 64, 32, 1, 1024, 224, 16, 8, 4, 3, 2, 16000)
_LARGEST_SCANNED = 1024

_BATCH = re.compile(r"batch|^(b|bs)$", re.IGNORECASE)
_SEQUENCE = re.compile(r"seq|len|time|frame|token|step", re.IGNORECASE)
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_STATE = re.compile(r"state$|^(initial_)?[hc]_?(0|in)?$", re.IGNORECASE)


class FreeSizes:
    """Those of the inputs that are `missing`. Some are fixed by the user, or by given inputs."""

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
        self._fixed |= self._checked(chosen)

    def _checked(self, chosen: Mapping[str, int]) -> Choice:
        """A named size may also be called by its place."""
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
        """The likeliest first. Only a run can tell whether one suits the branch that it takes."""
        first = self._mended(graph, self._likely(), self._fixed)
        yield first
        seen = [first]
        open_keys = sorted(first.keys() - self._fixed.keys(), key=lambda it: (-first[it], it))
        for size in _USUAL_SIZES:
            for key in open_keys:
                choice = self._mended(graph, first | {key: size}, {key, *self._fixed})
                if choice not in seen and not self._broken(graph, choice):
                    seen.append(choice)
                    yield choice

    def _likely(self) -> Choice:
        """With a cache, the model takes one new token, and its mask covers the old and the new."""
        axes = [(it, *pair) for it in self._inputs.values() for pair in _free_axes(it).items()]
        has_cache = any(_CACHE.search(f"{it.name} {key}") for it, _, key in axes)
        choice = dict(self._fixed)
        for declared, axis, key in axes:
            choice.setdefault(key, _likely_size(declared, axis, key, has_cache))
        own = {key for it, _, key in axes if "mask" not in it.name.lower()}
        old = [choice[key] for it, axis, key in axes if axis and _CACHE.search(it.name)]
        new = [choice[key] for it, axis, key in axes if axis and "ids" in it.name.lower()]
        for _, axis, key in axes:
            terms = [term.strip() for term in key.split("+")]
            if key in self._fixed:
                continue
            if len(terms) > 1 and all(term.isdecimal() or term in choice for term in terms):
                choice[key] = sum(choice[it] if it in choice else int(it) for it in terms)
            elif old and axis and key not in own and "encoder" not in key:
                choice[key] = max(old) + max(new, default=1)
        return choice

    def _mended(self, graph: Graph, choice: Choice, fixed: Collection[str]) -> Choice:
        """Each step changes the sizes in one broken guard, so that fewer are broken."""
        while broken := self._broken(graph, choice):
            others = self._satisfying(graph, broken[0], choice, fixed)
            better = next((it for it in others if len(self._broken(graph, it)) < len(broken)), None)
            if better is None:
                break
            choice = better
        return choice

    def _satisfying(
        self, graph: Graph, guard: Guard, choice: Choice, fixed: Collection[str]
    ) -> Iterator[Choice]:
        """Equal sizes, such as an image's sides, are first changed together."""
        keys = {
            key: None
            for x in graph.inputs
            for axis, key in _free_axes(self._inputs[x.name]).items()
            if x.shape[axis] in guard.symbols and key not in fixed
        }
        margin = sizes.evaluate(guard.margin, self.symbols(graph, choice))
        for key in sorted(keys, key=lambda it: -choice[it]):
            now = choice[key]
            twins = [other for other in keys if choice[other] == now]
            for moved in [twins, [key]] if len(twins) > 1 else [twins]:
                for size in (*_USUAL_SIZES, now - margin, now + margin, *range(_LARGEST_SCANNED)):
                    other = choice | dict.fromkeys(moved, size)
                    if size > 0 and sizes.evaluate(guard.margin, self.symbols(graph, other)) >= 0:
                        yield other

    def _broken(self, graph: Graph, choice: Choice) -> list[Guard]:
        symbols = self.symbols(graph, choice)
        early = (guard for guard in graph.guards if guard.symbols <= symbols.keys())
        return [guard for guard in early if sizes.evaluate(guard.margin, symbols) < 0]


def _free_axes(declared: Declaration) -> dict[int, str]:
    return {
        axis: size if size and names_a_size(size) else f"{declared.name}:{axis}"
        for axis, size in enumerate(declared.shape or ())
        if not isinstance(size, int)
    }


def _likely_size(declared: Declaration, axis: int, key: str, has_cache: bool) -> int:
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
