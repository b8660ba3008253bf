"""The layers of neural networks. Images are `[batch, channels, *spatial]`, as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorkiln.errors import OptionError, ShapeError
from tensorkiln.frontend.operands import (
    Axes,
    Operand,
    as_float,
    as_rows,
    axes_of,
    listed,
    promoted,
    term_of,
)
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import Shape, sizes
from tensorkiln.operators import Op, Term, activations
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.elementwise import Erf
from tensorkiln.operators.normalization import Normalize
from tensorkiln.operators.windows import MaxPool, SumPool, Window

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | tuple[int, int]]


@operation
def relu(x: Operand) -> Term:
    return activations.Relu()(term_of(x))


@operation
def leaky_relu(x: Operand, slope: float = 0.01) -> Term:
    return activations.LeakyRelu(float(slope))(as_float(x))


@operation
def sigmoid(x: Operand) -> Term:
    return activations.Sigmoid()(as_float(x))


@operation
def silu(x: Operand) -> Term:
    term = as_float(x)
    return term * activations.Sigmoid()(term)


@operation
def softplus(x: Operand) -> Term:
    return activations.Softplus()(as_float(x))


@operation
def gelu(x: Operand, approximate: bool = False) -> Term:
    if isinstance(approximate, str):  # PyTorch's "none" would be true
        raise OptionError(f"approximate must be True or False, not {approximate!r}")
    return activations.Gelu(bool(approximate))(as_float(x))


@operation
def erf(x: Operand) -> Term:
    return Erf()(as_float(x))


@operation
def softmax(x: Operand, axis: Axes = -1) -> Term:
    return _over_axes(activations.Softmax, as_float(x), axis)


@operation
def log_softmax(x: Operand, axis: Axes = -1) -> Term:
    return _over_axes(activations.LogSoftmax, as_float(x), axis)


def _over_axes(along: Callable[[int], Op], x: Term, axis: Axes) -> Term:
    axes = axes_of(x, axis)
    if len(axes) == 1:
        return along(axes[0])(x)
    perm = (*(it for it in range(x.rank) if it not in axes), *axes)
    moved = along(-1)(as_rows(x, axes)).reshape(x.shape[it] for it in perm)
    return moved.transpose(*map(perm.index, range(x.rank)))


@operation
def layer_norm(
    x: Operand, scale: Operand = 1, bias: Operand = 0, axis: Axes = -1, epsilon: float = 1e-5
) -> Term:
    operands = promoted(as_float(x), scale, bias)
    return Normalize(axes_of(operands[0], axis), float(epsilon))(*operands)


@operation
def rms_norm(x: Operand, scale: Operand = 1, axis: Axes = -1, epsilon: float = 1e-5) -> Term:
    """`x / sqrt(mean(x * x) + epsilon) * scale`."""
    operands = promoted(as_float(x), scale)
    return Normalize(axes_of(operands[0], axis), float(epsilon), center=False)(*operands)


@operation
def stop_gradient(x: Operand) -> Term:
    """`x`, which `grad` treats as a constant."""
    return StopGradient()(term_of(x))


@operation
def conv(
    x: Operand,
    filters: Operand,
    bias: Operand = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Term:
    """Filters are `[outputs, channels / groups, *taps]`. Padding may also be "same" or "valid"."""
    operands = promoted(x, filters) if bias is None else promoted(x, filters, bias)
    windows = _windows(operands[0], _taps(operands[1]), stride, padding, dilation)
    return Conv(windows, groups)(*operands)


@operation
def conv_transpose(
    x: Operand,
    filters: Operand,
    bias: Operand = None,
    *,
    stride: PerAxis = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Term:
    """Filters are `[channels, outputs / groups, *taps]`. Padding is cut off the result."""
    if isinstance(padding, str):
        raise OptionError(f"padding must be numbers, not {padding!r}")
    operands = promoted(x, filters) if bias is None else promoted(x, filters, bias)
    windows = _windows(operands[0], _taps(operands[1]), stride, padding, dilation)
    return ConvTranspose(windows, groups)(*operands)


@operation
def max_pool(
    x: Operand, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = 0
) -> Term:
    """The stride defaults to the window's size."""
    term = term_of(x)
    return MaxPool(_windows(term, size, stride or size, padding))(term)


@operation
def avg_pool(
    x: Operand, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = 0
) -> Term:
    """The stride defaults to the window's size. Padding counts as zeros."""
    term = as_float(x)
    pool = SumPool(_windows(term, size, stride or size, padding))
    return (pool(term.widened()) / math.prod(pool.taps)).astype(term.dtype)


def _taps(filters: Term) -> tuple[int, ...]:
    filters.type.require_rank(3, "the filters", or_more=True)
    if sizes.symbols_in(filters.shape[2:]):
        raise ShapeError(f"a filter's size cannot be free, as in {filters.type}")
    return sizes.fixed(filters.shape[2:])


def _windows(
    x: Term, taps: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis = 1
) -> tuple[Window, ...]:
    x.type.require_rank(3, or_more=True)
    spatial = x.shape[2:]
    settings = (listed(_for_each(it, spatial)) for it in (taps, stride, dilation))
    windows = [Window(*it) for it in zip(*settings, strict=True)]
    if padding == "same":
        return tuple(map(Window.same_padded, windows, spatial))
    if isinstance(padding, str) and padding != "valid":
        raise OptionError(f'padding may be numbers, "same" or "valid", not {padding!r}')
    widths = [listed(it) for it in _for_each(0 if padding == "valid" else padding, spatial)]
    if any(len(width) not in (1, 2) for width in widths):
        raise ShapeError(f"padding must be a number or a pair for each axis, not {padding}")
    pairs = zip(windows, widths, strict=True)
    return tuple(it._replace(before=width[0], after=width[-1]) for it, width in pairs)


def _for_each(setting: Any, spatial: Shape) -> Sequence[Any]:
    if not isinstance(setting, Sequence):
        return [setting] * len(spatial)
    if len(setting) != len(spatial):
        raise ShapeError(f"{setting} is not one setting for each of {len(spatial)} spatial axes")
    return setting
