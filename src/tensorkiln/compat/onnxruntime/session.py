"""A stand-in for ONNX Runtime's session, so that code moves over by changing its import."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from tensorkiln.api.models import compile
from tensorkiln.compat.onnxruntime.options import CPU, SessionOptions
from tensorkiln.driver.sources import Loadable
from tensorkiln.errors import InputError, OptionError
from tensorkiln.graph.interface import Declaration
from tensorkiln.tensor.dtypes import Array, DType

Provider: TypeAlias = str | tuple[str, Mapping[str, object]]

_TYPE_NAMES = {DType.float32: "float", DType.float64: "double", None: "undefined"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0


class InferenceSession:
    """Compiles a model for the CPU, which `providers` must therefore include if it is given."""

    def __init__(
        self,
        path_or_bytes: Loadable,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        self.set_providers(providers)
        self._options = sess_options or SessionOptions()
        if not hasattr(self._options, "intra_op_num_threads"):
            raise OptionError(f"sess_options must be a SessionOptions, not {sess_options!r}")
        self._program = compile(path_or_bytes, threads=self._options.intra_op_num_threads or None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
    ) -> list[Array]:
        """The outputs that are named, or all of them."""
        outputs = self._program.run(input_feed)
        if isinstance(output_names, str):
            raise InputError(f"output_names must be a list, such as [{output_names!r}], or None")
        for name in output_names or ():
            if not isinstance(name, str) or name not in outputs:
                known = ", ".join(map(repr, outputs))
                raise InputError(f"there is no output {name!r}; the model gives {known}")
        if output_names:
            return [outputs[name] for name in output_names]
        return [outputs[declared.name] for declared in self._program.interface.outputs]

    def get_inputs(self) -> list[NodeArg]:
        return _arguments(self._program.interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _arguments(self._program.interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _arguments(self._program.interface.optional)

    def get_modelmeta(self) -> ModelMetadata:
        interface = self._program.interface
        facts: dict[str, Any] = dict(interface.facts)
        return ModelMetadata(dict(interface.properties), **facts)

    def get_providers(self) -> list[str]:
        return [CPU]

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        names = [it if isinstance(it, str) else it[0] for it in providers or [CPU]]
        if CPU not in names:
            raise OptionError(f"providers must be a list that includes {CPU!r}, not {providers!r}")

    def get_session_options(self) -> SessionOptions:
        return self._options


def _arguments(declarations: Iterable[Declaration]) -> list[NodeArg]:
    return [
        NodeArg(it.name, f"tensor({_TYPE_NAMES.get(it.dtype, it.dtype)})", list(it.shape or ()))
        for it in declarations
    ]
