"""Building graphs with arithmetic syntax: a `Term` is a value together with a `Writer`.

Operators' decompositions and gradients are written on terms, so terms look the operators up by name
and do not import them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Graph, Node, Origin, Shape, Size, TensorType, Value, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.sizes import Expr
from tensorkiln.graph.types import normalise_axes, normalise_axis
from tensorkiln.operators.base import OPERATORS, Op, Scalar
from tensorkiln.operators.inference import infer, unproved
from tensorkiln.tensor.dtypes import DType

Operand: TypeAlias = "Term | Scalar"
Gradients: TypeAlias = "Term | Sequence[Term | None] | None"  # one for each input
Kind = TypeVar("Kind", bound=Op)


def _op(name: str, *attributes: object) -> Op:
    return OPERATORS[name](*attributes)


class _GuardsWaived:
    """Metadata of a node: see `Writer.waive_guards`."""


@dataclass(frozen=True, slots=True)
class Writer:
    """A graph builder: it type-checks nodes, and inserts them before a node or at the end."""

    graph: Graph
    before: Node | None = None
    origin: Origin | None = None

    @staticmethod
    def replacing(node: Node) -> Writer:
        """A writer whose nodes go before this one, and inherit its metadata."""
        assert node.graph is not None
        return Writer(node.graph, node, node.origin)

    def apply(self, op: Op, *operands: Term) -> list[Term]:
        inputs = [operand.value for operand in operands]
        origin = self.origin or Origin(op.name)
        inference = infer(op, inputs, origin)
        outputs = [Value(t, "", k) for t, k in zip(inference.types, inference.known, strict=True)]
        node = self.graph.insert(Node(op, inputs, outputs), self.before)
        if self.before is not None:
            node.meta.update(self.before.meta)
        node.meta.set(origin)
        for guard in () if _GuardsWaived in node.meta else inference.guards:
            self.graph.guards.setdefault(guard, origin)
        return [Term(self, value) for value in outputs]

    def waive_guards(self) -> None:
        """The replaced node's guards suffice: what replaces it, now or later, adds no others."""
        assert self.before is not None
        self.before.meta.set(_GuardsWaived())

    def require(self, guard: Guard) -> None:
        for open_guard in unproved([guard]):
            self.graph.guards.setdefault(open_guard, self.origin or Origin("a requirement"))

    def finish(self, results: Iterable[Term]) -> Graph:
        """The graph, with these as its unnamed outputs."""
        self.graph.set_outputs(term.value for term in results)
        return self.graph

    def term(self, value: Value) -> Term:
        return Term(self, value)

    def input(self, name: str, dtype: DType, shape: Iterable[Size]) -> Term:
        return Term(self, self.graph.add_input(name, TensorType(dtype, tuple(shape))))

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> Term:
        with np.errstate(over="ignore"):
            array = np.asarray(data) if dtype is None else np.asarray(data, dtype.numpy)
        if array.dtype.kind == "U" or (array.dtype == object and dtype in (None, DType.string)):
            strings = tuple(text or "" for text in array.ravel().tolist())  # their zero is ""
            return self.apply(_op("Strings", strings, array.shape))[0]
        return Term(self, Value.constant(array))

    def sizes(self, values: Iterable[Size], shape: tuple[int, ...] | None = None) -> Term:
        """An int64 tensor that holds these sizes."""
        held = tuple(values)
        return self.apply(_op("Sizes", held, (len(held),) if shape is None else shape))[0]

    def iota(self, count: Size) -> Term:
        return self.apply(_op("Iota", count))[0]


