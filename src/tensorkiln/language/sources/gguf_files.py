"""GGUF files: which of them make up a model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from tensorkiln.errors import ForeignFileError, FormatError, OptionError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.language.checkpoint import Checkpoint, ModelFiles
from tensorkiln.language.compiler import compile_checkpoint
from tensorkiln.language.decoder import OpenedModel
from tensorkiln.language.options import LoadOptions

_MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")


def open_gguf(path: Path, options: LoadOptions) -> OpenedModel:
    """Any part of a split model stands for all of it."""
    if options.architecture:
        raise OptionError("an architecture of your own reads safetensors, not GGUF")
    files = ModelFiles(InputFile(path.with_name(name)) for name in parts_of(path.name))
    for file in files:
        if not file.nbytes:
            raise FormatError(f"{file} is empty")
        if file.head(len(_MAGIC)) != _MAGIC:
            kinds = "a language model is a GGUF file, a folder, or a name on the hub"
            raise ForeignFileError(f"{file} is not a GGUF file; {kinds}")
    return compile_checkpoint(path, files, _read, options)


def _read(files: ModelFiles) -> Checkpoint:
    from tensorkiln.language.sources.gguf_reader import read_checkpoint  # gguf is slow to import

    return read_checkpoint(files)


def parts_of(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)):
        return [name]
    stem, count = part["stem"], part["count"]
    return [f"{stem}-{number + 1:05}-of-{count}.gguf" for number in range(int(count))]


def models_among(names: Iterable[str]) -> list[str]:
    """The GGUF files, with only the first part of each that is split."""
    return sorted({parts_of(name)[0] for name in names if name.endswith(".gguf")})
