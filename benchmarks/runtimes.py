"""Each runtime, set up for its lowest latency. The peers' usage reports are turned off."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Inputs = dict[str, np.ndarray]
Run = Callable[[], list[np.ndarray]]


def tensorkiln(model: Path, inputs: Inputs, threads: int, precision: str) -> Run:
    """Sizes are left free."""
    import tensorkiln as tk

    program = tk.compile(model, threads=threads, precision=precision)
    return lambda: list(program.run(inputs).values())


def onnxruntime(model: Path, inputs: Inputs, threads: int, precision: str) -> Run:
    """It has no bf16 on x86-64. Pinning its sizes gains nothing."""
    session = onnxruntime_session(str(model), threads)
    return lambda: list(session.run(None, inputs))


def openvino(model: Path, inputs: Inputs, threads: int, precision: str) -> Run:
    """Sizes are pinned. It cannot quantise as it compiles, so "int8" means float32."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    core, element = ov.Core(), "bf16" if precision == "bf16" else "f32"
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": element,
        "KV_CACHE_PRECISION": element,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True).to_tuple())


RUNTIMES = {runtime.__name__: runtime for runtime in (tensorkiln, onnxruntime, openvino)}


def expected_outputs(model: Path, inputs: Inputs) -> list[np.ndarray]:
    """Those of ONNX Runtime with no optimisation."""
    return list(onnxruntime_session(str(model), 0, "ORT_DISABLE_ALL").run(None, inputs))


def onnxruntime_session(
    model: str | bytes, threads: int, optimisation: str = "ORT_ENABLE_ALL"
) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, optimisation)
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
