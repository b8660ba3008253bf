"""From a model and a session's options to compiled code."""

from __future__ import annotations

import os
from contextlib import suppress

from tensorkiln.compat.onnxruntime import exceptions
from tensorkiln.compat.onnxruntime.environment import Defaults
from tensorkiln.compat.onnxruntime.exceptions import also
from tensorkiln.compat.onnxruntime.options import SessionOptions
from tensorkiln.compat.onnxruntime.unsupported import CONTEXTS, refusal
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.options import MAX_THREADS, checked_options
from tensorkiln.driver.sources import Loadable, model_file, open_source
from tensorkiln.errors import (
    Cancelled,
    DTypeError,
    Error,
    ForeignFileError,
    FormatError,
    GraphError,
    ShapeError,
    UnsupportedError,
    translate_exhaustion,
)

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

_ORT_FORMAT = "models in the .ort format; use the .onnx file"
_REFUSED_ENTRIES = {
    ("session.load_model_format", "ORT"): _ORT_FORMAT,
    ("session.save_model_format", "ORT"): _ORT_FORMAT,
    ("session.disable_cpu_ep_fallback", "1"): "sessions that may not run on the CPU",
    ("ep.context_enable", "1"): CONTEXTS,
}
_KINDS: tuple[tuple[type[Error] | tuple[type[Error], ...], type[Error]], ...] = (
    (exceptions.InvalidArgument, exceptions.InvalidArgument),
    (Cancelled, exceptions.ModelLoadCanceled),
    (ForeignFileError, exceptions.InvalidProtobuf),
    (UnsupportedError, exceptions.NotImplemented),
    ((ShapeError, DTypeError), exceptions.Fail),
    (GraphError, exceptions.InvalidGraph),
    (Error, exceptions.Fail),
)


def load(model: Loadable, options: SessionOptions) -> CompiledModel:
    try:
        return _compile(model, options)
    except Error as error:
        raise _translated(error, model) from None


@translate_exhaustion()
def _compile(model: Loadable, options: SessionOptions) -> CompiledModel:
    def stop_if_cancelled(*progress: object) -> None:
        if options._load_cancelled:
            raise Cancelled("the load was cancelled")

    stop_if_cancelled()
    _refuse_what_cannot_be_met(options)
    checked = checked_options("cpu", _threads(options), "fp32", cache=True, seed=Defaults.seed)
    if options._edits or options.optimized_model_filepath or WEIGHTS_FOLDER in options._config:
        from tensorkiln.compat.onnxruntime.edits import edited  # it imports onnx

        source = edited(model, options, options._config.get(WEIGHTS_FOLDER))
    else:
        source = open_source(model)
    return CompiledModel(compile_source(source, checked, stop_if_cancelled), checked)


def _refuse_what_cannot_be_met(options: SessionOptions) -> None:
    for entry in options._config.items():
        if entry in _REFUSED_ENTRIES:
            raise refusal(_REFUSED_ENTRIES[entry])
    saves_ort = str(options.optimized_model_filepath).lower().endswith(".ort")
    if saves_ort and options._config.get("session.save_model_format") != "ONNX":
        raise refusal(_ORT_FORMAT)


def _threads(options: SessionOptions) -> int | None:
    own = options.use_per_session_threads
    threads = options.intra_op_num_threads if own else Defaults.shared_threads
    with suppress(TypeError):  # what is no number is for `checked_options` to refuse
        return min(threads, MAX_THREADS) if threads > 0 else None
    return threads


def _translated(error: Error, model: object) -> Error:
    is_path = isinstance(model, str | os.PathLike)
    if isinstance(error, FormatError):
        if is_path and not os.path.exists(model):  # type: ignore[arg-type]
            return also(exceptions.NoSuchFile, error)
        if is_path and os.path.isdir(model):  # type: ignore[arg-type]
            return also(exceptions.InvalidProtobuf, error)
        try:
            head = model_file(model).head(8)
        except FormatError:
            return also(exceptions.Fail if is_path else TypeError, error)
        if head[4:] == b"ORTM":
            return refusal(_ORT_FORMAT)
    return also(next(theirs for ours, theirs in _KINDS if isinstance(error, ours)), error)
