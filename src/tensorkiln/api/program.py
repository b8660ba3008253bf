"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from numpy.typing import ArrayLike

from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.inputs import find_device, snapshot
from tensorkiln.driver.program_files import save_program
from tensorkiln.errors import InputError, translate_exhaustion
from tensorkiln.graph.interface import Bindings, Interface
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.protocol import Progress
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from tensorkiln.api.tensors import Tensor
    from tensorkiln.diagnostics.check.verdict import Verdict
    from tensorkiln.diagnostics.explain import ProgramExplanation
    from tensorkiln.diagnostics.profile import Profile
    from tensorkiln.driver.async_run import Run

Inputs: TypeAlias = Mapping[str, ArrayLike] | None


class Program:
    """What `compile` gives. It may be run from several threads at once, pickled, and forked.

    With a `Builder`'s `bindings`, a run reads the bound inputs that it is not given, and writes
    the bound outputs.
    """

    def __init__(self, compiled: CompiledModel, bindings: Bindings | None = None) -> None:
        self._compiled, self._bindings = compiled, bindings or Bindings({}, {})
        self._adapts_inputs = bool(self._bindings.inputs or compiled.options.aliases)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{it.name!r}: {it}" for it in self.interface.inputs)
        return f"<Program of {inputs or 'no inputs'}>"

    @property
    def interface(self) -> Interface:
        """The inputs and outputs that the model declares."""
        return self._compiled.interface

    @overload
    def run(self, inputs: Inputs = None) -> dict[str, Array]: ...

    @overload
    def run(self, inputs: Inputs = None, *, device: str) -> dict[str, Tensor]: ...

    def run(self, inputs: Inputs = None, *, device: str | None = None) -> dict[str, Any]:
        """New arrays for the model's outputs, by name and in its order; or tensors on a device."""
        return self._run(inputs, device, NEVER)

    @translate_exhaustion()
    def run_async(self, inputs: Inputs = None, *, device: str | None = None) -> Run[dict[str, Any]]:
        """Start a run on a copy of the inputs, so that the caller may go on changing them."""
        from tensorkiln.driver.async_run import Run  # a warm start does not need it

        if isinstance(inputs, Mapping):  # anything else is for the run to refuse
            inputs = {name: snapshot(given) for name, given in inputs.items()}
        return Run(partial(self._run, inputs, device))

    @translate_exhaustion()
    def explain(self) -> ProgramExplanation:
        """The steps of a run, what each of them covers, and how the compiler came to them."""
        from tensorkiln.diagnostics.explain import explained  # a warm start does not need it

        return explained(self._compiled)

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

        return profile(self._compiled, self._with_bound(inputs), sizes, seconds, progress)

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

        return check(self._compiled, self._with_bound(inputs), sizes, tolerance, progress)

    @translate_exhaustion()
    def save(self, path: str | os.PathLike[str], strip: bool = False) -> None:
        """Write a file for `load_program`. `strip` leaves out which nodes each step covers."""
        save_program(self._compiled, path, strip)

    def _with_bound(self, inputs: Inputs) -> Mapping[str, Any]:
        given = {} if inputs is None else inputs
        bound = self._bindings.inputs
        return {**bound, **given} if bound and isinstance(given, Mapping) else given

    def _run(
        self, inputs: Inputs, device: str | None, cancellation: Cancellation
    ) -> dict[str, Any]:
        bound = self._bindings.outputs
        try:
            if inputs is None or self._adapts_inputs:
                inputs = self._compiled.with_copies(self._with_bound(inputs))
            # Finding the device now refuses a bad name before the run.
            resident = device is not None and find_device(device) is not None and not bound
            as_parts = device is not None  # a device holds only tensors
            _, outputs = self._compiled.run(inputs, cancellation, bound, resident, None, as_parts)
            if bound:
                _copy_to_bound(outputs, bound)
            if device is not None:
                from tensorkiln.api.tensors import Tensor  # a warm start does not need it

                return {name: Tensor(array, device=device) for name, array in outputs.items()}
            return outputs
        except Exception:
            with translate_exhaustion():  # entered only now, as a tiny run would notice its cost
                raise


def _copy_to_bound(outputs: dict[str, Array], bound: Mapping[str, Array]) -> None:
    """For the outputs that the runner did not write in place."""
    for name, array in bound.items():
        if outputs[name].shape != array.shape:
            raise InputError(
                f"output {name!r} has the shape {list(outputs[name].shape)}, "
                f"but the array bound to it has {list(array.shape)}"
            )
        if outputs[name] is not array:
            array[...], outputs[name] = outputs[name], array
