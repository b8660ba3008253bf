"""Rules that lower operators to NNC's commands. Importing this registers them all."""

from tensorkiln.formats.nnc.exporter.rules import (  # noqa: F401
    arithmetic,
    layers,
    movement,
)
