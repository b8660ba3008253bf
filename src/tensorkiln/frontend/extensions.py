"""Users' own operators and rewrites, whose rules are written as traced code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from functools import partial, wraps
from typing import Any, TypeVar, dataclass_transform

from tensorkiln import operators
from tensorkiln.errors import GraphError, ShapeError
from tensorkiln.frontend.graph_calls import apply
from tensorkiln.frontend.pytrees import flatten
from tensorkiln.frontend.scopes import outside_any_scope
from tensorkiln.frontend.tracing import call_on_terms, traced_into
from tensorkiln.graph import Node, Shape, TensorType, Value, sizes
from tensorkiln.operators import Op, Term, Writer
from tensorkiln.tensor.dtypes import DType

Defined = TypeVar("Defined", bound=Op)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def operator(kind: type[Defined]) -> type[Defined]:
    """Define an operator: make its annotations attributes, and list it under its name.

    It needs `infer`, on types, and `reference`, on arrays. It may have `decompose` and `gradient`,
    which are traced as by `jit`.
    """
    if not isinstance(kind, type) or not issubclass(kind, Op):
        raise GraphError(f"an operator must be a subclass of tk.Op, not {kind!r}")
    for name in "infer", "reference":
        if getattr(kind, name) is getattr(Op, name):
            raise GraphError(f"the operator {kind.__name__} needs a method `{name}`")
    for name, adapt in _ADAPTERS.items():
        method = getattr(kind, name)
        if not method.__module__.startswith("tensorkiln.") and not hasattr(method, "is_adapted"):
            adapted: Any = wraps(method)(adapt(method))
            adapted.is_adapted = True
            setattr(kind, name, adapted)
    if kind.__call__ is Op.__call__:
        kind.__call__ = _call  # type: ignore[method-assign, assignment]
    return operators.operator(kind)


def _call(op: Op, *operands: Any) -> Any:
    """Like the functions of `tk.ops`, a user's operator also accepts plain arrays."""
    is_internal = any(isinstance(x, Term) for x in operands)
    return Op.__call__(op, *operands) if is_internal else apply(op, *operands)


def _checked_infer(infer: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `infer`, whose types may hold NumPy's dtypes and lists."""

    def method(op: Op, *inputs: TensorType) -> list[TensorType]:
        types = flatten(infer(op, *inputs))[0]
        if not all(isinstance(it, TensorType) for it in types):
            raise GraphError(f"`infer` must give one tk.TensorType for each result, not {types}")
        return [TensorType(DType.of(it.dtype), tuple(it.shape)) for it in types]

    return method


def _traced(rule: Callable[..., Any]) -> Callable[..., Any]:
    def method(op: Op, *terms: Any) -> Any:
        leaves = flatten(terms)[0]
        return traced_into(leaves[0].writer, partial(rule, op), terms) if leaves else None

    return method


def _untraced(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `reference`, which may run on constants during a trace, and may call `tk.ops`."""

    def method(op: Op, *arrays: Any) -> Any:
        with outside_any_scope():
            return reference(op, *arrays)

    return method


def _checked_gradient(rule: Callable[..., Any]) -> Callable[..., Any]:
    def method(op: Op, upstream: Any, result: Any, *inputs: Term) -> list[Term | None]:
        made = _traced(rule)(op, upstream, result, *inputs)
        gradients = list(made) if isinstance(made, list | tuple) else [made]
        if len(gradients) != len(inputs):
            raise GraphError(f"{op.name} has {len(inputs)} inputs, but {len(gradients)} gradients")
        for gradient, x in zip(gradients, inputs, strict=True):
            if gradient is not None and not _is_broadcast_of(gradient.shape, x.shape):
                raise ShapeError(f"{op.name} gives {gradient.type} as the gradient of {x.type}")
        return gradients

    return method


def _is_broadcast_of(whole: Shape, part: Shape) -> bool:
    pairs = zip(reversed(whole), reversed(part), strict=False)
    fixed = [pair for pair in pairs if not sizes.symbols_in(pair)]
    return len(whole) >= len(part) and all(size in (1, wanted) for wanted, size in fixed)


_ADAPTERS = {
    "infer": _checked_infer,
    "reference": _untraced,
    "decompose": _traced,
    "gradient": _checked_gradient,
}


def rewrite(node: Node, function: Callable[..., Any], *values: Value) -> None:
    """In a pass: replace a node by `function` applied to values that are defined before it.

    The function is traced as by `jit`. By default it is given the node's inputs.
    """
    if (graph := node.graph) is None:
        raise GraphError(f"{node.origin} is no longer in a graph")
    writer = Writer.replacing(node)
    results = call_on_terms(function, list(map(writer.term, values or node.inputs)), writer)
    old, new = ([(x.dtype, x.type.rank) for x in it] for it in (node.outputs, results))
    if old != new:
        wanted, made = (", ".join(str(x.type) for x in it) for it in (node.outputs, results))
        raise GraphError(f"{node.origin} gives {wanted}, and cannot be replaced by {made}")
    pairs = zip(results, node.outputs, strict=True)
    graph.replace(node, [term.ensure_shape(value.shape).value for term, value in pairs])
