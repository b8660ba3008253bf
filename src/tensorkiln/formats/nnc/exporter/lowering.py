"""Lowering an operator to NNC's commands, within the limits of ccv's CPU kernels.

A rule gives a node's result in terms of commands or of other operators, as a decomposition does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorkiln.formats.nnc import codes
from tensorkiln.formats.nnc.opaque import ANY_FORMAT, Opaque
from tensorkiln.formats.nnc.parameters import Hint, pack_parameters
from tensorkiln.graph import Graph, Shape, TensorType, Value, sizes
from tensorkiln.operators import Op, Term, Writer, op_of
from tensorkiln.operators.movement import Concat, Reshape, Slice
from tensorkiln.tensor.dtypes import DType

MAX_KERNEL_RANK = 4

Rule: TypeAlias = Callable[..., Term | None]
Registered = TypeVar("Registered", bound=Rule)

_RULES: dict[type[Op], Rule] = {}


class Inexpressible(Exception):
    """NNC's commands cannot express an operator. The message says why."""


def lowers(*kinds: type[Op]) -> Callable[[Registered], Registered]:
    """A rule takes the operator and its inputs. If it gives None, the decomposition is tried."""

    def register(rule: Registered) -> Registered:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def command(
    name: str,
    shape: Shape,
    operands: Sequence[Term],
    format: int = ANY_FORMAT,
    hint: Hint | None = None,
    **parameters: Any,
) -> Term:
    """A command on float32 tensors that are all in one format."""
    require_float32(*operands)
    types = (TensorType(DType.float32, shape),)
    return operator_for(name, operands, types, (format, format), hint, **parameters)(*operands)


def operator_for(
    name: str,
    operands: Sequence[Term],
    types: tuple[TensorType, ...],
    formats: tuple[int, int] = (ANY_FORMAT, ANY_FORMAT),
    hint: Hint | None = None,
    **parameters: Any,
) -> Opaque:
    """Any command, with results of these types. `formats` are its inputs' and its outputs'."""
    if any(type.rank > MAX_KERNEL_RANK for type in (*types, *(x.type for x in operands))):
        raise Inexpressible(f"ccv's kernels stop at rank {MAX_KERNEL_RANK}")
    slots = ((formats[0],) * len(operands), (formats[1],) * len(types))
    blocks = (pack_parameters(name, **parameters).hex(), (hint or Hint()).pack().hex())
    return Opaque(codes.signed(codes.COMMANDS[name]), types, *slots, *blocks)


def require_float32(*terms: Term) -> None:
    for term in terms:
        if term.dtype is not DType.float32:
            raise Inexpressible(f"ccv computes in float32, not in {term.dtype}")


def lower(op: Op, inputs: Sequence[Value]) -> Graph:
    """A graph of commands, reshapes, slices and concatenations, which owns these inputs."""
    graph = Graph()
    graph.inputs = list(inputs)
    writer = Writer(graph)
    for result in writer.apply(op, *map(writer.term, inputs)):
        graph.add_output("", result.value)
    while pending := [node for node in graph if not _is_lowered(op_of(node), node.outputs)]:
        for node in pending:
            inner = op_of(node)
            terms = list(map(Writer.replacing(node).term, node.inputs))
            rule = _RULES.get(type(inner))
            results = (rule and rule(inner, *terms)) or inner.decompose(*terms)
            if not isinstance(results, Term):
                raise Inexpressible(f"NNC has no command for {inner.name}")
            graph.replace(node, [results.reshape(node.output.shape).value])
    for node in graph:
        for value in node.outputs:
            if value.array is None and (reason := codes.why_unsupported(value.type)):
                raise Inexpressible(reason)
    return graph


def _is_lowered(op: Op, results: Sequence[Value]) -> bool:
    if isinstance(op, Opaque | Reshape) or all(value.array is not None for value in results):
        return True
    is_copy = isinstance(op, Concat) or (isinstance(op, Slice) and sizes.at_most(1, op.step))
    return is_copy and results[0].dtype is DType.float32
