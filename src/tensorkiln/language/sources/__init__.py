"""Where a language model comes from: a GGUF file, a folder, or a name on the hub."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from tensorkiln.errors import ForeignFileError, FormatError, OptionError, UnsupportedError
from tensorkiln.formats.readers import file_errors
from tensorkiln.language.decoder import OpenedModel
from tensorkiln.language.options import LoadOptions
from tensorkiln.language.sources import genai_folders, hub
from tensorkiln.language.sources.gguf_files import models_among, open_gguf
from tensorkiln.language.sources.safetensors_folders import INDEX, WEIGHTS, open_folder

# A folder's kind is that of the first of these files that it has.
_FOLDER_KINDS: dict[str, Callable[[Path, LoadOptions], OpenedModel]] = {
    genai_folders.CONFIG: genai_folders.open_folder,
    WEIGHTS: open_folder,
    INDEX: open_folder,
}
_FILE_SUFFIXES = (".gguf", ".safetensors", ".onnx", ".json", ".bin", ".kiln")


def open_model(source: object, options: LoadOptions) -> OpenedModel:
    path = _located(source, options)
    if os.path.isfile(path):
        return open_gguf(path, options)
    with file_errors(path):
        names = os.listdir(path)
    for marker, open_kind in _FOLDER_KINDS.items():
        if marker in names:
            return open_kind(path, options)
    if len(models := models_among(names)) > 1:
        raise OptionError(f"{path} has several models; name one of: {', '.join(models)}")
    if not models and any(name.endswith(".onnx") for name in names):
        needed = f"the {genai_folders.CONFIG} that onnxruntime-genai's model builder writes"
        raise UnsupportedError(f"{path} has an ONNX model, but not {needed}")
    if not models:
        raise ForeignFileError(f"{path} has no model: no {', '.join(_FOLDER_KINDS)} or GGUF file")
    return open_gguf(path / models[0], options)


def _located(source: object, options: LoadOptions) -> Path:
    """What looks like a path is never sent to the hub, even if it is missing."""
    if not isinstance(source, str | os.PathLike) or not (text := os.fsdecode(source)):
        raise OptionError(f"a language model is a path or a name on the hub, not {source!r:.80}")
    if os.path.lexists(text):
        return Path(text)
    name = hub.NAME.fullmatch(source) if isinstance(source, str) else None
    if name and not name["repository"].endswith(_FILE_SUFFIXES):
        if not os.path.lexists(os.path.dirname(name["repository"])) or text.startswith(hub.PREFIX):
            return hub.hub_path(name, options)
        raise FormatError(f"there is no file or folder {text}; on the hub it is {hub.PREFIX}{text}")
    hint = "" if Path(text).suffix or os.sep in text else "; a name on the hub is owner/model"
    raise FormatError(f"there is no file or folder {text}{hint}")
