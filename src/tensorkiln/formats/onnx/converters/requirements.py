"""Requirements on a node's inputs and attributes, which several families of operators share."""

from __future__ import annotations

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.graph import Shape, Size, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import format_shape
from tensorkiln.operators import Term
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.tensor.dtypes import DType


def with_shape(parameter: Term, shape: Shape, role: str) -> Term:
    """The parameter, which must have this shape. `role` names it in errors."""
    message = f"{role} must have shape {format_shape(shape)}, not {format_shape(parameter.shape)}"
    if parameter.rank != len(shape):
        raise ShapeError(message)
    for size, wanted in zip(parameter.shape, shape, strict=True):
        parameter.writer.require(guards.equal(size, wanted, message))
    return parameter.reshape(shape)


def with_size(parameter: Term, size: Size, role: str) -> Term:
    """The parameter as a vector. It must have so many elements, in any shape."""
    return with_shape(parameter.reshape([parameter.type.size]), (size,), role)


def require_together(first: Term | None, second: Term | None, roles: str) -> None:
    if (first is None) != (second is None):
        raise ShapeError(f"{roles} must be given together")


def refuse_gpu_options(**options: int) -> None:
    """For what ONNX Runtime's CPU provider lacks too."""
    for name, is_set in options.items():
        if is_set:
            raise UnsupportedError(f"{name} is set to something that only GPU providers support")


def as_rows(x: Term) -> Term:
    """A matrix as it is, and a vector as one row."""
    if x.rank not in (1, 2):
        raise ShapeError(f"the input must have rank 1 or 2, not {x.rank}")
    return x if x.rank == 2 else x.unsqueeze(0)


def require_within(
    ctx: NodeContext, x: Term, role: str, low: Size | None = 0, high: Size | None = None
) -> None:
    """Guard that each integer of `x` is between these bounds, inclusive."""
    axes = range(x.rank)
    if low is not None:
        message = f"{role} must be at least {{}}, not {{}}"
        ctx.writer.require(guards.at_most(low, ctx.size(x.min(axes)), message))
    if high is not None:
        message = f"{role} must be at most {{1}}, not {{0}}"
        ctx.writer.require(guards.at_most(ctx.size(x.max(axes)), high, message))


def forbid(found: Term, message: str) -> None:
    """End the run with an error if any element is true."""
    if found.value.array is not None and not found.value.array.any():
        return
    happened = sizes.fresh_symbol("forbidden")
    ReadSizes((happened,)).results(found.max(range(found.rank)).astype(DType.int64))
    found.writer.require(Guard(-happened, message, ()))
