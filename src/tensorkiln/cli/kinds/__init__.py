"""The kinds of file that `inspect`, `verify` and `convert` take, in a module for each."""

from __future__ import annotations

from pathlib import Path

import tensorkiln as tk
from tensorkiln.cli.kinds import bytecode, checkpoints, models, programs, tensors
from tensorkiln.cli.kinds.base import Choices, Kind
from tensorkiln.cli.opening import GivenFile

__all__ = ["Choices", "kind_of"]

# The first that recognises a file is its kind. Whatever is left is taken for a model.
_KINDS = (programs.KIND, bytecode.KIND, checkpoints.KIND, tensors.KIND, models.KIND)


def kind_of(given: GivenFile, choices: Choices, destination: Path | None = None) -> Kind:
    """A store that has a checkpoint too is a model, unless what is asked for needs a checkpoint."""
    kind = next(kind for kind in _KINDS if kind.recognises(given))
    is_to_arrays = destination is not None and destination.suffix.lower() == ".npz"
    if (is_to_arrays or choices.palette is not None) and checkpoints.is_in_store(given):
        kind = checkpoints.KIND
    for option, chosen in choices._asdict().items():
        if chosen is not None and option not in kind.takes:
            raise tk.OptionError(f"--{option.replace('_', '-')} means nothing for {kind.name}")
    return kind
