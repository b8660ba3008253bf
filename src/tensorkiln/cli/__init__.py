"""The `tensorkiln` command."""

from tensorkiln.cli.commands import main

__all__ = ["main"]
