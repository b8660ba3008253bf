"""The public pass engine, which also holds users' back ends."""

from __future__ import annotations

from tensorkiln import passes
from tensorkiln.backends.delegation import Backend
from tensorkiln.errors import OptionError
from tensorkiln.passes.pipeline import add_standard_stages


class Engine(passes.Engine):
    """The stages "validate" and "optimise", to be extended and then given to `compile`."""

    def __init__(self) -> None:
        super().__init__()
        add_standard_stages(self)
        self._backends: dict[str, Backend] = {}

    @property
    def backends(self) -> dict[str, Backend]:
        return dict(self._backends)

    def add_backend(self, name: str, backend: Backend) -> None:
        """Let `compile(..., backend=name, engine=self)` choose it."""
        if not isinstance(backend, Backend):
            raise OptionError(f"a back end must be an instance of tk.Backend, not {backend!r}")
        if name in self._backends:
            raise OptionError(f"there is already a back end named {name!r}")
        self._backends = {**self._backends, name: backend}  # copies of the engine share the dict
