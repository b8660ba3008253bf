"""Building the kernel for a sum of products and its epilogue: a contraction or a stencil."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.graph import Size, Symbol, Value, sizes
from tensorkiln.operators import elementwise
from tensorkiln.operators.absorbing_products import AbsorbingMul
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Index, ravel_index
from tensorkiln.schedule.formulas import (
    Accumulator,
    Apply,
    Formula,
    Reduce,
    RetryIfNaN,
)
from tensorkiln.schedule.fusion import Epilogue, Fusion
from tensorkiln.schedule.kernels import (
    Blocks,
    Contraction,
    ImageInput,
    Kernel,
    PlanarStencil,
    Stencil,
    Weights,
)
from tensorkiln.schedule.lowering import (
    ElementRef,
    FusionGroup,
    UseSite,
    zero_padded,
)
from tensorkiln.schedule.primitives import (
    BlockContract,
    Contract,
    Depthwise,
    PlanarConv,
    SumOfProducts,
)
from tensorkiln.tensor.dtypes import DType


def product_kernel(fusion: Fusion, epilogue: Epilogue) -> Kernel:
    op = epilogue.nodes[0].op
    if isinstance(op, Contract):
        return _contraction(fusion, op, epilogue)
    if isinstance(op, PlanarConv):
        return _planar_stencil(fusion, op, epilogue)
    assert isinstance(op, Depthwise)
    return _stencil(fusion, op, epilogue)


def _epilogue_body(
    fusion: Fusion, epilogue: Epilogue, group: FusionGroup, index: Index, loops: tuple[Symbol, ...]
) -> Formula:
    last = epilogue.nodes[-1]
    site = UseSite(group, epilogue.last_index(index), loops)
    group.origins.append(last.origin)
    return fusion.store(last.output, site.index, fusion.lower(last, site))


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
        term = zero_padded(fusion.load(x, (*places, inner)), margins), factor
        fusion.accumulators[node] = _absorbing_accumulator(op.dtype, term, (tap, inner), loops)
    return Contraction(
        _epilogue_body(fusion, epilogue, group, (*batches, *rows, column), loops),
        *(op.dtype, batch, row, column, tap, inner),
        left=fusion.load(x, (*places, 0)),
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
    return ImageInput(op.windows, places, fusion.load(x, (*places, 0)))


def _stencil(fusion: Fusion, op: Depthwise, epilogue: Epilogue) -> Stencil:
    node, group = epilogue.nodes[0], FusionGroup(may_reduce=False)
    x, w, *fill = node.inputs
    loops, places = _loops("i", node.output.shape), _loops("place", x.shape[1:-1])
    tap = indexing.loop("tap", w.shape[0])
    weights = fusion.load(w, (tap, loops[-1]))
    fusion.accumulators[node] = Accumulator(op.dtype)
    if op.absorbing:
        read, margins = _window_index(op, x, loops[:-1], tap)
        term = zero_padded(fusion.load(x, (*read, loops[-1])), margins), weights
        fusion.accumulators[node] = _absorbing_accumulator(x.dtype, term, (tap,), loops)
    return Stencil(
        _epilogue_body(fusion, epilogue, group, loops, loops),
        *(op.dtype, loops, op.windows, places, tap),
        source=fusion.load(x, (loops[0], *places, loops[-1])),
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
        source=fusion.load(x, (loops[0], *places)),
        weights=fusion.load(w, (0, 0)),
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
