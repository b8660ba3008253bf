"""The base class of operators, and their registry."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import (
    Any,
    ClassVar,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

from tensorkiln.errors import DTypeError, GraphError
from tensorkiln.graph import Node, Operator, TensorType
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.ir import Traced
from tensorkiln.graph.sizes import Expr
from tensorkiln.tensor.dtypes import ANY, Array, DType

OPERATORS: dict[str, type[Op]] = {}
USERS_OPERATORS: dict[str, type[Op]] = {}  # apart, so that no built-in can displace a user's

Scalar: TypeAlias = int | float | Expr
Symbolic = TypeVar("Symbolic", bound="SymbolicValue")


class SymbolicValue(Protocol):
    """A value that can add a node to its graph: a `Term`, or the front end's tracer."""

    def call_operator(self, op: Op, operands: Sequence[Any]) -> list[Self]: ...


class Sample:
    """An example use of an operator, from which its tests are derived.

    An input is an array, or a shape that stands for random data of each accepted type.
    """

    def __init__(self, *inputs: tuple[int, ...] | Array, **attributes: Any) -> None:
        self.inputs = inputs
        self.attributes = attributes


@dataclass(frozen=True)
class Op(Operator):
    """The base of all operators. Attributes are dataclass fields; inputs are `infer`'s arguments.

    `reference` sees attributes with every symbol replaced by its value. If the operator `computes`,
    it also sees half-precision inputs as float32, and its results are rounded afterwards.
    """

    accepts: ClassVar[frozenset[DType]] = ANY  # element types of the first input
    computes: ClassVar[bool] = True  # False for operators that only move elements
    takes_strings: ClassVar[bool] = False
    pure: ClassVar[bool] = True  # equal inputs give equal results
    samples: ClassVar[Sequence[Sample]] = ()
    arity: ClassVar[tuple[int, float]]

    @property
    def is_foldable(self) -> bool:
        """Whether a node only maps inputs to results, so that it may be folded or merged."""
        return self.pure and not self.graphs and not self.defines

    @property
    def is_arithmetic(self) -> bool:
        """Whether half-precision inputs must be cast to float32 before a kernel applies this."""
        return self.computes

    @property
    def is_trusted(self) -> bool:
        """Whether `reference` is tensorkiln's own code, whose results need no checking."""
        return is_built_in(type(self))

    def infer(self, *inputs: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """The results' types. Raises for errors that do not depend on the free sizes."""
        raise NotImplementedError

    def guards(self, *inputs: Any, **_: Any) -> Iterable[Guard]:
        """The conditions that the inputs' sizes must meet."""
        return ()

    def reference(self, *inputs: Any, **_: Any) -> Array | Sequence[Array]:
        """The meaning of the operator, in NumPy."""
        raise NotImplementedError

    def longest_sum(self, *inputs: Any, **_: Any) -> int:
        """How many terms `reference` sums for one element. Long sums are done in float64."""
        return 0

    def contents(self, *inputs: Any, **_: Any) -> Array | None:
        """Symbolic evaluation: the result for integer inputs that hold sizes, or None."""
        return None

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        """The values of the symbols in `defines`, after a run."""
        return ()

    def decompose(self, *inputs: Any, **_: Any) -> Any:
        """The results as terms of simpler operators; None for a primitive."""
        return None

    def gradient(self, *terms: Any, **_: Any) -> Any:
        """The VJP rule: takes the terms `(upstream, result, *inputs)`, and returns `Gradients`.

        `upstream` is the result's cotangent. With several results, it and `result` are lists. None
        stands for a zero gradient, and trailing ones may be left out. A gradient may have the shape
        that its input was broadcast to. An operator that decomposes needs no rule. A rule need not
        guard against infinite slopes: its products with `upstream` treat 0 * inf as 0.
        """
        raise NotImplementedError

    def __call__(self, *operands: Symbolic | Scalar) -> Symbolic:
        """Add a node that has one result."""
        (result,) = self.results(*operands)
        return result

    def results(self, *operands: Symbolic | Scalar) -> list[Symbolic]:
        """Add a node to the operands' graph. Scalars adopt the element type of the last term."""
        values = [x for x in operands if not isinstance(x, Scalar)]
        if not values:
            raise GraphError(f"{self.name} needs an operand that belongs to a graph")
        tracers = (x for x in values if isinstance(x, Traced))
        return next(tracers, values[-1]).call_operator(self, operands)


Defined = TypeVar("Defined", bound=Op)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def operator(kind: type[Defined]) -> type[Defined]:
    """Define an operator: make its annotations attributes, and register it under its name."""
    parameters = list(inspect.signature(kind.infer).parameters.values())[1:]
    fixed = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    required = sum(item.default is item.empty for item in fixed)
    kind.arity = (required, len(fixed) if len(fixed) == len(parameters) else math.inf)
    registry = OPERATORS if is_built_in(kind) else USERS_OPERATORS
    registry[kind.__name__] = kind if _inherits_all(kind) else dataclass(frozen=True)(kind)
    return kind


def _inherits_all(kind: type[Op]) -> bool:
    """Whether a base's methods will do. Generating new ones is most of an import's time."""
    inherited = {it.name: it for it in fields(kind)}
    of_bases = (it for base in kind.__bases__ if is_dataclass(base) for it in fields(base))
    own = inspect.get_annotations(kind).items()
    return (
        is_built_in(kind)
        and all(str(type).startswith("ClassVar") and name not in inherited for name, type in own)
        and all(inherited.get(it.name) is it for it in of_bases)
    )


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