@dataclass(slots=True, eq=False)
class Term:
    """A value with NumPy-like methods. There is no type promotion: only `astype` converts."""

    writer: Writer
    value: Value

    @property
    def type(self) -> TensorType:
        return self.value.type

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    @property
    def rank(self) -> int:
        return len(self.value.type.shape)

    def coerce(self, operand: Operand) -> Term:
        """A term as it is; a number or a size as a scalar of this term's element type."""
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Expr):
            return self.writer.sizes([operand], ()).astype(self.dtype)
        return self.writer.constant(operand, self.dtype)

    def call_operator(self, op: Op, operands: Sequence[Operand]) -> list[Term]:
        return self.writer.apply(op, *map(self.coerce, operands))

    def zeros(self) -> Term:
        """Zeros of this term's type."""
        return self.coerce(0).expand(self.shape)

    # Arithmetic

    def __add__(self, other: Operand) -> Term:
        return _op("Add")(self, other)

    def __sub__(self, other: Operand) -> Term:
        return _op("Sub")(self, other)

    def __rsub__(self, other: Operand) -> Term:
        return _op("Sub")(other, self)

    def __mul__(self, other: Operand) -> Term:
        return _op("Mul")(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Term:
        return _op("Div")(self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return _op("Div")(other, self)

    def __mod__(self, other: Operand) -> Term:
        """The remainder with the sign of the divisor, as in Python."""
        divisor = self.coerce(other)
        rest = _op("Rem")(self, divisor)
        signs_differ = ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))
        rest = signs_differ.where(rest + divisor, rest)
        if not self.dtype.is_float:
            return rest
        # Adding 0 changes only -0, so a zero gets the divisor's sign and keeps its gradient.
        return (divisor < 0).where(-(-rest + 0), rest + 0)

    def __matmul__(self, other: Term) -> Term:
        return _op("MatMul")(self, other)

    def __neg__(self) -> Term:
        return _op("Neg")(self)

    def __abs__(self) -> Term:
        return _op("Abs")(self)

    def __invert__(self) -> Term:
        return _op("Not")(self)

    def __and__(self, other: Operand) -> Term:
        return _op("And")(self, other)

    def __or__(self, other: Operand) -> Term:
        return _op("Or")(self, other)

    def __xor__(self, other: Operand) -> Term:
        return _op("Xor")(self, other)

    def __lt__(self, other: Operand) -> Term:
        return _op("Less")(self, other)

    def __le__(self, other: Operand) -> Term:
        return _op("LessOrEqual")(self, other)

    def __gt__(self, other: Operand) -> Term:
        return _op("Less")(other, self)

    def __ge__(self, other: Operand) -> Term:
        return _op("LessOrEqual")(other, self)

    def equals(self, other: Operand) -> Term:
        return _op("Equal")(self, other)

    def where(self, if_true: Operand, if_false: Operand) -> Term:
        """One of the two choices must be a term, which gives the other its element type."""
        return _op("Where")(self, if_true, if_false)

    def clip(self, low: Operand, high: Operand) -> Term:
        return _op("Min")(_op("Max")(self, low), high)

    def astype(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else _op("Cast", dtype)(self)

    def widened(self) -> Term:
        return self.astype(self.dtype.widened)

    # Reductions

    def sum(self, axes: Iterable[int], keepdims: bool = False) -> Term:
        return _op("ReduceSum", self.type.axes(axes), keepdims)(self)

    def max(self, axes: Iterable[int], keepdims: bool = False) -> Term:
        return _op("ReduceMax", self.type.axes(axes), keepdims)(self)

    def min(self, axes: Iterable[int], keepdims: bool = False) -> Term:
        return _op("ReduceMin", self.type.axes(axes), keepdims)(self)

    def mean(self, axes: Iterable[int], keepdims: bool = False) -> Term:
        return _op("ReduceMean", self.type.axes(axes), keepdims)(self)

    # Rearranging

    def reshape(self, shape: Iterable[Size]) -> Term:
        wanted = tuple(shape)
        return self if wanted == self.shape else _op("Reshape", wanted)(self)

    def ensure_shape(self, shape: Shape) -> Term:
        """Reshape to an equal shape that is written differently. Guards check the equality."""
        for size, wanted in zip(self.shape, shape, strict=True):
            self.writer.require(guards.equal(wanted, size, "expected a size of {}, not {}"))
        return self.reshape(shape)

    def repeated(self, axis: int, count: Size, whole: bool) -> Term:
        """`np.repeat` along an axis, or `np.tile` if `whole`."""
        place = axis if whole else axis + 1
        spread = self.unsqueeze(place).expand((*self.shape[:place], count, *self.shape[place:]))
        return spread.merge_axes(axis, axis + 2)

    def split_axis(self, axis: int, parts: Sequence[Size]) -> Term:
        axis = self.type.axis(axis)
        return self.reshape((*self.shape[:axis], *parts, *self.shape[axis + 1 :]))

    def merge_axes(self, start: int, stop: int) -> Term:
        merged = sizes.product(self.shape[start:stop])
        return self.reshape((*self.shape[:start], merged, *self.shape[stop:]))

    def unsqueeze(self, *axes: int) -> Term:
        rank, old = self.rank + len(axes), iter(self.shape)
        new = normalise_axes(axes, rank)
        return self.reshape([1 if axis in new else next(old) for axis in range(rank)])

    def squeeze(self, *axes: int) -> Term:
        gone = self.type.axes(axes)
        return self.reshape(size for axis, size in enumerate(self.shape) if axis not in gone)

    def along(self, axis: int, rank: int) -> Term:
        """This vector, shaped to broadcast along one axis of a tensor of that rank."""
        return self.reshape((self.type.size, *[1] * (rank - 1 - normalise_axis(axis, rank))))

    def positions(self, axis: int) -> Term:
        """0, 1, 2, ... along one of this term's axes."""
        return self.writer.iota(self.shape[self.type.axis(axis)]).along(axis, self.rank)

    def transpose(self, *perm: int) -> Term:
        return self if perm == tuple(range(self.rank)) else _op("Transpose", perm)(self)

    def transposed(self) -> Term:
        """With the last two axes swapped."""
        return self.moveaxis(-1, -2)

    def moveaxis(self, source: int, destination: int) -> Term:
        perm = [axis for axis in range(self.rank) if axis != self.type.axis(source)]
        perm.insert(self.type.axis(destination), self.type.axis(source))
        return self.transpose(*perm)

    def expand(self, shape: Iterable[Size]) -> Term:
        wanted = tuple(shape)
        return self if wanted == self.shape else _op("Expand", wanted)(self)

    def slice(self, axis: int, start: Size, count: Size, step: Size = 1) -> Term:
        return _op("Slice", self.type.axis(axis), start, count, step)(self)

    def at(self, axis: int, position: Size) -> Term:
        return self.slice(axis, position, 1).squeeze(axis)

    def flip(self, axis: int) -> Term:
        size = self.shape[self.type.axis(axis)]
        return self.slice(axis, size - 1, size, -1)

    def pad(self, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0) -> Term:
        return _op("Pad", tuple(before), tuple(after))(self, self.coerce(fill))

    def pad_axis(self, axis: int, before: Size, after: Size, fill: Operand = 0) -> Term:
        marks = [int(other == self.type.axis(axis)) for other in range(self.rank)]
        return self.pad([before * mark for mark in marks], [after * mark for mark in marks], fill)

    def gather(self, indices: Term, axis: int = 0) -> Term:
        return _op("Gather", self.type.axis(axis))(self, indices)


def concatenate(terms: Sequence[Term], axis: int) -> Term:
    if not terms:
        raise ShapeError("there is nothing to concatenate")
    return _op("Concat", terms[0].type.axis(axis))(*terms)


def stack(terms: Sequence[Term], axis: int) -> Term:
    return concatenate([term.unsqueeze(axis) for term in terms], axis)


def match_producer(term: Term, kind: type[Kind]) -> tuple[Kind, list[Term]] | None:
    """The operator and inputs of the term's producer, if the operator is of this kind."""
    node = term.value.producer
    if node is None or not isinstance(node.op, kind):
        return None
    return node.op, list(map(term.writer.term, node.inputs))


def needs_widening(op: Op, operands: Sequence[Term]) -> bool:
    """Whether the operands must become float32 first: half precision is only moved and cast."""
    return op.is_arithmetic and any(x.dtype.is_half for x in operands)
