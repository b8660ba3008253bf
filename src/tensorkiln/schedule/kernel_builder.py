"""Building the kernels for a node whose result is stored: their loops, and their stores."""

from __future__ import annotations

from tensorkiln.graph import Node, Size, Value, sizes
from tensorkiln.operators import elementwise
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat
from tensorkiln.operators.reductions import Cumulative
from tensorkiln.schedule import indexing
from tensorkiln.schedule.attention import attention_kernels
from tensorkiln.schedule.buffers import offset_in
from tensorkiln.schedule.formulas import (
    Apply,
    Formula,
    Select,
)
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.kernels import (
    Ensemble,
    Kernel,
    Map,
    OperatorKernel,
)
from tensorkiln.schedule.lowering import (
    ElementRef,
    FusionGroup,
    UseSite,
    advanced_index,
    concat_offsets,
    with_lookups,
)
from tensorkiln.schedule.positions import known_position
from tensorkiln.schedule.primitives import (
    ConstantTrees,
    FusedAttention,
    Standalone,
)
from tensorkiln.schedule.product_kernels import product_kernel
from tensorkiln.tensor.dtypes import DType

_FEW_CHANNELS = 4
_COMBINE = {
    "add": elementwise.Add(),
    "mul": elementwise.Mul(),
    "max": elementwise.Max(),
    "min": elementwise.Min(),
}


def build_kernels(fusion: Fusion, node: Node) -> list[Kernel]:
    """Their bodies still hold placeholders, for `Fusion.track`."""
    op = node.op
    if node.output.type.size == 0:
        return []
    if epilogue := fusion.epilogues.get(node):
        return [product_kernel(fusion, epilogue)]
    if isinstance(op, FusedAttention):
        return attention_kernels(fusion, node)
    if isinstance(op, ConstantTrees):
        return [_ensemble(fusion, node, op)]
    if isinstance(op, Standalone):
        inputs = tuple(map(fusion.tensor, node.inputs))
        return [OperatorKernel(op, inputs, fusion.tensor(node.output), origins=[node.origin])]
    if isinstance(op, Concat) and not _interleaves(fusion, node, op):
        axis = node.output.type.axis(op.axis)
        pieces = zip(node.inputs, concat_offsets(node, axis), strict=True)
        return [_copy(fusion, node, it, axis, start) for it, start in pieces if it.type.size != 0]
    if isinstance(op, Put) and node.output in fusion.layout.in_place.destinations:
        return [_scatter(fusion, node, op)]
    if isinstance(op, Put):
        return [_copy(fusion, node, node.inputs[0], 0, 0), _scatter(fusion, node, op)]
    site = _root_site(fusion, node, node.output)
    if isinstance(op, Cumulative):
        return [_scan(fusion, node, op, site)]
    body = fusion.store(node.output, site.index, fusion.lower(node, site))
    return [Map(body, site.loops, origins=site.group.origins)]


def _interleaves(fusion: Fusion, node: Node, op: Concat) -> bool:
    """Whether the pieces alternate in memory, so that only one kernel can store whole vectors."""
    result, axis = node.output, node.output.type.axis(op.axis)
    long = [it for it in fusion.layout.orders[result] if result.shape[it] != 1]
    is_narrow = max(len(node.inputs), sizes.bounds(result.shape[axis])[1]) <= _FEW_CHANNELS
    return is_narrow and long[-1:] == [axis] and result not in fusion.layout.in_place.destinations


def _root_site(fusion: Fusion, node: Node, iterated: Value) -> UseSite:
    """Loops over a value's shape, nested in the memory order of the node's result."""
    index = indexing.loops_over(iterated.shape)
    loops = indexing.only_loops(tuple(index[axis] for axis in fusion.layout.orders[node.output]))
    return UseSite(FusionGroup(may_reduce=True, origins=[node.origin]), index, loops)


def _ensemble(fusion: Fusion, node: Node, op: ConstantTrees) -> Ensemble:
    x, *tables = node.inputs
    source, result = fusion.buffer(fusion.layout.base(x)), fusion.buffer(node.output)
    operands = sizes.product(x.shape[:-1]), x.shape[-1], source, result
    trees = op.checked(*(table.known for table in tables if table.known is not None))
    order = fusion.layout.orders[node.output]
    strides = tuple(offset_in(node.output.shape, order, step) for step in [(1, 0), (0, 1)])
    return Ensemble(*operands, op, trees, strides, origins=[node.origin])


def _copy(fusion: Fusion, node: Node, piece: Value, axis: int, start: Size) -> Map:
    site = _root_site(fusion, node, piece)
    index = indexing.with_coord(site.index, axis, site.index[axis] + start)
    body = fusion.store(node.output, index, ElementRef(piece, site))
    return Map(body, site.loops, partial=True, origins=site.group.origins)


def _scatter(fusion: Fusion, node: Node, op: Put) -> Map:
    x, updates, *indices = node.inputs
    shape = op.selected_shape(x.type, [it.type for it in indices])
    index = indexing.loops_over(shape)
    group = FusionGroup(may_reduce=False, origins=[node.origin])
    site = UseSite(group, index, indexing.only_loops(index))
    positions, symbols, target = advanced_index(x, indices, site)
    for axis in reversed(range(len(indices))) if op.distinct else ():
        if (known := known_position(fusion.layout, positions[axis], x.shape[axis])) is not None:
            target = indexing.with_coord(target, axis, known)
            del positions[axis], symbols[axis]
    update: Formula = ElementRef(updates, site.broadcast(shape, updates.shape))
    if op.combine != "replace":
        old = fusion.load(node.output, target)
        wide = [_converted(it, x.dtype.widened) for it in (old, update)]
        update = _converted(Apply(x.dtype.widened, _COMBINE[op.combine], operands=wide), x.dtype)
    store = fusion.store(node.output, target, update)
    body = with_lookups(node.origin, positions, symbols, store)
    sequential = 0 if op.distinct else len(shape) - x.type.rank + len(indices)
    ordered = indexing.only_loops(index[:sequential])
    group.is_serial = bool(ordered) and ordered == site.loops
    return Map(body, site.loops, ordered, partial=True, origins=site.group.origins)


def _converted(x: Formula, dtype: DType) -> Formula:
    return x if x.dtype is dtype else Apply(dtype, elementwise.Cast(dtype), operands=[x])


def _scan(fusion: Fusion, node: Node, op: Cumulative, site: UseSite) -> Map:
    x, axis = node.inputs[0], node.output.type.axis(op.axis)
    coord, element = site.index[axis], ElementRef(x, site)
    site.group.may_reduce = False
    previous = fusion.load(node.output, indexing.with_coord(site.index, axis, coord - 1))
    combined = Apply(x.dtype, op.combine, operands=[previous, element])
    total = Select(x.dtype, operands=[combined, element], indices=(coord - 1,))
    body = fusion.store(node.output, site.index, total)
    return Map(body, site.loops, indexing.only_loops((coord,)), origins=site.group.origins)
