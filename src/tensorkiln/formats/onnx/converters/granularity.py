"""Scales, zero points and biases, checked and shaped to broadcast over their tensor.

`role` names the parameter in errors.
"""

from __future__ import annotations

from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.graph import guards
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators import Term
from tensorkiln.operators.quantization import RepeatBlocks


def biased(x: Term, bias: Term | None) -> Term:
    """`x`, plus a number for each position along its last axis."""
    x.type.require_rank(1, or_more=True)
    return x + with_shape(bias, x.shape[-1:], "the bias").astype(x.dtype) if bias else x


def broadcasting(parameter: Term, x: Term) -> Term:
    """The parameter, which must broadcast to `x`. A single number loses its axes."""
    if parameter.type.size == 1:
        return parameter.reshape(())
    for guard in broadcast_guards([parameter.shape], x.shape):
        x.writer.require(guard)
    return parameter


def per_tensor(parameter: Term, role: str) -> Term:
    message = f"{role} must be one number, not {{}}"
    parameter.writer.require(guards.equal(parameter.type.size, 1, message))
    return parameter.reshape(())


def per_axis(parameter: Term, x: Term, axis: int, role: str) -> Term:
    """One number, or one for each position along an axis."""
    if parameter.type.size == 1:
        return parameter.reshape(())
    parameter.type.require_rank(1, role)
    return broadcasting(parameter.along(axis, x.rank), x)


def per_block(parameter: Term, x: Term, axis: int, block: int, role: str) -> Term:
    """One number for each `block` of elements along an axis."""
    axis = x.type.axis(axis)
    parameter.type.require_rank(x.rank, role)
    shape = x.type.with_size(axis, parameter.shape[axis]).shape  # RepeatBlocks checks this axis
    return RepeatBlocks(axis, block, x.shape[axis])(with_shape(parameter, shape, role).widened())


def per_row(parameter: Term, matrices: Term, role: str) -> Term:
    return _per_line(parameter, matrices, -2, -1, role)


def per_column(parameter: Term, matrices: Term, role: str) -> Term:
    return _per_line(parameter, matrices, -1, -2, role)


def _per_line(parameter: Term, matrices: Term, axis: int, summed: int, role: str) -> Term:
    """For an operand of a product: it may vary along any axis but the one that is summed."""
    if matrices.rank < 2 or parameter.type.size == 1:
        return per_tensor(parameter, role)
    if parameter.rank == 1:
        return per_axis(parameter, matrices, axis, role)
    shape = parameter.type.with_size(summed, 1).shape
    return broadcasting(with_shape(parameter, shape, role), matrices)
