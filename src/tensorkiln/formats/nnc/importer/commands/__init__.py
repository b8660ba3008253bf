"""Converters for NNC's commands, in a file for each family. Importing this registers them all."""

from tensorkiln.formats.nnc.importer.commands import (  # noqa: F401
    control,
    convolution,
    elementwise,
    matmul,
    movement,
    normalization,
    reductions,
    training,
)
