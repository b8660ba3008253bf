"""Quantised and half-precision forms of a float32 model, made by ONNX Runtime's own tools."""

from __future__ import annotations

import os
from pathlib import Path
from types import SimpleNamespace

import onnx
from onnx_files import Inputs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def static_int8(form: str, model: onnx.ModelProto, inputs: Inputs, path: Path) -> None:
    """Calibrated on the inputs. Weights get 7 bits, or the peers' sums saturate on AVX2."""
    from onnxruntime import quantization

    examples = iter([inputs])
    del model.graph.value_info[:]  # the quantiser infers other shapes than the exporter noted
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(examples, None)),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def four_bits(model: onnx.ModelProto, inputs: Inputs, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def float16(model: onnx.ModelProto, inputs: Inputs, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel(convert_float_to_float16(model, keep_io_types=True)).save_model_to_file(str(path))
