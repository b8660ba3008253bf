"""One compiled form of a model, whose inputs and outputs have names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.driver.containers import part_numbers
from tensorkiln.errors import ShapeError
from tensorkiln.formats.container.kiln.programs import Signature, StoredVariant
from tensorkiln.graph.interface import Assumptions
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.runtime.protocol import Destinations, DeviceRunner, Options, Runner
from tensorkiln.tensor.devices import on_host
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.layouts import Form, Layout
from tensorkiln.tensor.memory import Memory, device_of, transfer


@dataclass(frozen=True, eq=False)
class Variant:
    """Inputs of the model that the `signature` lacks were compiled in as constants."""

    runner: Runner
    signature: Signature
    assumptions: Assumptions | None = None  # what it was specialised on; None for the default

    @staticmethod
    def linked(compiled: StoredVariant, options: Options) -> Variant:
        """From the machine code of a file."""
        return Variant(NativeRunner(compiled.code, options), compiled.signature)

    @property
    def compiled(self) -> StoredVariant | None:
        """What a file can hold of it. Only the cpu back end's code is stored."""
        runner = self.runner
        return (
            StoredVariant(self.signature, runner.code) if isinstance(runner, NativeRunner) else None
        )

    def placed(self, arrays: Mapping[str, Memory]) -> dict[str, Memory]:
        """The arrays on the host, but for those that are on the runner's own device already."""
        device = self.runner.device if isinstance(self.runner, DeviceRunner) else None
        return {name: x if device_of(x) is device else on_host(x) for name, x in arrays.items()}

    def run(
        self,
        arrays: Mapping[str, Any],
        cancellation: Cancellation,
        into: Mapping[str, Array] | None,
        resident: bool,
        outputs: tuple[str, ...] | None,
    ) -> dict[str, Any]:
        """See `CompiledModel.run`. The arrays have been checked, and `placed`."""
        runner, names = self.runner, self.signature.outputs
        inputs = [*map(arrays.__getitem__, self.signature.inputs)]
        results: list[Any]
        copied_back = self.signature.copied_back
        if resident and isinstance(runner, DeviceRunner):
            results = runner.run_on_device(inputs, cancellation, resident)
        else:
            offered = _destinations(into, names, inputs) if into else ()
            if outputs and not copied_back and isinstance(runner, NativeRunner):
                results = runner.run(inputs, cancellation, offered, _wanted(outputs, names))
            else:
                results = runner.run(inputs, cancellation, offered)
        if copied_back:
            named = dict(zip(names, results, strict=True))
            return named | _copy_back(named, arrays, copied_back, cancellation)
        if len(names) == 1:  # a tiny run would notice `zip`
            return {names[0]: results[0]}
        return dict(zip(names, results))  # noqa: B905 - and `strict`


def _copy_back(
    results: Mapping[str, Memory],
    arrays: Mapping[str, Memory],
    aliases: tuple[tuple[str, str], ...],
    cancellation: Cancellation,
) -> dict[str, Memory]:
    """Copy outputs over their inputs, and give those by the outputs' names."""
    targets = {output: arrays[name] for output, name in aliases if name in arrays}
    for output, target in targets.items():
        if (shape := results[output].shape) != target.shape:
            wanted = f"the input that it overwrites has {list(target.shape)}"
            raise ShapeError(f"output {output!r} has the shape {list(shape)}, but {wanted}")
    cancellation.note_overwriting(True)
    for output, target in targets.items():
        form = Form(target.shape, Layout.NCHW)
        transfer(results[output], form, target, form)
    return targets


@lru_cache(maxsize=256)
def _wanted(names: tuple[str, ...], tensors: tuple[str, ...]) -> frozenset[int]:
    return part_numbers(names, tensors)


def _destinations(
    into: Mapping[str, Array], names: tuple[str, ...], inputs: list[Memory]
) -> Destinations:
    return [_if_apart(into.get(name), inputs) for name in names]


def _if_apart(destination: Array | None, inputs: list[Memory]) -> Array | None:
    """A kernel must not write where another has yet to read."""
    on_the_host = (it for it in inputs if isinstance(it, np.ndarray))
    if destination is None or any(np.may_share_memory(destination, it) for it in on_the_host):
        return None
    return destination
