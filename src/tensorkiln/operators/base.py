"""What every operator has: a type rule, guards, a NumPy reference, and perhaps a decomposition."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

from tensorkiln.errors import DTypeError, GraphError
from tensorkiln.graph import Node, Operator, TensorType
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.sizes import Expr
from tensorkiln.graph.traced import Traced
from tensorkiln.tensor.dtypes import ANY, Array, DType

if TYPE_CHECKING:
    from tensorkiln.operators.terms import Operand, Term

OPERATORS: dict[str, type[Op]] = {}
USERS_OPERATORS: dict[str, type[Op]] = {}  # apart, so that a new operator takes no user's name

Gradients: TypeAlias = "Term | Sequence[Term | None] | None"


class Sample:
    """An example use of an operator, from which the tests are derived.

    An input is an array, or a shape that stands for random data of each accepted type.
    """

    def __init__(self, *inputs: tuple[int, ...] | Array, **attributes: Any) -> None:
        self.inputs = inputs
        self.attributes = attributes


@dataclass(frozen=True)
class Op(Operator):
    """The base of all operators. Attributes are dataclass fields; inputs are `infer`'s arguments.

    `reference` sees attributes with every symbol replaced by its value. An operator that
    `computes` sees half-precision inputs as float32, and has its results rounded afterwards.
    """

    accepts: ClassVar[frozenset[DType]] = ANY  # element types of the first input
    computes: ClassVar[bool] = True  # False for operators that only move elements
    pure: ClassVar[bool] = True  # equal inputs give equal results
    samples: ClassVar[Sequence[Sample]] = ()
    arity: ClassVar[tuple[int, float]]

    @property
    def is_plain(self) -> bool:
        """Whether the results follow from the inputs alone, and are all that the node is for."""
        return self.pure and not self.graphs and not self.defines

    @property
    def is_trusted(self) -> bool:
        """Whether `reference` is tensorkiln's own code, whose results need no checking."""
        return is_built_in(type(self))

    def infer(self, *inputs: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """The results' types. Raises for what is wrong whatever the free sizes are."""
        raise NotImplementedError

    def guards(self, *inputs: Any, **_: Any) -> Iterable[Guard]:
        """What must hold of the inputs' sizes."""
        return ()

    def reference(self, *inputs: Any, **_: Any) -> Array | Sequence[Array]:
        """The meaning of the operator, in NumPy."""
        raise NotImplementedError

    def longest_sum(self, *inputs: Any, **_: Any) -> int:
        """How many terms `reference` adds up for one element, in the type of its inputs."""
        return 0

    def contents(self, *inputs: Any, **_: Any) -> Array | None:
        """The result for integer inputs that hold symbolic sizes, where that can be told."""
        return None

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        """The values of the symbols in `defines`, after a run."""
        return ()

    def decompose(self, *inputs: Any, **_: Any) -> Term | Sequence[Term] | None:
        """The results in terms of simpler operators; None for a primitive."""
        return None

    def gradient(self, *terms: Any, **_: Any) -> Gradients:
        """Takes `(upstream, result, *inputs)`, and gives the gradient of each input.

        None stands for zero, and so do the inputs left out at the end. A gradient may have the
        shape that its input was broadcast to. With several results, the first two arguments are
        lists. An operator that decomposes needs no rule of its own. Products with `upstream` need
        no care for infinite slopes: `autodiff/chain.py` makes 0 absorb in them.
        """
        raise NotImplementedError

    def __call__(self, *operands: Operand) -> Term:
        """Write a node that has one result."""
        (result,) = self.results(*operands)
        return result

    def results(self, *operands: Operand) -> list[Term]:
        """Write a node. Numbers and sizes take the element type of the last term."""
        for operand in operands:
            if isinstance(operand, Traced):
                return operand.call_operator(self, operands)
        terms = [operand for operand in operands if not isinstance(operand, int | float | Expr)]
        if not terms:
            raise GraphError(f"{self.name} needs an operand that belongs to a graph")
        return terms[-1].writer.apply(self, *map(terms[-1].coerce, operands))


Defined = TypeVar("Defined", bound=Op)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def operator(kind: type[Defined]) -> type[Defined]:
    """Define an operator: make its annotations attributes, and list it under its name."""
    parameters = list(inspect.signature(kind.infer).parameters.values())[1:]
    fixed = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    required = sum(item.default is item.empty for item in fixed)
    kind.arity = (required, len(fixed) if len(fixed) == len(parameters) else math.inf)
    listed = OPERATORS if is_built_in(kind) else USERS_OPERATORS
    listed[kind.__name__] = dataclass(frozen=True)(kind)
    return kind


def is_built_in(kind: type[Op]) -> bool:
    return kind.__module__.startswith("tensorkiln.")


def op_of(node: Node) -> Op:
    if not isinstance(node.op, Op):
        raise GraphError(f"{node.origin}: {node.op.name} is not defined as an operator")
    return node.op


def common_dtype(*types: TensorType | None) -> DType:
    """The element type of inputs that must all have the same one."""
    dtypes = list(dict.fromkeys(type.dtype for type in types if type is not None))
    if len(dtypes) > 1:
        raise DTypeError(f"element types differ: {dtypes[0]} and {dtypes[1]}")
    return dtypes[0]


def require_dtype(type: TensorType, allowed: frozenset[DType], role: str) -> None:
    if type.dtype not in allowed:
        names = ", ".join(dtype.name for dtype in DType if dtype in allowed)
        raise DTypeError(f"{role} cannot be {type.dtype}; it may be {names}")
