"""The kinds of file that `inspect`, `verify` and `convert` take, with a module for each."""

from __future__ import annotations

from pathlib import Path

from tensorkiln.cli.files import FileArgument
from tensorkiln.cli.kinds.base import FileKind, KindOptions
from tensorkiln.cli.kinds.bytecode import MrubyBytecode
from tensorkiln.cli.kinds.checkpoints import Checkpoint, has_checkpoint
from tensorkiln.cli.kinds.models import Model
from tensorkiln.cli.kinds.programs import CompiledProgram
from tensorkiln.cli.kinds.tensors import SparseTensorFile
from tensorkiln.errors import OptionError

__all__ = ["KindOptions", "identify"]

# Tried in order. The last two have no magic number, and Model accepts any file.
_KINDS: list[type[FileKind]] = [CompiledProgram, MrubyBytecode, Checkpoint, SparseTensorFile, Model]


def identify(path: Path, options: KindOptions, destination: Path | None = None) -> FileKind:
    """A store with a graph and a checkpoint is a model, unless the request needs a checkpoint."""
    file = FileArgument.open(path)
    kind = next(kind for kind in _KINDS if kind.recognises(file))
    to_npz = destination is not None and destination.suffix.lower() == ".npz"
    if (to_npz or options.palette is not None) and has_checkpoint(file):
        kind = Checkpoint
    for option, value in options._asdict().items():
        if value is not None and option not in kind.accepted_options:
            raise OptionError(f"--{option.replace('_', '-')} means nothing for {kind.name}")
    return kind(file, options)
