"""The stages that every compile starts from."""

from __future__ import annotations

from functools import partial

from tensorkiln.graph import Graph
from tensorkiln.operators import Op
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import Dequantize, Quantize, RepeatBlocks, RoundToBytes
from tensorkiln.passes.constant_folding import fold_constants
from tensorkiln.passes.engine import Engine
from tensorkiln.passes.loops.hoisting import hoist_from_loops
from tensorkiln.passes.loops.state import trim_loop_state
from tensorkiln.passes.lowering import lower
from tensorkiln.passes.quantization import keep_narrow, requantize
from tensorkiln.passes.redundancy import (
    merge_common_subexpressions,
    remove_dead_code,
    trim_control_flow,
)
from tensorkiln.passes.simplification import simplify
from tensorkiln.passes.validation import check_structure, guard_tensor_sizes, infer_shapes

_fold_and_decode = partial(fold_constants, decode=True)


def standard_engine() -> Engine:
    """An engine with the stages "validate" and "optimise"."""
    engine = Engine()
    add_standard_stages(engine)
    return engine


def validate(graph: Graph) -> None:
    engine = Engine()
    add_validation(engine, "validate")
    engine.run(graph)


def add_standard_stages(engine: Engine) -> None:
    add_validation(engine, "validate")
    engine.add_pass("validate", guard_tensor_sizes)
    add_optimisation(engine, "optimise")


def add_validation(engine: Engine, stage: str) -> None:
    engine.add_stage(stage)
    engine.add_pass(stage, check_structure)
    engine.add_pass(stage, infer_shapes)


def add_optimisation(engine: Engine, stage: str, decode: bool = False) -> None:
    engine.add_stage(stage, repeats=True)
    if decode:  # or folding would widen the weights that a product has just taken narrow
        engine.add_pass(stage, remove_dead_code, "remove_replaced_code")
    engine.add_pass(stage, _fold_and_decode if decode else fold_constants, "fold_constants")
    engine.add_pass(stage, simplify, "simplify")
    if not decode:
        engine.add_pass(stage, keep_narrow, "keep_narrow")
    engine.add_pass(stage, merge_common_subexpressions)
    engine.add_pass(stage, remove_dead_code)
    engine.add_pass(stage, trim_loop_state)
    engine.add_pass(stage, trim_control_flow)


def add_lowering(engine: Engine, native: tuple[type[Op], ...] = ()) -> None:
    """The stages from "lower" to "decode", for back ends that know only primitives and `native`.

    Quantisation is lowered last. Before that comes "encode", an empty stage for the back end's
    passes that make products of narrow operands.
    """
    quantisation = (Quantize, Dequantize, RepeatBlocks, RoundToBytes, Unpack)
    engine.add_stage("lower")
    engine.add_pass("lower", partial(lower, keep=(*quantisation, *native)), "lower")
    engine.add_pass("lower", hoist_from_loops)
    add_optimisation(engine, "clean up")
    engine.add_stage("encode")
    add_optimisation(engine, "decode", decode=True)
    engine.add_pass("decode", requantize, "requantize")
    engine.add_pass("decode", partial(lower, keep=native), "lower")
