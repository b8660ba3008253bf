"""Finding out a value's elements during the import, or which inputs decide them."""

from __future__ import annotations

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import Node, Value
from tensorkiln.operators import Term, op_of
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.inference import compute
from tensorkiln.operators.movement import Concat, Reshape
from tensorkiln.passes.analysis import free_symbols
from tensorkiln.tensor.dtypes import Array, holds_every_value

_MAX_COMPUTED_BYTES = 2**26
_DATA_DEPENDENT = "a rank or an axis depends on values that are only known during the run"


def pieces(term: Term) -> list[Term]:
    """Tensors that hold a list's elements in order, so that those which are known stay known."""
    found, pending = [], [term]
    while pending:
        piece = pending.pop()
        node = piece.value.producer
        if node and piece.value.known is None and _keeps_order_and_values(node):
            pending.extend(map(term.writer.term, reversed(node.inputs)))
        else:
            found.append(piece)
    return found


def _keeps_order_and_values(node: Node) -> bool:
    if isinstance(node.op, Cast):
        return holds_every_value(node.op.to, node.inputs[0].dtype)
    return isinstance(node.op, Reshape) or node.op == Concat(0)


class UndeterminedError(Exception):
    """Abandons an import. Its arguments are those of the `Undetermined` that the caller gets."""


def constant(scope: Scope, value: Value) -> Array:
    if value.array is not None:
        return value.array
    nodes, inputs, uses_shapes = _dependencies(scope, value)
    if inputs or uses_shapes:
        raise UndeterminedError(frozenset(inputs), uses_shapes)
    arrays: dict[Value, Array] = {}
    for node in scope.graph:
        if node in nodes:
            _evaluate(node, arrays)
    if value not in arrays:
        raise UnsupportedError(_DATA_DEPENDENT)
    return arrays[value]


def _evaluate(node: Node, arrays: dict[Value, Array]) -> None:
    """Only small tensors carry their elements, so a large step on the way is computed here."""
    operands = [arrays.get(x, x.array) for x in node.inputs]
    known = [array for array in operands if array is not None]
    made = [x.type.nbytes for x in node.outputs]
    affordable = all(isinstance(size, int) and size <= _MAX_COMPUTED_BYTES for size in made)
    if (
        len(known) == len(operands)
        and affordable
        and op_of(node).is_foldable
        and not node.op.symbols
    ):
        results = compute(op_of(node), known, [x.dtype for x in node.outputs])
        arrays.update(zip(node.outputs, results, strict=True))


def _enclosing(scope: Scope) -> list[Scope]:
    scopes = [scope]
    while scopes[-1].parent is not None:
        scopes.append(scopes[-1].parent)
    return scopes


def outer_values(scope: Scope) -> dict[Value, Value]:
    """What each captured input of this graph, and of those around it, stands for."""
    return {inner: source for it in _enclosing(scope) for source, inner in it.captured.items()}


def _dependencies(scope: Scope, value: Value) -> tuple[set[Node], set[str], bool]:
    """The nodes and model inputs that a value comes from, and whether free sizes matter."""
    outer = outer_values(scope)
    graphs = dict.fromkeys(it.graph for it in _enclosing(scope))
    definers = {name: node for graph in graphs for node in graph for name in node.op.defines}
    nodes: set[Node] = set()
    inputs, uses_shapes = set(), False
    pending: list[Value | Node] = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Node) and item not in nodes:
            nodes.add(item)
            symbols = item.op.symbols.union(*map(free_symbols, item.op.graphs))
            symbols -= set(item.op.defines)
            uses_shapes |= not symbols <= definers.keys()
            pending += [*item.inputs, *(definers[name] for name in symbols & definers.keys())]
        elif isinstance(item, Value) and item.array is None:
            source = item.producer or outer.get(item)
            if source is not None:
                pending.append(source)
            elif item.name:
                inputs.add(item.name)
            else:
                raise UnsupportedError(_DATA_DEPENDENT)
    return nodes, inputs, uses_shapes
