"""A model's declared inputs and outputs, and what is needed to specialise it for given inputs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from numpy.typing import ArrayLike

from tensorkiln.graph.ir import Graph, Value
from tensorkiln.tensor.dtypes import Array, DType

DeclaredShape: TypeAlias = tuple[int | str | None, ...]

_PLACEHOLDER = re.compile(r"\W*|-\d+|none|null|unk|unknown|dynamic|.*#.*", re.IGNORECASE)


def is_size_name(text: str) -> bool:
    """Whether equal names mean equal sizes, which is not so for a placeholder such as "?"."""
    return not _PLACEHOLDER.fullmatch(text)


@dataclass(frozen=True)
class Declaration:
    """An input or output as a file declares it. A size is a number, a name, or unknown.

    It is a tensor of `dtype`, unless it is a map from `keys` to that type, or a `sequence` of
    either; those have no shape. If it is `nullable`, it may also be None.
    """

    name: str
    dtype: DType | None
    shape: DeclaredShape | None
    keys: DType | None = None
    sequence: bool = False
    nullable: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        tensor = f"{self.dtype or '?'}[{', '.join(map(str, sizes))}]"
        return self._wrapped(f"map({self.keys}, {self.dtype})" if self.keys else tensor)

    @property
    def onnx_type(self) -> str:
        """As ONNX spells it, such as "seq(tensor(float))"."""
        tensor = f"tensor({self.dtype.onnx_name if self.dtype else 'undefined'})"
        return self._wrapped(f"map({self.keys},{tensor})" if self.keys else tensor)

    @property
    def is_container(self) -> bool:
        """Whether a graph has `parts` in its place."""
        return self.sequence or self.keys is not None

    def _wrapped(self, type: str) -> str:
        type = f"seq({type})" if self.sequence else type
        return f"optional({type})" if self.nullable else type

    def admits(self, shape: Sequence[int | None]) -> bool:
        """Whether a shape has the declared rank and fixed sizes. None matches any size."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        clashes = any(isinstance(size, int) and given not in (size, None) for size, given in pairs)
        return len(shape) == len(self.shape) and not clashes

    def untied(self, rank: int) -> DeclaredShape:
        """The shape with every named size made unknown; of this rank if none is declared."""
        shape = (None,) * rank if self.shape is None else self.shape
        return tuple(size if isinstance(size, int) else None for size in shape)


@dataclass(frozen=True)
class Interface:
    """Metadata: a model's declarations. `optional` inputs have defaults, or are unused."""

    inputs: tuple[Declaration, ...]
    outputs: tuple[Declaration, ...]
    optional: tuple[Declaration, ...] = ()
    facts: Mapping[str, str | int] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph) -> Interface:
        """The interface that the graph's own types give."""

        def declarations(pairs: Mapping[str, Value]) -> tuple[Declaration, ...]:
            return tuple(
                Declaration(
                    name, x.dtype, tuple(n if isinstance(n, int) else str(n) for n in x.shape)
                )
                for name, x in pairs.items()
            )

        outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
        return Interface(declarations({x.name: x for x in graph.inputs}), declarations(outputs))


class Declared(NamedTuple):
    """Metadata: the graph's `Interface` is valid for as long as the graph has this `revision`."""

    revision: int


class Unneeded(NamedTuple):
    """Metadata: a file's inputs that the chosen outputs do not need. A run may still pass them."""

    inputs: tuple[Declaration, ...]


class Assumptions(NamedTuple):
    """The input values and shapes that one specialisation assumes. None is a free size.

    `outcomes` are given in place of the importer's guesses of these names, and those that are
    `varying` had more than one in a run. `example` has the shapes of the run that needs the
    specialisation; they are not assumed, but make the other guesses good.
    """

    values: Mapping[str, Array] = {}
    shapes: Mapping[str, DeclaredShape] = {}
    outcomes: Mapping[str, int] = {}
    varying: frozenset[str] = frozenset()
    example: Mapping[str, tuple[int, ...]] | None = None

    @property
    def key(self) -> Hashable:
        """Its `repr` is the same in every process."""
        values = ((name, array.shape, array.tobytes()) for name, array in self.values.items())
        pairs = values, self.shapes.items(), self.outcomes.items()
        return *(tuple(sorted(it)) for it in pairs), *sorted(self.varying)


class Undetermined(NamedTuple):
    """Why an import failed: a rank or an axis depends on these inputs' values, or on shapes."""

    values: frozenset[str] = frozenset()
    shapes: bool = False


class Importer(Protocol):
    """A file's model, as its `text` and its `arrays`, which can be imported again."""

    @property
    def text(self) -> bytes: ...

    @property
    def arrays(self) -> tuple[ArrayLike, ...]: ...

    def graph(self) -> Graph: ...

    def import_with(self, assumptions: Assumptions) -> Graph | Undetermined: ...


class Template(NamedTuple):
    """Metadata: how to specialise an imported graph. An edit changes its `revision` and voids this.

    A graph that is not `complete` is only a placeholder, and must be specialised to run. One that
    `guessed` a rank has a guard on that, so other inputs may need another import. `outcomes` are
    those of all its guesses, by name.
    """

    importer: Importer
    revision: int
    complete: bool = True
    guessed: bool = False
    outcomes: Mapping[str, int] = {}

    @staticmethod
    def of(graph: Graph) -> Template | None:
        template = graph.meta.get(Template)
        return template if template and template.revision == graph.revision else None


def interface_of(graph: Graph) -> Interface:
    """After an edit the declarations come from the graph, but the file's properties are kept."""
    if Template.of(graph) or graph.meta.get(Declared) == Declared(graph.revision):
        return graph.meta[Interface]
    own = Interface.of(graph)
    recorded = graph.meta.get(Interface) or own
    unneeded = graph.meta.get(Unneeded) or Unneeded(())
    return Interface(own.inputs, own.outputs, unneeded.inputs, recorded.facts, recorded.properties)


class Bindings(NamedTuple):
    """Metadata: each run reads the `inputs` that it is not given, and writes the `outputs`."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
