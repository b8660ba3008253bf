"""The kinds of file that `inspect`, `verify` and `convert` take, in a module for each."""

from __future__ import annotations

import tensorkiln as tk
from tensorkiln.cli.kinds import bytecode, checkpoints, models, programs, tensors
from tensorkiln.cli.kinds.base import Choices, Kind
from tensorkiln.cli.opening import GivenFile

__all__ = ["Choices", "kind_of"]

# The first that recognises a file is its kind. Whatever is left is taken for a model.
_KINDS = (programs.KIND, bytecode.KIND, checkpoints.KIND, tensors.KIND, models.KIND)


def kind_of(given: GivenFile, choices: Choices) -> Kind:
    kind = next(kind for kind in _KINDS if kind.recognises(given))
    for option, chosen in choices._asdict().items():
        if chosen is not None and option not in kind.takes:
            raise tk.OptionError(f"--{option.replace('_', '-')} means nothing for {kind.name}")
    return kind
