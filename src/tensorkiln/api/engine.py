"""The pass engine as users get it."""

from __future__ import annotations

from tensorkiln import passes
from tensorkiln.passes.pipeline import add_standard_stages


class Engine(passes.Engine):
    """The stages "validate" and "optimise", to be extended and then given to `compile`."""

    def __init__(self) -> None:
        super().__init__()
        add_standard_stages(self)
