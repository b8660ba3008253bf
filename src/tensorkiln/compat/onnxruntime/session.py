"""`InferenceSession`: ONNX Runtime's ways to run a model, over a `CompiledModel`."""

from __future__ import annotations

import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorkiln.compat.onnxruntime.binding import IOBinding
from tensorkiln.compat.onnxruntime.devices import (
    CPU,
    OrtEpDevice,
    OrtMemoryInfo,
    Provider,
    get_ep_devices,
    warn_of_absent,
)
from tensorkiln.compat.onnxruntime.environment import no_effect
from tensorkiln.compat.onnxruntime.exceptions import Fail, also
from tensorkiln.compat.onnxruntime.execution import Executor
from tensorkiln.compat.onnxruntime.loader import load
from tensorkiln.compat.onnxruntime.metadata import (
    ModelMetadata,
    NodeArg,
    model_metadata,
    node_args,
    output_args,
)
from tensorkiln.compat.onnxruntime.options import RunOptions, SessionOptions
from tensorkiln.compat.onnxruntime.profiler import Profiler
from tensorkiln.compat.onnxruntime.unsupported import refusing
from tensorkiln.compat.onnxruntime.values import OrtValue
from tensorkiln.driver.sources import Loadable
from tensorkiln.errors import Error, InputError, OptionError


class InferenceSession:
    """Compiles a model for the CPU, whichever `providers` are asked for."""

    def __init__(
        self,
        path_or_bytes: Loadable,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        **kwargs: object,
    ) -> None:
        options = _own_options(sess_options)
        warn_of_absent(providers)
        if options.enable_profiling:
            self._profiler: Profiler | None = Profiler(options.profile_file_prefix)
            compiled = self._profiler.timed("session_initialization", load, path_or_bytes, options)
            weakref.finalize(self, _end_quietly, self._profiler)
        else:
            self._profiler, compiled = None, load(path_or_bytes, options)
        self._executor = Executor(compiled, self._profiler)

        # Packages read these, although they are private in ONNX Runtime too.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options, self._providers = options, [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        self._inputs_meta = node_args(compiled.interface.inputs)
        self._outputs_meta = output_args(compiled)
        self._overridable_initializers = node_args(compiled.interface.optional)
        self._model_meta = model_metadata(compiled.interface)

    # Running

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs that are named, or all of them."""
        return self._executor.run(output_names, input_feed, run_options, None)

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = self._executor.chosen(output_names)
        outputs = self._executor.run(names, input_dict_ort_values, run_options, None)
        types = {it.name: it.type for it in self._outputs_meta}
        return [OrtValue(output, types[name]) for name, output in zip(names, outputs, strict=True)]

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the outputs, `user_data`, and any error's text."""
        feed, names = self._executor.feeds.adapted(input_feed), self._executor.chosen(output_names)
        self._executor.feeds.require_complete(feed)

        def run_and_report() -> None:
            try:
                outputs, fault = self._executor.run(names, feed, run_options, None), ""
            except Exception as error:
                outputs, fault = [], str(error) or repr(error)
            callback(outputs, user_data, fault)

        threading.Thread(target=run_and_report, name="tensorkiln run_async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if getattr(iobinding, "_session", None) is not self:
            raise InputError("the binding must come from this session's io_binding()")
        try:
            iobinding._run(self._executor, run_options)
        except Error as error:
            raise also(RuntimeError, error) from None

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)
    run_with_ortvaluevector = refusing("OrtValueVector; use run_with_ort_values")

    # The model

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    # Providers

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        warn_of_absent(providers)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo()] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo()] * len(self._outputs_meta)

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return get_ep_devices() * len(self._inputs_meta)

    def get_tuning_results(self) -> list[object]:
        return []

    get_provider_graph_assignment_info = refusing("listing each provider's nodes", Fail)
    disable_fallback = enable_fallback = set_ep_dynamic_options = no_effect
    set_tuning_results = release_captured_graph = no_effect

    # Profiling

    def end_profiling(self) -> str:
        """Writes the profile and gives its file's name, or "" if none is being recorded."""
        return self._profiler.end() if self._profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiler.start_ns if self._profiler else 0


def _own_options(given: object) -> SessionOptions:
    """Of the real ONNX Runtime's options, only the attributes can be read."""
    if given is None or isinstance(given, SessionOptions):
        return given or SessionOptions()
    if not hasattr(given, "intra_op_num_threads"):
        raise also(TypeError, OptionError(f"sess_options must be a SessionOptions, not {given!r}"))
    names = [it.name for it in dataclasses.fields(SessionOptions) if hasattr(given, it.name)]
    return SessionOptions(**{name: getattr(given, name) for name in names})


def _end_quietly(profiler: Profiler) -> None:
    """For a session that goes without `end_profiling`. Its folder may be gone by then."""
    with suppress(Error):
        profiler.end()
