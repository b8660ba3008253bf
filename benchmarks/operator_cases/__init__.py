"""The cases of `operators.py`. Each module here is a family, and lists its own as `CASES`.

    Case("Softmax<axis=1>(x)", x=floats("8", 1000))
    Case("y, i = TopK(x, k)", x=floats(8, 50257), k=[50])
    Case("t = MatMul(x, w) y = Relu(t)", x=floats(64, 768), w=stored(floats(768, 768)))

The text is in ONNX's syntax, and the values that no node reads are the outputs. A size in quotes is
free in the model. An operand that is no `Operand`, such as a list, is a constant; Python's floats
become float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx.parser

Size = int | str
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """An array that is drawn only when its case runs."""

    sizes: tuple[Size, ...]
    dtype: str
    draw: Callable[[np.random.Generator, Shape], np.ndarray]
    constant: bool = False

    def array(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(self.draw(rng, tuple(map(int, self.sizes)))).astype(self.dtype, order="C")

    def __str__(self) -> str:
        sizes = ",".join(f"{size}?" if isinstance(size, str) else str(size) for size in self.sizes)
        return f"{'' if self.dtype == 'float32' else self.dtype}[{sizes}]"


def floats(*sizes: Size, dtype: str = "float32", scale: float = 1) -> Operand:
    return Operand(sizes, dtype, lambda rng, shape: rng.standard_normal(shape, "f") * scale)


def uniform(*sizes: Size, low: float = 0, high: float = 1, dtype: str = "float32") -> Operand:
    return Operand(sizes, dtype, lambda rng, shape: rng.uniform(low, high, shape))


def integers(*sizes: Size, low: int = 0, high: int = 100, dtype: str = "int64") -> Operand:
    return Operand(sizes, dtype, lambda rng, shape: rng.integers(low, high, shape))


def flags(*sizes: Size, share: float = 0.5) -> Operand:
    return Operand(sizes, "bool", lambda rng, shape: rng.random(shape) < share)


def stored(operand: Operand) -> Operand:
    """As a weight of the model, and not an input."""
    return replace(operand, constant=True)


class Case:
    """A small model, most often of one node, and its inputs.

    Args:
        label: Stands for the text in the table.
        outputs: In place of the values that no node reads.
        tolerance: Of the largest error, over the output's largest magnitude. With None, as for
            random results, only types and shapes are compared.
    """

    def __init__(
        self,
        text: str,
        *,
        label: str = "",
        outputs: Sequence[str] = (),
        opset: int = 21,
        tolerance: float | None = 1e-4,
        **operands: Any,
    ) -> None:
        self.text = text if "=" in text.split("(")[0].split("<")[0] else f"y = {text}"
        self.opset, self.tolerance, self.operands = opset, tolerance, operands
        self.outputs = outputs
        shown = [
            str(operand) if isinstance(operand, Operand) else f"{name}={operand}"
            for name, operand in operands.items()
            if isinstance(operand, Operand) or np.size(operand) <= 8
        ]
        self.name = " ".join([label or text, *shown])

    def skeleton(self) -> onnx.ModelProto:
        """The nodes alone."""
        header = f'<ir_version: 10, opset_import: ["": {self.opset}, "com.microsoft": 1]>'
        return onnx.parser.parse_model(f"{header} case () => () {{{self.text}}}")

    def build(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        model, inputs, rng = self.skeleton(), {}, np.random.default_rng(0)
        graph = model.graph
        for name, operand in self.operands.items():
            array = operand.array(rng) if isinstance(operand, Operand) else _constant(operand)
            if isinstance(operand, Operand) and not operand.constant:
                inputs[name] = array
                sizes = [f"n{size}" if isinstance(size, str) else size for size in operand.sizes]
                element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, sizes))
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        read = {"", *(name for node in graph.node for name in node.input)}
        unread = [name for node in graph.node for name in node.output if name not in read]
        graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, self.outputs or unread))
        return model, inputs


def _constant(value: Any) -> np.ndarray:
    array = np.asarray(value)
    from_python = not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if from_python and array.dtype == float else array
