"""The losses of classifiers."""

from __future__ import annotations

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.operators import Term
from tensorkiln.operators.activations import LogSoftmax
from tensorkiln.operators.indexing import Take
from tensorkiln.tensor.dtypes import DType


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    ctx: NodeContext,
    logs: Term,
    labels: Term,
    weights: Term | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Term:
    averages = choice({"none": None, "sum": False, "mean": True}, reduction, "the reduction")
    rows = logs.widened().moveaxis(1, -1)
    labels.type.require_rank(rows.rank - 1, "the labels")
    labels = labels.astype(DType.int64).ensure_shape(rows.shape[:-1])
    ignored = ctx.scalar(False, DType.bool) if ignore_index is None else labels.equals(ignore_index)
    labels, axes = ignored.where(0, labels), range(labels.rank)
    factors = weights.widened().gather(labels) if weights else rows.coerce(1)
    losses = ignored.where(0, -Take()(rows, *map(labels.positions, axes), labels) * factors)
    if averages is None:
        return losses.astype(logs.dtype)
    count = ignored.where(0, factors).expand(labels.shape).sum(axes) if averages else 1
    return (losses.sum(axes) / count).astype(logs.dtype)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy(
    ctx: NodeContext, scores: Term, *others: Term, reduction: str, ignore_index: int | None = None
) -> tuple[Term, Term]:
    logs = LogSoftmax(1)(scores)
    loss = negative_log_likelihood(
        ctx, logs, *others, reduction=reduction, ignore_index=ignore_index
    )
    return loss, logs
