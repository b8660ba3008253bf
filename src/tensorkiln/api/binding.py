"""A program whose graph has arrays bound to its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.api.program import Program
from tensorkiln.api.tensors import Tensor
from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.driver.inputs import disagreement, normalised
from tensorkiln.driver.variants import Variants
from tensorkiln.errors import InputError, out_of_memory
from tensorkiln.graph.interface import Bindings
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.tensor.dtypes import Array


class BoundProgram(Program):
    """A run reads the bound inputs that it is not given, and gives back the bound outputs."""

    def __init__(self, variants: Variants, bindings: Bindings) -> None:
        super().__init__(variants)
        self._bindings = bindings

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundProgram, (self._variants, self._bindings)

    def _with_bound(self, inputs: Mapping[str, Any] | None) -> Mapping[str, Any]:
        given = super()._with_bound(inputs)
        return {**self._bindings.inputs, **given} if isinstance(given, Mapping) else given

    def _run(self, inputs: Mapping[str, Any], cancellation: Cancellation) -> dict[str, Array]:
        outputs = self._computed(self._with_bound(inputs), cancellation)
        for name, bound in self._bindings.outputs.items():
            if outputs[name].shape != bound.shape:
                raise InputError(
                    f"output {name!r} has the shape {list(outputs[name].shape)}, "
                    f"but the array bound to it has {list(bound.shape)}"
                )
            if outputs[name] is not bound:
                bound[...], outputs[name] = outputs[name], bound
        return outputs

    def _run_to(
        self, device: str, inputs: Mapping[str, Any], cancellation: Cancellation
    ) -> dict[str, Tensor]:
        """Bound arrays are on the host, so the outputs pass through it."""
        outputs = self._run(inputs, cancellation)
        return {name: Tensor(array, device=device) for name, array in outputs.items()}

    def _computed(self, inputs: Mapping[str, Any], cancellation: Cancellation) -> dict[str, Array]:
        """Native code writes straight into the bound arrays where it safely can."""
        variant = self._variants.default
        if variant is None or not isinstance(variant.runner, NativeRunner):
            return super()._run(inputs, cancellation)
        arrays = normalised(inputs, self.interface)
        if conflict := disagreement(variant.inputs, arrays):
            raise InputError(conflict)
        operands = [arrays[name] for name in variant.inputs]
        into = [self._destination(name, operands) for name in variant.outputs]
        try:
            results = variant.runner.run(operands, cancellation, into)
        except MemoryError as error:
            raise out_of_memory(error) from None
        return dict(zip(variant.outputs, results, strict=True))

    def _destination(self, name: str, operands: list[Array]) -> Array | None:
        bound = self._bindings.outputs.get(name)
        declared = next(it.dtype for it in self.interface.outputs if it.name == name)
        if bound is None or declared is None or bound.dtype != declared.numpy:
            return None
        is_apart = not any(np.may_share_memory(bound, operand) for operand in operands)
        return bound if bound.flags.carray and is_apart else None
