"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.api.tensors import Tensor, find_device
from tensorkiln.diagnostics.explain import ProgramExplanation, explained
from tensorkiln.driver.inputs import checked, snapshot
from tensorkiln.driver.variants import Variant, Variants
from tensorkiln.errors import ShapeError, translate_exhaustion
from tensorkiln.graph.interface import Interface
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.protocol import Progress
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from tensorkiln.diagnostics.check.verdict import Verdict
    from tensorkiln.diagnostics.profile import Profile
    from tensorkiln.driver.async_run import Run

_REMEMBERED_SIGNATURES = 512

Inputs: TypeAlias = Mapping[str, ArrayLike] | None


class Program:
    """What `compile` gives. It may be run from several threads at once, pickled, and forked."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._checked: dict[Hashable, Variant] = {}  # signatures that have run, and on what

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._variants,)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{it.name!r}: {it}" for it in self.interface.inputs)
        return f"<Program of {inputs or 'no inputs'}>"

    @property
    def interface(self) -> Interface:
        """The inputs and outputs that the model declares."""
        return self._variants.interface

    @overload
    def run(self, inputs: Inputs = None) -> dict[str, Array]: ...

    @overload
    def run(self, inputs: Inputs = None, *, device: str) -> dict[str, Tensor]: ...

    def run(self, inputs: Inputs = None, *, device: str | None = None) -> dict[str, Any]:
        """New arrays for the model's outputs, by name and in its order; or tensors on a device."""
        if device is None:
            return self._run({} if inputs is None else inputs, NEVER)
        return self._run_to(device, {} if inputs is None else inputs, NEVER)

    @translate_exhaustion()
    def run_async(self, inputs: Inputs = None, *, device: str | None = None) -> Run[dict[str, Any]]:
        """Start a run on a copy of the inputs, so that the caller may go on changing them."""
        from tensorkiln.driver.async_run import Run  # futures are slow to import

        run: Callable[..., Any] = self._run if device is None else partial(self._run_to, device)
        return Run(partial(run, _snapshot({} if inputs is None else inputs)))

    @translate_exhaustion()
    def explain(self) -> ProgramExplanation:
        """The steps of a run, what each of them covers, and how the compiler came to them."""
        return explained(self._variants)

    @translate_exhaustion()
    def profile(
        self,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        seconds: float = 1.0,
        progress: Progress | None = None,
    ) -> Profile:
        """Time each kernel. Inputs that are not given are made up, with these free `sizes`."""
        from tensorkiln.diagnostics.profile import profile  # it imports the compiler

        return profile(self._variants, self._with_bound(inputs), sizes, seconds, progress)

    @translate_exhaustion()
    def check(
        self,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        tolerance: float | None = None,
        progress: Progress | None = None,
    ) -> Verdict:
        """Compare with the reference on the unoptimised graph, and find what makes them differ."""
        from tensorkiln.diagnostics.check import check  # it imports the compiler

        return check(self._variants, self._with_bound(inputs), sizes, tolerance, progress)

    @translate_exhaustion()
    def save(self, path: str | os.PathLike[str], strip: bool = False) -> None:
        """Write a file for `load_program`. `strip` leaves out which nodes each step covers."""
        from tensorkiln.api.saving import save_program  # most programs are never saved

        save_program(self._variants, path, strip)

    def _with_bound(self, inputs: Mapping[str, Any] | None) -> Mapping[str, Any]:
        return {} if inputs is None else inputs

    def _run(self, inputs: Mapping[str, Any], cancellation: Cancellation) -> dict[str, Array]:
        signature = _signature(inputs)
        variant = self._checked.get(signature)
        try:
            if variant is not None:
                try:
                    return variant.run(inputs, cancellation)
                except ShapeError:  # sizes that depend on data may need another variant
                    if variant is self._variants.default and not variant.guessed:
                        raise
            return self._check_and_run(inputs, signature, cancellation)
        except Exception:
            with translate_exhaustion():  # entered only now, as a tiny run would notice its cost
                raise

    @translate_exhaustion()
    def _run_to(
        self, device: str, inputs: Mapping[str, Any], cancellation: Cancellation
    ) -> dict[str, Tensor]:
        find_device(device)  # a bad name is refused before the run, not after
        arrays = checked(inputs, self.interface)
        _, outputs = self._variants.run_anywhere(arrays, cancellation, resident=True)
        return {name: Tensor(array, device=device) for name, array in outputs.items()}

    def _check_and_run(
        self, inputs: Mapping[str, Any], signature: Hashable, cancellation: Cancellation
    ) -> dict[str, Array]:
        arrays = checked(inputs, self.interface)
        kept = self._variants.others.keys()
        variant, outputs = self._variants.run(arrays, cancellation)
        evicted = not kept <= self._variants.others.keys()
        if evicted or len(self._checked) >= _REMEMBERED_SIGNATURES:
            self._checked = {}
        untouched = all(arrays[name] is inputs[name] for name in arrays)
        if signature is not None and untouched and variant.inputs.keys() == arrays.keys():
            self._checked[signature] = variant
        return outputs


def _snapshot(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        return inputs  # for the run to refuse
    return {name: snapshot(given) for name, given in inputs.items()}


def _signature(inputs: Mapping[str, Any]) -> Hashable:
    """All that the checks of a run depend on, or None unless the inputs are plain dense arrays."""
    if type(inputs) is not dict:
        return None
    parts: list[Hashable] = []
    for name, array in inputs.items():
        if type(array) is not np.ndarray:
            return None
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            return None
        parts += name, array.dtype, array.shape
    return tuple(parts)
