"""Convolutions, and the attributes that describe sliding windows."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Sigmoid
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import Fold, Window
from tensorkiln.tensor.dtypes import DType

WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads", "auto_pad")


def stated_windows(ctx: NodeContext, taps: Sequence[Size] = ()) -> list[Window]:
    """The windows as the attributes give them, with `taps` where they give no kernel shape."""

    def listed(name: str, default: list[int]) -> list[int]:
        given = list(ctx.attributes[name].ints) if name in ctx.attributes else []
        if given and default and len(given) != len(default):
            raise ShapeError(f"{name} has {len(given)} entries, not {len(default)}")
        return given or default

    kernel = listed("kernel_shape", []) or list(map(ctx.fixed, taps))
    ones, pads = [1] * len(kernel), listed("pads", [0] * 2 * len(kernel))
    columns = (kernel, listed("strides", ones), listed("dilations", ones))
    if not kernel or min(min(column) for column in columns) < 1:
        raise ShapeError("kernel sizes, strides and dilations must be positive")
    return list(map(Window, *columns, pads, pads[len(kernel) :]))


def padding_mode(ctx: NodeContext) -> str:
    given = ctx.attributes["auto_pad"].s if "auto_pad" in ctx.attributes else b""
    modes = {mode: mode for mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
    return choice(modes, given.decode(errors="replace") or "NOTSET", "auto_pad")


def windows_over(ctx: NodeContext, x: Term, taps: Sequence[Size] = ()) -> tuple[Window, ...]:
    windows, mode = stated_windows(ctx, taps), padding_mode(ctx)
    x.type.require_rank(len(windows) + 2)
    if mode in ("NOTSET", "VALID"):
        return tuple(window.unpadded() if mode == "VALID" else window for window in windows)
    return tuple(
        window.same_padded(size, mode == "SAME_UPPER")
        for window, size in zip(windows, x.shape[2:], strict=True)
    )


@converts("Conv", ignoring=WINDOW_ATTRIBUTES)
def conv(ctx: NodeContext, x: Term, w: Term, bias: Term | None = None, *, group: int) -> Term:
    return Conv(windows_over(ctx, x, w.shape[2:]), group)(x, w, *([bias] if bias else []))


@converts("ConvTranspose", ignoring=WINDOW_ATTRIBUTES)
def conv_transpose(
    ctx: NodeContext,
    x: Term,
    w: Term,
    bias: Term | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Term:
    windows, mode = stated_windows(ctx, w.shape[2:]), padding_mode(ctx)
    x.type.require_rank(len(windows) + 2)
    for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
        extra: Size = output_padding[axis] if output_padding else 0
        whole = (size - 1) * window.stride + window.span + extra
        if output_shape or mode.startswith("SAME"):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            window = window.padded_by(sizes.maximum(whole - wanted, 0), mode == "SAME_UPPER")
            extra += sizes.maximum(wanted - whole, 0) if output_shape else 0
        elif mode == "VALID":
            window = window.unpadded()
        windows[axis] = window._replace(after=window.after - extra)
    return ConvTranspose(tuple(windows), group)(x, w, *([bias] if bias else []))


@converts("CausalConvWithState")
def causal_conv(
    ctx: NodeContext,
    x: Term,
    w: Term,
    bias: Term | None = None,
    past: Term | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Term, Term]:
    gates = choice({"none": False, "silu": True, "swish": True}, activation, "the activation")
    for term, role in (x, "the input"), (w, "the weights"):
        term.type.require_rank(3, role)
    batch, channels, length = x.shape
    window = Window(ctx.fixed(w.shape[2]), dilation=dilation, after=1)  # fits an empty input too
    state = (batch, channels, window.span - 1)
    padded = concatenate([past.ensure_shape(state) if past else x.coerce(0).expand(state), x], 2)
    y = Conv((window,), ctx.fixed(w.shape[0]))(padded, w, *([bias] if bias else []))
    y = y.slice(2, 0, length)
    return y * Sigmoid()(y) if gates else y, padded.slice(2, length, window.span - 1)


@converts("Col2Im", ignoring=WINDOW_ATTRIBUTES)
def columns_to_image(ctx: NodeContext, x: Term, image_shape: Term, block_shape: Term) -> Term:
    image, taps = ctx.shape(image_shape), ctx.integers(block_shape)
    windows, rank = stated_windows(ctx, taps), len(taps)
    counts = [window.positions(size) for window, size in zip(windows, image, strict=True)]
    covered = Fold(tuple(windows)).output_sizes(tuple(counts))
    exact = [
        window._replace(after=window.after + reached - size)
        for window, reached, size in zip(windows, covered, image, strict=True)
    ]
    blocks = x.reshape((x.shape[0], x.shape[1] // sizes.product(taps), *taps, *counts))
    order = (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    blocks = blocks.astype(DType.int32) if x.dtype is DType.bool else blocks
    return Fold(tuple(exact))(blocks.transpose(*order)).astype(x.dtype)
