"""The options of a session and of a run. Those that only tune ONNX Runtime have no effect."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.compat.onnxruntime.devices import warn_of_absent
from tensorkiln.compat.onnxruntime.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
)
from tensorkiln.compat.onnxruntime.environment import no_effect
from tensorkiln.compat.onnxruntime.exceptions import Fail, also
from tensorkiln.compat.onnxruntime.unsupported import ADAPTERS, CONTEXTS, refusing
from tensorkiln.compat.onnxruntime.values import OrtValue
from tensorkiln.errors import OptionError
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.tensor.dtypes import Array

__all__ = ["RunOptions", "SessionOptions"]


class Config(dict[str, str]):
    """Config entries."""

    def add(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            fault = f"a config entry is two strings, not {key!r} and {value!r}"
            raise also(TypeError, OptionError(fault))
        self[key] = value

    def __missing__(self, key: str) -> str:
        raise also(RuntimeError, OptionError(f"there is no config entry {key!r}"))


@dataclass
class Edits:
    """What a session's options change in its model."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)  # in lower case
    initializers: dict[str, Array] = field(default_factory=dict)  # the model need not have these
    external_initializers: dict[str, Array] = field(default_factory=dict)
    external_files: dict[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class SessionOptions:
    """Fewer threads than 1 means all that the process may use."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0

    def __post_init__(self) -> None:
        self._config, self._edits = Config(), Edits()
        self._has_providers = self._load_cancelled = False

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._edits.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._edits.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's initialiser of this name, if it has one, by a copy."""
        self._edits.initializers[name] = _elements(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        _require_equal_lengths(names, values)
        self._edits.external_initializers.update(zip(names, map(_elements, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        _require_equal_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._edits.external_files[os.path.normpath(name)] = bytes(buffer)[:length]

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        warn_of_absent([name])
        self._has_providers = True

    def add_provider_for_devices(self, devices: object, options: Mapping[str, str]) -> None:
        self._has_providers = True

    def set_provider_selection_policy(self, policy: object) -> None:
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """Stops a session that is being made, after its current pass."""
        self._load_cancelled = cancel

    set_provider_selection_policy_delegate = set_provider_selection_policy
    register_custom_ops_library = refusing("libraries of custom operators", Fail)
    set_ep_context_data_read_func = refusing(CONTEXTS)
    clear_ep_context_data_read_func = no_effect


class RunOptions:
    def __init__(self) -> None:
        self.logid, self.log_severity_level, self.log_verbosity_level = "", -1, 0
        self.only_execute_path_to_fetches = False
        self._config, self._cancellation, self._terminate = Config(), Cancellation(), False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs a flag of its own, since native code reads that by its address."""
        vars(self).update(state, _cancellation=Cancellation())
        self.terminate = self._terminate

    @property
    def terminate(self) -> bool:
        """Stops the runs that have these options, now and until it is reset."""
        return self._terminate

    @terminate.setter
    def terminate(self, stop: bool) -> None:
        if stop:
            self._cancellation.request()
        elif self._terminate:
            self._cancellation = Cancellation()
        self._terminate = bool(stop)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._config[key]

    add_active_adapter = refusing(ADAPTERS)


def _elements(value: OrtValue) -> Array:
    if not isinstance(value, OrtValue):
        fault = f"an initialiser must be an OrtValue, not {type(value).__name__}"
        raise also(RuntimeError, OptionError(fault))
    return value.numpy()


def _require_equal_lengths(*lists: Sequence[object]) -> None:
    if len({len(it) for it in lists}) > 1:
        lengths = " and ".join(str(len(it)) for it in lists)
        raise also(RuntimeError, OptionError(f"the lists must be equally long, not {lengths}"))
