"""Building the kernels for a node whose result is stored: their loops, and their stores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.graph import Node, Size, Symbol, Value, sizes
from tensorkiln.graph.sizes import Application
from tensorkiln.operators import elementwise
from tensorkiln.operators.absorbing_products import AbsorbingMul
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat
from tensorkiln.operators.reductions import Cumulative
from tensorkiln.schedule import indexing
from tensorkiln.schedule.attention import attention_kernels
from tensorkiln.schedule.buffers import Index, offset_in, ravel_index
from tensorkiln.schedule.formulas import (
    Accumulator,
    Apply,
    Formula,
    Load,
    Reduce,
    RetryIfNaN,
    Select,
    Store,
    postorder,
)
from tensorkiln.schedule.fusion import Epilogue, Fusion
from tensorkiln.schedule.kernels import (
    Blocks,
    Contraction,
    Ensemble,
    ImageInput,
    Kernel,
    Map,
    OperatorKernel,
    PlanarStencil,
    Stencil,
    Weights,
)
from tensorkiln.schedule.lowering import (
    ElementRef,
    FusionGroup,
    UseSite,
    advanced_index,
    concat_offsets,
    with_lookups,
    zero_padded,
)
from tensorkiln.schedule.positions import known_position
from tensorkiln.schedule.primitives import (
    BlockContract,
    ConstantTrees,
    Contract,
    Depthwise,
    FusedAttention,
    PlanarConv,
    Standalone,
    SumOfProducts,
)
from tensorkiln.tensor.dtypes import DType

_MAX_OUTER_SPLITS = 2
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
        first = epilogue.nodes[0].op
        if isinstance(first, Contract):
            return [_contraction(fusion, first, epilogue)]
        if isinstance(first, PlanarConv):
            return [_planar_stencil(fusion, first, epilogue)]
        assert isinstance(first, Depthwise)
        return [_stencil(fusion, first, epilogue)]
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
    body = _store(fusion, node.output, site.index, fusion.lower(node, site))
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


def _store(fusion: Fusion, value: Value, index: Index, operand: Formula) -> Formula:
    offset = offset_in(value.shape, fusion.layout.orders[value], index)
    return Store(value.dtype, fusion.buffer(value), operands=[operand], indices=(offset,))


def _load(fusion: Fusion, value: Value, index: Index) -> Load:
    base, offset = fusion.layout.locate(value, index)
    return Load(value.dtype, fusion.buffer(base), indices=(offset,))


def _ensemble(fusion: Fusion, node: Node, op: ConstantTrees) -> Ensemble:
    x, *tables = node.inputs
    source, result = fusion.buffer(fusion.layout.base(x)), fusion.buffer(node.output)
    operands = sizes.product(x.shape[:-1]), x.shape[-1], source, result
    trees = op.checked(*(table.known for table in tables if table.known is not None))
    order = fusion.layout.orders[node.output]
    strides = tuple(offset_in(node.output.shape, order, step) for step in [(1, 0), (0, 1)])
    return Ensemble(*operands, op, trees, strides, origins=[node.origin])


# Maps


def _copy(fusion: Fusion, node: Node, piece: Value, axis: int, start: Size) -> Map:
    site = _root_site(fusion, node, piece)
    index = indexing.with_coord(site.index, axis, site.index[axis] + start)
    body = _store(fusion, node.output, index, ElementRef(piece, site))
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
        old = _load(fusion, node.output, target)
        wide = [_converted(it, x.dtype.widened) for it in (old, update)]
        update = _converted(Apply(x.dtype.widened, _COMBINE[op.combine], operands=wide), x.dtype)
    store = _store(fusion, node.output, target, update)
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
    previous = _load(fusion, node.output, indexing.with_coord(site.index, axis, coord - 1))
    combined = Apply(x.dtype, op.combine, operands=[previous, element])
    total = Select(x.dtype, operands=[combined, element], indices=(coord - 1,))
    body = _store(fusion, node.output, site.index, total)
    return Map(body, site.loops, indexing.only_loops((coord,)), origins=site.group.origins)


# Sums of products


def _epilogue_body(
    fusion: Fusion, epilogue: Epilogue, group: FusionGroup, index: Index, loops: tuple[Symbol, ...]
) -> Formula:
    last = epilogue.nodes[-1]
    site = UseSite(group, epilogue.last_index(index), loops)
    group.origins.append(last.origin)
    return _store(fusion, last.output, site.index, fusion.lower(last, site))


def _contraction(fusion: Fusion, op: Contract, epilogue: Epilogue) -> Contraction:
    node, group = epilogue.nodes[0], FusionGroup(may_reduce=False)
    (x, w, *others), shape = node.inputs, node.output.shape
    batch_shape, row_shape = shape[: w.type.rank - 3], shape[w.type.rank - 3 : -1]
    batch = indexing.loop("batch", sizes.product(batch_shape))
    row = indexing.loop("row", sizes.product(row_shape))
    tap = indexing.loop("tap", math.prod(op.taps))
    depth = x.shape[-1] if isinstance(op, BlockContract) else w.shape[-2]
    inner, column = indexing.loop("inner", depth), indexing.loop("column", shape[-1])
    batches, rows = _unravel(batch, batch_shape), _unravel(row, row_shape)
    loops = (batch, row, column)

    places, margins = _window_index(op, x, (*batches, *rows), tap)
    matrix = indexing.broadcast_index(batches, batch_shape, w.shape[:-3])
    site = UseSite(group, (*matrix, tap, inner, column), (batch, tap, inner, column), overlaps=True)
    factor = _operand(fusion, w, site)
    right: Weights | Formula = factor
    if w.is_constant and w.known is not None:
        array = w.known.reshape(math.prod(w.known.shape[:-3]), *w.known.shape[-3:])
        right = Weights(array, ravel_index(matrix, w.shape[:-3]), _blocks(op, others))
    fusion.accumulators[node] = Accumulator(op.dtype)
    if op.absorbing:
        term = zero_padded(_load(fusion, x, (*places, inner)), margins), factor
        fusion.accumulators[node] = _absorbing_accumulator(op.dtype, term, (tap, inner), loops)
    return Contraction(
        _epilogue_body(fusion, epilogue, group, (*batches, *rows, column), loops),
        *(op.dtype, batch, row, column, tap, inner),
        left=_load(fusion, x, (*places, 0)),
        margins=margins,
        right=right,
        images=_image_input(fusion, op, x) if not batch_shape and len(op.windows) == 2 else None,
        fill=_fill(fusion, group, others) if margins else None,
        origins=group.origins,
    )


def _operand(fusion: Fusion, value: Value, site: UseSite) -> Formula:
    """A formula outside the body. The idle cast gives fusion an operand that it can replace."""
    element = ElementRef(value, site)
    return fusion.track(Apply(value.dtype, elementwise.Cast(value.dtype), operands=[element]))


def _fill(fusion: Fusion, group: FusionGroup, given: Sequence[Value]) -> Formula | None:
    return _operand(fusion, given[0], UseSite(group, (), ())) if given else None


def _blocks(op: Contract, parameters: Sequence[Value]) -> Blocks | None:
    if not isinstance(op, BlockContract):
        return None
    arrays = tuple(it.known[None] for it in parameters if it.known is not None)
    return Blocks(op.encoding, op.activation_block, arrays)


def _image_input(fusion: Fusion, op: Contract, x: Value) -> ImageInput:
    places = _loops("place", x.shape[:-1])
    return ImageInput(op.windows, places, _load(fusion, x, (*places, 0)))


def _stencil(fusion: Fusion, op: Depthwise, epilogue: Epilogue) -> Stencil:
    node, group = epilogue.nodes[0], FusionGroup(may_reduce=False)
    x, w, *fill = node.inputs
    loops, places = _loops("i", node.output.shape), _loops("place", x.shape[1:-1])
    tap = indexing.loop("tap", w.shape[0])
    weights = _load(fusion, w, (tap, loops[-1]))
    fusion.accumulators[node] = Accumulator(op.dtype)
    if op.absorbing:
        read, margins = _window_index(op, x, loops[:-1], tap)
        term = zero_padded(_load(fusion, x, (*read, loops[-1])), margins), weights
        fusion.accumulators[node] = _absorbing_accumulator(x.dtype, term, (tap,), loops)
    return Stencil(
        _epilogue_body(fusion, epilogue, group, loops, loops),
        *(op.dtype, loops, op.windows, places, tap),
        source=_load(fusion, x, (loops[0], *places, loops[-1])),
        weights=weights,
        fill=_fill(fusion, group, fill),
        group_size=op.group_size,
        skips_padding=not fill and w.array is not None and bool(np.isfinite(w.array).all()),
        origins=group.origins,
    )


def _planar_stencil(fusion: Fusion, op: PlanarConv, epilogue: Epilogue) -> PlanarStencil:
    node, group = epilogue.nodes[0], FusionGroup(may_reduce=False)
    x, w = node.inputs
    loops, places = _loops("i", node.output.shape), _loops("place", x.shape[1:])
    fusion.accumulators[node] = Accumulator(op.dtype)
    return PlanarStencil(
        _epilogue_body(fusion, epilogue, group, loops, loops),
        *(op.dtype, loops, op.windows, op.groups, op.by_columns, places),
        source=_load(fusion, x, (loops[0], *places)),
        weights=_load(fusion, w, (0, 0)),
        origins=group.origins,
    )


def _window_index(op: SumOfProducts, x: Value, result: Index, tap: Symbol) -> tuple[Index, Index]:
    """The index in `x` that a tap reads, less the channel; and margins, negative in the padding."""
    places, margins = list(result), []
    first, taps = len(places) - len(op.windows), _unravel(tap, op.taps)
    for axis, (window, at) in enumerate(zip(op.windows, taps, strict=True), first):
        places[axis] = places[axis] * window.stride + at * window.dilation - window.before
        margins += [places[axis]] if window.before != 0 else []
        margins += [x.shape[axis] - 1 - places[axis]] if window.after != 0 else []
    return tuple(places), tuple(margins)


def _absorbing_accumulator(
    dtype: DType, factors: Sequence[Formula], over: tuple[Symbol, ...], loops: tuple[Symbol, ...]
) -> RetryIfNaN:
    """A product in which 0 absorbs differs only where the sum is NaN, so only those are redone."""
    wide: list[Formula] = [Apply(dtype, elementwise.Cast(dtype), operands=[it]) for it in factors]
    terms = Apply(dtype, AbsorbingMul(), operands=wide)
    fallback = Reduce(dtype, elementwise.Add(), over, operands=[terms])
    return RetryIfNaN(dtype, fallback, operands=[Accumulator(dtype)], indices=loops)


def _loops(stem: str, shape: tuple[Size, ...]) -> tuple[Symbol, ...]:
    return tuple(indexing.loop(f"{stem}{axis}", size) for axis, size in enumerate(shape))


def _unravel(loop: Symbol, shape: tuple[Size, ...]) -> Index:
    """The index into a shape that one flat loop stands for."""
    return indexing.reshaped((loop,), (loop.limit,), shape)


# Loops


def simplify_loops(kernel: Map) -> None:
    """Collapse and split loops, so that the innermost is long and has affine indices."""
    if kernel.ordered:
        return
    nodes = postorder([kernel.body])
    nests: list[Map | Reduce] = [kernel, *(node for node in nodes if isinstance(node, Reduce))]
    while _collapse_a_pair(nodes, nests):
        pass
    for loop in dict.fromkeys(nest.loops[-1] for nest in nests if nest.loops):
        _split_if_divided(loop, nodes, nests)
    # Quotients of outer loops can keep the algebra from cancelling one of the innermost.
    for _ in range(_MAX_OUTER_SPLITS if kernel.loops else 0):
        strides = (indexing.stride_along(it, kernel.loops[-1]) for n in nodes for it in n.indices)
        if None in strides:
            for loop in kernel.loops[:-1]:
                _split_if_divided(loop, nodes, nests)


def _collapse_a_pair(nodes: list[Formula], nests: list[Map | Reduce]) -> bool:
    indices = {index for node in nodes for index in node.indices}
    for outer, inner in [pair for nest in nests for pair in itertools.pairwise(nest.loops)]:
        involved = [nest.loops for nest in nests if outer in nest.loops or inner in nest.loops]
        if not all((outer, inner) in itertools.pairwise(loops) for loops in involved):
            continue
        collapsed = {outer: 0, inner: outer * inner.limit + inner}
        if all(sizes.substitute(index, collapsed) == index for index in indices):
            merged = Symbol(inner.name, outer.limit * inner.limit)
            _replace(nodes, nests, {outer: 0, inner: merged}, {outer: (), inner: (merged,)})
            return True
    return False


def _split_if_divided(loop: Symbol, nodes: list[Formula], nests: list[Map | Reduce]) -> None:
    """Split a loop whose counter an index divides, as when attention heads are concatenated."""
    divisors = [it for node in nodes for index in node.indices for it in _divisors(index, loop)]
    for divisor in sorted(divisors, key=sizes.bounds, reverse=True):
        count = loop.limit // divisor
        if count * divisor == loop.limit:
            outer, inner = (
                indexing.loop(f"{loop.name}o", count),
                indexing.loop(f"{loop.name}i", divisor),
            )
            _replace(nodes, nests, {loop: outer * divisor + inner}, {loop: (outer, inner)})
            return


def _divisors(index: Size, loop: Symbol) -> Iterator[Size]:
    for monomial, _ in sizes.terms_of(index):
        for atom in monomial:
            if (
                isinstance(atom, Application)
                and atom.function == "floordiv"
                and isinstance(atom.operands[0] - loop, int)
            ):
                yield atom.operands[1]


def _replace(
    nodes: list[Formula],
    nests: list[Map | Reduce],
    values: Mapping[Symbol, Size],
    loops: Mapping[Symbol, tuple[Symbol, ...]],
) -> None:
    for node in nodes:
        node.indices = tuple(sizes.substitute(index, values) for index in node.indices)
    for nest in nests:
        nest.loops = tuple(new for old in nest.loops for new in loops.get(old, (old,)))
