"""The `tensorkiln` command."""

import sys


def main() -> None:
    try:
        from tensorkiln.cli.application import run_command  # slow enough to be interrupted

        run_command()
    except KeyboardInterrupt:
        sys.exit(130)
