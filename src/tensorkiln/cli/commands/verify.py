"""`tensorkiln verify`: check a file's integrity."""

from __future__ import annotations

from tensorkiln.cli import options
from tensorkiln.cli.terminal import echo


def verify(file: options.File, base: options.Base = None) -> None:
    """Check that a file is whole and valid. Nothing in it is run."""
    from tensorkiln.cli.kinds import KindOptions, identify  # slow to import

    identify(file, KindOptions(options.parse_base(base))).verify()
    echo(f"{file}: ok")
