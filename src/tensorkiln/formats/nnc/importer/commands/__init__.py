"""What NNC's commands compute, in a file for each family. Importing this lists them all."""

from tensorkiln.formats.nnc.importer.commands import (
    control,
    copies,
    elementwise,
    losses,
    normalization,
    optimisers,
    products,
    reductions,
    windows,
)

__all__ = [
    "control",
    "copies",
    "elementwise",
    "losses",
    "normalization",
    "optimisers",
    "products",
    "reductions",
    "windows",
]
