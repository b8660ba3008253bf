"""`IOBinding`: inputs and outputs that stay in the caller's memory from run to run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.compat.onnxruntime.aliasing import Aliasing
from tensorkiln.compat.onnxruntime.devices import require_cpu
from tensorkiln.compat.onnxruntime.execution import Executor, cancellation_of
from tensorkiln.compat.onnxruntime.metadata import NodeArg
from tensorkiln.compat.onnxruntime.options import RunOptions
from tensorkiln.compat.onnxruntime.values import OrtValue, array_at, describe, misuse
from tensorkiln.driver.donation import StateUpdate, mark_refilled
from tensorkiln.errors import InputError
from tensorkiln.tensor.dtypes import Array

_MAX_COPIED_BYTES = 2**16  # copying so few takes less time than checking that it can be spared
_REMEDY = "refill such a buffer, by update_inplace or before you bind it again"


class Described(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...

    def get_overridable_initializers(self) -> list[NodeArg]: ...

    def get_outputs(self) -> list[NodeArg]: ...


class IOBinding:
    """An output that is bound without memory gets some, and keeps it while its shape stays.

    One that is bound to the memory of an input is updated in place, by a variant of the model.
    """

    def __init__(self, session: Described) -> None:
        self._session = session
        self._input_names = {it.name for it in session.get_inputs()}
        self._input_names |= {it.name for it in session.get_overridable_initializers()}
        self._types = {it.name: it.type for it in session.get_outputs()}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None until a run, if bound without memory
        self._given: set[str] = set()  # the outputs that are in the caller's memory
        self._offered: dict[str, Array] | None = None  # for kernels to write; None if out of date
        self._aliasing: Aliasing | None = None  # likewise

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if name not in self._input_names:
            raise misuse(f"there is no input {name!r} to bind")
        changed = self._inputs.get(name), arr_on_cpu
        if self._aliasing and any(map(self._aliasing.depends_on, changed)):
            self._aliasing = None
        self._inputs[name] = arr_on_cpu
        if isinstance(arr_on_cpu, np.ndarray):
            mark_refilled([arr_on_cpu])

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._content)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._bind(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} needs an element_type and a shape with its address")
        else:
            self._bind(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind(name, ortvalue.numpy() if ortvalue.has_value() else None)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [OrtValue(it, self._types.get(name, "")) for name, it in self._outputs.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(it) for it in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._aliasing = {}, None

    def clear_binding_outputs(self) -> None:
        self._outputs, self._given, self._aliasing = {}, set(), None

    def synchronize_inputs(self) -> None:
        """The CPU's memory is always up to date."""

    synchronize_outputs = synchronize_inputs
    get_outputs_as_ortvaluevector = get_outputs

    def _bind(self, name: str, array: Array | None) -> None:
        if array is not None or name in self._given:
            self._aliasing = None
        if array is None:
            self._given.discard(name)
        elif array.flags.writeable:
            self._given.add(name)
        else:
            raise misuse(f"output {name!r} cannot be bound to an array that is read-only")
        self._outputs[name], self._offered = array, None

    def _run(self, executor: Executor, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        if self._aliasing is None:
            given = {name: self._outputs[name] for name in self._given}
            self._aliasing, self._offered = Aliasing(self._inputs, given), None
        names, aliases, state = list(self._outputs), self._aliasing.aliases, self._aliasing.state
        if self._offered is None:
            others = self._outputs.keys() - dict(aliases).keys()
            self._offered = _worth_offering({name: self._outputs[name] for name in others})
        cancellation, inputs = cancellation_of(options), self._inputs | state
        executor = executor.with_aliases(aliases) if aliases else executor
        with StateUpdate(state, inputs, _REMEDY, cancellation) as update:
            self._store(executor.run(names, inputs, update, self._offered))

    def _store(self, results: list[Any]) -> None:
        """Copy what the kernels did not write in place; but nothing unless all of it fits."""
        pairs = zip(self._outputs.items(), results, strict=True)
        pending = [(name, bound, result) for (name, bound), result in pairs if result is not bound]
        for name, bound, result in pending:
            if name in self._given and not _fits(result, bound):
                found = describe(result) if isinstance(result, np.ndarray) else "no tensor"
                raise InputError(f"output {name!r} is {found}, but is bound to {describe(bound)}")
        for name, bound, result in pending:
            if _fits(result, bound):
                bound[...] = result
            else:
                self._outputs[name], self._offered = result, None


def _fits(result: object, bound: object) -> bool:
    if not isinstance(result, np.ndarray) or not isinstance(bound, np.ndarray):
        return False
    return (result.shape, result.dtype) == (bound.shape, bound.dtype)


def _worth_offering(outputs: Mapping[str, object]) -> dict[str, Array]:
    """The large arrays; but none if any overlap, as a kernel may read what another has written."""
    arrays = {name: it for name, it in outputs.items() if isinstance(it, np.ndarray)}
    spans = sorted((it.ctypes.data, it.nbytes) for it in arrays.values() if it.size)
    overlap = any(start + nbytes > following for (start, nbytes), (following, _) in pairwise(spans))
    large = {name: it for name, it in arrays.items() if it.nbytes > _MAX_COPIED_BYTES}
    return {} if overlap else large
