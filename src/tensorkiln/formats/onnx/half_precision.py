"""Keeping a model's float16 and bfloat16 intermediates in float32, as ONNX Runtime does.

Exporters rely on it: the squares in a decomposed LayerNorm overflow float16. So a value is rounded
only by the model's own Cast, and as an output. Inputs and weights that are merely moved, such as
the rows of an embedding, stay narrow until arithmetic reads them.

Nodes are rewritten in topological order. Each result is cast back to half precision to keep the
graph well typed, and its readers skip that cast when they are rewritten in turn.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from tensorkiln.graph import Graph, Node, TensorType, Value
from tensorkiln.operators import Op, Writer, op_of
from tensorkiln.operators.attention import Attention
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.elementwise import Bitcast, Cast
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat
from tensorkiln.tensor.dtypes import DType

_EXPLICIT_CASTS = ("Cast", "CastLike")


def widen_intermediates(graph: Graph) -> None:
    _Widener(graph, narrow_outputs=range(len(graph.outputs))).run()


class _Widener:
    """Half-precision outputs become float32 too, except those in `narrow_outputs`."""

    def __init__(self, graph: Graph, narrow_outputs: Collection[int]) -> None:
        self._graph, self._narrow_outputs = graph, narrow_outputs
        self._unrounded: dict[Value, Value] = {}  # the float32 value behind a half-precision one

    def run(self, wide_inputs: Collection[int] = ()) -> None:
        graph, nodes = self._graph, list(self._graph)
        for port in wide_inputs:
            self._widen_input(port, Writer(graph, nodes[0] if nodes else None))
        for node in nodes:
            if isinstance(node.op, Switch | Loop):
                self._widen_control_flow(node, node.op)
            elif self._needs_widening(node):
                op = op_of(node)
                if isinstance(op, Cast) and not _is_explicit(node):
                    op = Cast(op.to.widened)
                self._rewrite(node, op, self._ports_to_widen(node))
        for port, value in enumerate(graph.outputs):
            if port not in self._narrow_outputs and value.dtype.is_half:
                graph.relink(graph.end, port, self._wide(value, Writer(graph)))
        for value in self._unrounded:
            if not value.uses and value.producer:
                graph.remove(value.producer)

    def _needs_widening(self, node: Node) -> bool:
        op = op_of(node)
        reads_unrounded = any(x in self._unrounded for x in node.inputs)
        if isinstance(op, Cast):
            return reads_unrounded or (op.to.is_half and not _is_explicit(node))
        if op.is_arithmetic:
            return any(x.dtype.is_half for x in node.inputs)
        return reads_unrounded and not isinstance(op, Bitcast) and not self._updates_a_cache(node)

    def _ports_to_widen(self, node: Node) -> list[int]:
        is_mixed = isinstance(node.op, Attention)  # it reads a narrow cache as it is
        return [n for n, x in enumerate(node.inputs) if not is_mixed or x in self._unrounded]

    def _updates_a_cache(self, node: Node) -> bool:
        """Whether it adds rows to narrow data and gives an output, as a KV cache's update does.

        Such a cache is kept narrow, so this run reads the entries that the next one will.
        """
        return (
            isinstance(node.op, Concat | Put)
            and any(map(self._is_narrow_output, node.output.uses))
            and node.inputs[0] not in self._unrounded
        )

    def _is_narrow_output(self, use: tuple[Node, int]) -> bool:
        reader, port = use
        return reader is self._graph.end and port in self._narrow_outputs

    def _rewrite(self, node: Node, op: Op, wide: Collection[int]) -> None:
        """Replace a node by `op`, which takes the inputs at the ports in `wide` as float32."""
        writer = Writer.replacing(node)
        inputs = [self._wide(x, writer) if n in wide else x for n, x in enumerate(node.inputs)]
        if isinstance(op, Cast) and op.to is inputs[0].dtype:
            results = inputs
        else:
            results = [it.value for it in writer.apply(op, *map(writer.term, inputs))]
        for new, old in zip(results, node.outputs, strict=True):
            new.name = new.name or (old.name if new.producer else "")
        pairs = zip(results, node.outputs, strict=True)
        self._graph.replace(node, [self._narrow(new, old.dtype, writer) for new, old in pairs])

    def _wide(self, value: Value, writer: Writer) -> Value:
        return self._unrounded.get(value) or writer.term(value).widened().value

    def _narrow(self, value: Value, dtype: DType, writer: Writer) -> Value:
        narrow = writer.term(value).astype(dtype).value
        if narrow is not value:
            self._unrounded[narrow] = value
        return narrow

    def _widen_input(self, port: int, writer: Writer) -> None:
        old = self._graph.inputs[port]
        if old.dtype.is_half:
            self._graph.inputs[port] = new = Value(_widened(old.type))
            narrow = self._narrow(new, old.dtype, writer)
            for reader, reading_port in list(old.uses):
                self._graph.relink(reader, reading_port, narrow)

    def _widen_control_flow(self, node: Node, op: Switch | Loop) -> None:
        """A loop's state is always widened. So are other results, unless they are only outputs."""
        carried = op.carried if isinstance(op, Loop) else 0
        arguments = enumerate(node.inputs[1:])
        wide = [port for port, x in arguments if port < carried or x in self._unrounded]
        narrow = [
            port
            for port, result in enumerate(node.outputs)
            if port >= carried and all(map(self._is_narrow_output, result.uses))
        ]
        first = 1 if isinstance(op, Loop) else 0  # a body's first output is its condition
        for nested in op.graphs:
            _Widener(nested, [first + port for port in narrow]).run(wide)
        if not any(x.dtype.is_half for x in (*node.inputs, *node.outputs)):
            return

        def widened(types: Sequence[TensorType]) -> tuple[TensorType, ...]:
            return tuple(it if n in narrow else _widened(it) for n, it in enumerate(types, carried))

        if isinstance(op, Loop):
            op = dataclasses.replace(op, items=widened(op.items))
        else:
            op = dataclasses.replace(op, types=widened(op.types))
        self._rewrite(node, op, [1 + port for port in wide])


def _is_explicit(cast: Node) -> bool:
    """Whether the model has this cast. The others only restore an operator's result type."""
    return cast.origin.operator in _EXPLICIT_CASTS


def _widened(type: TensorType) -> TensorType:
    return type.with_dtype(type.dtype.widened)
