"""The three operators for ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import DTypeError, FormatError, LimitError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.ml.branches import normalised, renumbered
from tensorkiln.formats.onnx.converters.ml.ensembles import (
    Ensemble,
    Votes,
    from_ids,
    from_indices,
    numbers,
)
from tensorkiln.formats.onnx.converters.ml.features import as_floats
from tensorkiln.formats.onnx.converters.ml.scores import (
    POST_TRANSFORMS,
    best_class,
    both_classes,
    class_labels,
    transformed,
)
from tensorkiln.formats.onnx.converters.requirements import as_rows
from tensorkiln.formats.onnx.registry import ML, converts
from tensorkiln.operators import Term
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.trees import COMBINE, TreeEnsemble
from tensorkiln.tensor.dtypes import Array, DType

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}  # in their codes' order
_MAX_VALUES = 2**28  # in the table of leaves

# The long lists are read as arrays, and not passed as arguments. Hit rates are only hints.
_TWINS = ["nodes_values", "nodes_hitrates", "base_values", "target_weights", "class_weights"]
_LISTS = [
    *(f"{name}{form}" for name in _TWINS for form in ("", "_as_tensor")),
    *(f"nodes_{it}" for it in ("treeids", "nodeids", "featureids", "modes", "splits")),
    *(f"nodes_{side}{it}" for side in ("true", "false") for it in ("nodeids", "leafs")),
    *(f"{kind}_{it}ids" for kind in ("target", "class") for it in ("", "tree", "node")),
    *("nodes_missing_value_tracks_true", "tree_roots", "membership_values"),
    *("leaf_targetids", "leaf_weights"),
]


@converts("TreeEnsemble", domain=ML, ignoring=_LISTS)
def evaluate_trees(
    ctx: NodeContext, x: Term, *, aggregate_function: int, post_transform: int, n_targets: int = 0
) -> Term:
    if not x.dtype.is_float:
        raise DTypeError(f"the input must hold floats, not {x.dtype}")
    aggregate = _named(list(_AGGREGATES), aggregate_function, "aggregate_function")
    transform = _named(list(POST_TRANSFORMS), post_transform, "post_transform")
    scores = _scores(_rows(x), from_indices(ctx, n_targets), aggregate)
    return transformed(scores, transform).astype(x.dtype)


@converts("TreeEnsembleRegressor", domain=ML, ignoring=_LISTS)
def regress_with_trees(
    ctx: NodeContext, x: Term, *, aggregate_function: str, post_transform: str, n_targets: int = 0
) -> Term:
    scores = _scores(_rows(x), from_ids(ctx, "target", n_targets), aggregate_function)
    if len(base := _base_values(ctx, n_targets)):
        scores = scores + ctx.writer.constant(base, scores.dtype)
    return transformed(scores, post_transform).astype(DType.float32)


@converts("TreeEnsembleClassifier", domain=ML, ignoring=_LISTS)
def classify_with_trees(
    ctx: NodeContext,
    x: Term,
    *,
    post_transform: str,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Term, Term]:
    labels = class_labels(ctx.writer, classlabels_int64s, classlabels_strings)
    x, classes = _rows(x), ctx.fixed(labels.type.size)
    ensemble, base = from_ids(ctx, "class", classes), _base_values(ctx, classes, classes == 2)
    if classes == 2:
        label, scores = _two_classes(x, ensemble, base, labels, post_transform)
        return label, scores.astype(DType.float32)
    ranked = scores = _scores(x, ensemble)
    if len(base):
        ranked = scores = scores + ctx.writer.constant(base, scores.dtype)
    elif not (ensemble.votes.weights > 0).all():  # or else a class without a vote cannot win
        ranked = _has_vote(x, ensemble).where(scores, -np.inf)
    label = labels.gather(best_class(ranked))
    return label, transformed(scores, post_transform).astype(DType.float32)


def _two_classes(
    x: Term, ensemble: Ensemble, base: Array, labels: Term, post_transform: str
) -> tuple[Term, Term]:
    """ONNX Runtime's rules, which converters write their models for; the standard has none.

    Usually all votes are for the first class, and their sum is the score of the *second*. It is a
    probability if no weight is negative, and otherwise a margin.
    """
    votes = ensemble.votes
    is_single = len(np.unique(votes.targets)) == 1
    is_probability = is_single and not (votes.weights < 0).any()
    threshold = 0.5 if is_probability else 0

    def label_for(score: Term) -> Term:
        is_second = (score > threshold).squeeze(1).astype(DType.int64)
        return labels.gather(is_second) if is_single or labels.dtype is DType.string else is_second

    def from_one(score: Term) -> Term:
        if post_transform == "PROBIT":
            return transformed(both_classes(score, "NONE", is_probability), "PROBIT")
        return both_classes(score, post_transform, is_probability and post_transform != "LOGISTIC")

    if not votes.targets.any() and len(base) < 2:
        ensemble = ensemble._replace(targets=1)
        score = _scores(x, ensemble)
        score = _has_vote(x, ensemble).where(score + base[0], 0) if len(base) else score
        return label_for(score), from_one(score)

    # In the rare other forms, each row goes by which of the classes it has votes for.
    scores, voted = _scores(x, ensemble), _has_vote(x, ensemble)
    first, second = scores.slice(1, 0, 1), scores.slice(1, 1, 1)
    has_first, has_second = voted.slice(1, 0, 1), voted.slice(1, 1, 1)
    if len(base) == 2:
        second = first + base[1]
        first = has_second.where(-second, first + base[0])
    elif len(base):
        first = first + base[0]
    first, second = has_first.where(first, 0), has_second.where(second, 0)
    both = transformed(concatenate([first, second], 1), post_transform)
    label = label_for(has_second.where(second, first))
    return label, both if len(base) == 2 else has_second.where(both, from_one(first))


def _named(names: Sequence[str], code: int, role: str) -> str:
    if not 0 <= code < len(names):
        raise UnsupportedError(f"{role} cannot be {code}; it may be 0 to {len(names) - 1}")
    return names[code]


def _base_values(ctx: NodeContext, count: int, may_be_one: bool = False) -> Array:
    base = numbers(ctx, "base_values")
    if len(base) not in (0, count, int(may_be_one)):
        raise FormatError(f"it has {len(base)} base values for {count} targets or classes")
    return base


def _rows(x: Term) -> Term:
    """As in ONNX Runtime, integers are compared as float32."""
    return as_rows(x if x.dtype is DType.float64 else as_floats(x))


def _scores(x: Term, ensemble: Ensemble, aggregate: str = "SUM") -> Term:
    """`[rows, targets]`. A target that gets no vote scores 0."""
    combine = choice(_AGGREGATES, aggregate, "aggregate_function")
    scores = _combined(x, ensemble, ensemble.votes, combine)
    if combine != "add":
        return _has_vote(x, ensemble).where(scores, 0)
    return scores / len(ensemble.branches.roots) if aggregate == "AVERAGE" else scores


def _has_vote(x: Term, ensemble: Ensemble) -> Term:
    """For each target. Seldom does it depend on the row, but then the trees are run again."""
    votes, groups, count = ensemble.votes, ensemble.groups, ensemble.targets
    leaves, targets = np.divmod(np.unique(votes.leaves * count + votes.targets), count)
    codes, voters = np.unique(groups[leaves] * count + targets, return_counts=True)
    is_certain = np.zeros(count, bool)
    is_certain[codes[voters == np.bincount(groups)[codes // count]] % count] = True
    if is_certain[targets].all():
        return x.writer.constant(is_certain[None])
    return _combined(x, ensemble, Votes(leaves, targets, np.ones(len(leaves))), "add") > 0


def _combined(x: Term, ensemble: Ensemble, votes: Votes, combine: str) -> Term:
    roots, tests = normalised(ensemble.branches, x.dtype)
    first_targets, values = _leaf_rows(ensemble, votes, combine, x.dtype)
    distinct, leaves = _distinct_rows(np.column_stack([first_targets, values.view(np.int32)]))
    roots, children = (~renumbered(~it, leaves) for it in (roots, tests.children))
    tables = (roots, *tests._replace(children=children), first_targets[distinct], values[distinct])
    op = TreeEnsemble(int(tests.features.max(initial=-1)) + 1, ensemble.targets, combine)
    return op(x, *map(x.writer.constant, tables))


def _distinct_rows(table: Array) -> tuple[Array, Array]:
    """Where each distinct row first occurs, and which of them each row is.

    A forest's leaves are mostly alike, so sharing them saves cache. So does keeping their order.
    """
    _, firsts, inverse = np.unique(table.view(f"V{table.strides[0]}").ravel(), True, True)
    return np.unique(firsts[inverse], return_inverse=True)


def _leaf_rows(ensemble: Ensemble, votes: Votes, combine: str, dtype: DType) -> tuple[Array, Array]:
    """Each leaf's first target and values. The rows are as short as the votes that count allow."""
    (function, neutral), count = COMBINE[combine], len(ensemble.groups)
    leaves, targets, weights = (column[votes.weights != neutral] for column in votes)
    firsts = np.full(count, ensemble.targets)
    np.minimum.at(firsts, leaves, targets)
    width = int((targets - firsts[leaves]).max(initial=0)) + 1
    if count * width > _MAX_VALUES:
        raise LimitError(f"{count} leaves of {width} values are beyond the limit of {_MAX_VALUES}")
    firsts = firsts.clip(max=ensemble.targets - width)
    values = np.full(count * width, neutral, dtype.numpy)
    with np.errstate(over="ignore", invalid="ignore"):
        function.at(values, leaves * width + targets - firsts[leaves], weights.astype(dtype.numpy))
    return firsts.astype(np.int32), values.reshape(count, width)
