"""`Program.check`: comparing a program with its unoptimised graph, run in NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.diagnostics.check.bisection import find_faulty_kernel, find_faulty_pass
from tensorkiln.diagnostics.check.metrics import distance, loss
from tensorkiln.diagnostics.check.oracle import RUN_ERRORS, Oracle, Outcome
from tensorkiln.diagnostics.check.verdict import Comparison, Context, Cost, Culprit, Verdict
from tensorkiln.diagnostics.example_inputs import run_on_example
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.options import PRECISIONS, CompileOptions, checked_progress, require_amount
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.graph import Graph, TensorType
from tensorkiln.operators.random_numbers import Random
from tensorkiln.passes.pipeline import validate
from tensorkiln.runtime.explanation import Step
from tensorkiln.runtime.protocol import Progress
from tensorkiln.tensor.dtypes import Array


def check(
    program: CompiledModel,
    inputs: Mapping[str, object],
    sizes: Mapping[str, int] | None,
    tolerance: float | None,
    progress: Progress | None,
) -> Verdict:
    """Without an explicit tolerance, a bf16 or int8 program is recompiled and judged in fp32."""
    if tolerance is not None:
        require_amount("tolerance", tolerance)
    model, progress = program.model, checked_progress(progress)
    precision = "fp32" if tolerance is None else program.options.precision
    options = dataclasses.replace(program.options, precision=precision, aliases=())
    is_recompiled = precision != program.options.precision

    def run_both(arrays: dict[str, Array]) -> tuple[Variant, Oracle, Outcome]:
        variant, outcome = _run(program, arrays)
        graph = program.graph_of(variant)
        validate(graph)
        is_random = _seed_random_operators(graph)
        oracle = Oracle(graph, [arrays[name] for name in variant.signature.inputs], tolerance)
        must_recompile = is_random or is_recompiled
        return variant, oracle, oracle.compile_and_run(options) if must_recompile else outcome

    progress("running the reference", 0, 3)
    example = run_on_example(program.interface, model.graph, inputs, sizes, run_both)
    variant, oracle, outcome = example.result
    progress("comparing", 1, 3)
    culprit, pinned_error = _judge(oracle, outcome, options, variant.runner.explain().steps)
    progress("trying lower precisions", 2, 3)
    costs = {it: _cost_of(it, oracle, options, outcome) for it in PRECISIONS[1:] if not culprit}
    context = Context(
        subject=f"the {options.backend} program, in {options.precision},",
        inputs=example.describe(),
        made_up=bool(example.made_up),
        unjudged=program.options.precision if is_recompiled else "",
        pinned_error=pinned_error,
        costs=costs,
    )
    return Verdict(
        outputs=() if isinstance(outcome, Error) else _comparisons(oracle, outcome),
        failure=str(outcome) if isinstance(outcome, Error) else None,
        culprit=culprit,
        nan=oracle.nan,
        _context=context,
    )


def _run(program: CompiledModel, arrays: dict[str, Array]) -> tuple[Variant, Outcome]:
    """A failure is returned, not raised: if the inputs are at fault, the reference will raise."""
    try:
        variant, outputs = program.run(program.with_copies(arrays), as_parts=True)
    except RUN_ERRORS as error:
        if program.default is None or program.specialised:
            raise
        return program.default, error
    return variant, list(outputs.values())


def _seed_random_operators(graph: Graph) -> bool:
    """Make every run draw the same numbers. Returns whether the graph has random operators."""
    found = False
    for number, node in enumerate(node for part in graph.walk() for node in part):
        if isinstance(node.op, Random):
            node.op, found = dataclasses.replace(node.op, seed=number), True
    return found


def _judge(
    oracle: Oracle, outcome: Outcome, options: CompileOptions, steps: Sequence[Step]
) -> tuple[Culprit | None, float | None]:
    """Returns the culprit, if any, and the error with pinned roundings, if that was measured.

    A difference counts as rounding noise only if it disappears when the roundings are pinned.
    """
    pinned_error = None
    if oracle.rejects(outcome) and oracle.tolerance is None:
        if pinned := oracle.with_pinned_roundings():
            pinned_outcome = pinned.compile_and_run(options)
            culprit, _ = _judge(pinned, pinned_outcome, options, steps)
            if culprit or isinstance(pinned_outcome, Error):
                return culprit, None
            pinned_error = max(pinned.errors(pinned_outcome))
        oracle.allow_for_rounding(outcome)
    if not oracle.rejects(outcome):
        return None, pinned_error
    return find_faulty_pass(oracle, options) or find_faulty_kernel(
        oracle, options, steps
    ), pinned_error


def _comparisons(oracle: Oracle, outputs: list[Array]) -> tuple[Comparison, ...]:
    rows = zip(oracle.graph.output_names, outputs, oracle.expected, oracle.allowed, strict=False)
    return tuple(
        Comparison(
            name,
            TensorType.of_result(expected),
            distance(actual, expected).error,
            oracle.tolerance_for(expected),
            allowed,
            nan_share=np.count_nonzero(expected != expected) / max(expected.size, 1),
        )
        for name, actual, expected, allowed in rows
    )


def _cost_of(precision: str, oracle: Oracle, options: CompileOptions, outcome: Outcome) -> Cost:
    """`outcome` is that of the program with these options."""
    is_other = options.precision != precision
    try:
        lowered = dataclasses.replace(options, precision=precision)
        rough = oracle.compile_and_run(lowered) if is_other else outcome
    except UnsupportedError as error:
        return Cost(why_none=str(error))
    if isinstance(rough, Error) or isinstance(outcome, Error):
        return Cost(why_none=f"the run fails with: {rough}")
    if is_other and not any(error for error, _ in map(distance, rough, outcome)):
        return Cost(why_none="it changes no result of this program")
    return Cost(tuple(map(loss, oracle.graph.output_names, rough, oracle.expected)))
