"""Holding a program against the reference back end on its unoptimised graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.diagnostics.check.culprits import Culprit
from tensorkiln.diagnostics.check.distances import Loss, distance, loss
from tensorkiln.diagnostics.check.kernels import blame_a_kernel
from tensorkiln.diagnostics.check.oracle import RUN_ERRORS, Oracle, Outcome
from tensorkiln.diagnostics.check.passes import blame_a_pass
from tensorkiln.diagnostics.check.quantized import steadied
from tensorkiln.diagnostics.check.verdict import Circumstances, Comparison, Verdict
from tensorkiln.diagnostics.example_inputs import run_on_example
from tensorkiln.diagnostics.replay import Replay
from tensorkiln.driver.options import Recipe, checked_progress, require_amount
from tensorkiln.driver.sources import graph_of
from tensorkiln.driver.variants import Variant, Variants
from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.graph import Graph, TensorType
from tensorkiln.operators.random_numbers import Random
from tensorkiln.passes.pipeline import validate
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.runtime.explanation import Step
from tensorkiln.runtime.protocol import Progress
from tensorkiln.tensor.dtypes import Array


def check(
    variants: Variants,
    inputs: Mapping[str, object],
    sizes: Mapping[str, int] | None,
    tolerance: float | None,
    progress: Progress | None,
) -> Verdict:
    """A bf16 program is held to a tolerance only if one is given; else its fp32 twin is."""
    if tolerance is not None:
        require_amount("tolerance", tolerance)
    model, recipe, progress = variants.model, variants.recipe, checked_progress(progress)
    if tolerance is None:
        recipe = _with_precision(recipe, "fp32")

    def run_both(arrays: dict[str, Array]) -> tuple[Variant, Oracle, Outcome]:
        variant, outcome = _run(variants, arrays)
        graph = Replay(variants, variant).graph()
        validate(graph)
        draws = _seed_random_operators(graph)
        oracle = Oracle(graph, [arrays[name] for name in variant.inputs], tolerance)
        is_another = draws or recipe != variants.recipe
        return variant, oracle, oracle.compiled(recipe) if is_another else outcome

    progress("running the reference", 0, 3)
    example = run_on_example(variants.interface, lambda: graph_of(model), inputs, sizes, run_both)
    variant, oracle, outcome = example.result
    progress("comparing", 1, 3)
    culprit, steady_error = _judge(oracle, outcome, recipe, variant.runner.explain().steps)
    progress("trying bf16", 2, 3)
    losses, why_none = ((), "") if culprit else _cost_of_bf16(oracle, recipe, outcome)
    circumstances = Circumstances(
        subject=f"the {recipe.backend} program, in {recipe.options.precision},",
        inputs=example.describe(),
        made_up=bool(example.made_up),
        is_twin=recipe != variants.recipe,
        steady_error=steady_error,
        why_no_bf16=why_none,
    )
    return Verdict(
        outputs=() if isinstance(outcome, Error) else _comparisons(oracle, outcome),
        failure=str(outcome) if isinstance(outcome, Error) else None,
        culprit=culprit,
        nan=oracle.nan,
        bf16=losses,
        _circumstances=circumstances,
    )


def _run(variants: Variants, arrays: dict[str, Array]) -> tuple[Variant, Outcome]:
    """If the inputs are at fault, the reference will fail too."""
    try:
        variant, outputs = variants.run(arrays, NEVER)
    except RUN_ERRORS as error:
        if variants.default is None or variants.others:
            raise
        return variants.default, error
    return variant, list(outputs.values())


def _seed_random_operators(graph: Graph) -> bool:
    """Make them draw the same in every run. Tells whether there are any."""
    found = False
    for number, node in enumerate(node for part in graph.walk() for node in part):
        if isinstance(node.op, Random):
            node.op, found = dataclasses.replace(node.op, seed=number), True
    return found


def _judge(
    oracle: Oracle, outcome: Outcome, recipe: Recipe, steps: Sequence[Step]
) -> tuple[Culprit | None, float | None]:
    """A difference is put down to rounding only if it is gone when roundings cannot add up.

    Gives the culprit, and the error that is left then, if it came to that.
    """
    steady_error = None
    if oracle.rejects(outcome) and oracle.tolerance is None:
        if steady := steadied(oracle):
            held = steady.compiled(recipe)
            culprit, _ = _judge(steady, held, recipe, steps)
            if culprit or isinstance(held, Error):
                return culprit, None
            steady_error = max(steady.errors(held))
        oracle.allow_for_rounding(outcome)
    if not oracle.rejects(outcome):
        return None, steady_error
    return blame_a_pass(oracle, recipe) or blame_a_kernel(oracle, recipe, steps), steady_error


def _comparisons(oracle: Oracle, outputs: list[Array]) -> tuple[Comparison, ...]:
    rows = zip(oracle.graph.output_names, outputs, oracle.expected, oracle.allowed, strict=False)
    return tuple(
        Comparison(
            name,
            TensorType.of(expected),
            distance(actual, expected).error,
            oracle.tolerance_for(expected),
            allowed,
            nan_share=np.count_nonzero(np.isnan(expected)) / max(expected.size, 1),
        )
        for name, actual, expected, allowed in rows
    )


def _cost_of_bf16(oracle: Oracle, recipe: Recipe, outcome: Outcome) -> tuple[tuple[Loss, ...], str]:
    """A loss for each output, or why there are none."""
    try:
        is_exact = recipe.options.precision != "bf16"
        lesser = oracle.compiled(_with_precision(recipe, "bf16")) if is_exact else outcome
    except UnsupportedError as error:
        return (), str(error)
    if isinstance(lesser, Error) or isinstance(outcome, Error):
        return (), f"the run fails with: {lesser}"
    if is_exact and not any(error for error, _ in map(distance, lesser, outcome)):
        return (), "it changes no result of this program"
    return tuple(map(loss, oracle.graph.output_names, lesser, oracle.expected)), ""


def _with_precision(recipe: Recipe, precision: str) -> Recipe:
    options = dataclasses.replace(recipe.options, precision=precision)
    return dataclasses.replace(recipe, options=options)
