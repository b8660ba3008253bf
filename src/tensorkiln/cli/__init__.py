"""The `tensorkiln` command."""

from tensorkiln.cli.application import main

__all__ = ["main"]
