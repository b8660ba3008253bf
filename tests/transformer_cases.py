"""Nodes of ONNX Runtime's transformer operators, for tests to vary and to compare."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from onnx import TensorProto
from onnx_runtime import MICROSOFT, assert_agrees, node_model

import tensorkiln as tk


def normal(name, *shape):
    """Floats that are seeded by a name."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def codes(name, dtype, *shape, high=256):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return rng.integers(0, high, shape).astype(dtype)


def ints(numbers):
    return np.array(numbers, np.int32)


@dataclass(frozen=True)
class Node:
    """`inputs` names all of the operator's inputs in order, with None for those left out."""

    op_type: str
    inputs: dict
    outputs: int = 1
    attributes: dict = field(default_factory=dict)
    stored: tuple = ()

    def but(self, outputs=None, stored=None, **changes):
        """With other inputs or attributes."""
        inputs = {name: changes.pop(name, x) for name, x in self.inputs.items()}
        stored = self.stored if stored is None else stored
        return Node(
            self.op_type, inputs, outputs or self.outputs, self.attributes | changes, stored
        )

    def halved(self, *but):
        narrow = {
            name: x.astype(np.float16)
            for name, x in self.inputs.items()
            if x is not None and x.dtype == np.float32 and name not in but
        }
        return replace(self, inputs=self.inputs | narrow)

    def model(self):
        options = {"domain": MICROSOFT, "stored": self.stored, **self.attributes}
        source, feeds = node_model(self.op_type, self.inputs, self.outputs, **options)
        if "MultiHead" in self.op_type:  # ONNX Runtime cannot infer the type of the scores
            for info in source.graph.output[3:]:
                info.type.tensor_type.elem_type = TensorProto.FLOAT
        return source, feeds

    def agrees(self, backend="reference", tolerance=2e-5):
        return assert_agrees(*self.model(), backend, tolerance)

    def run(self):
        source, feeds = self.model()
        return list(tk.compile(source, "reference", cache=False).run(feeds).values())

    def is_refused(self, message):
        with pytest.raises(tk.Error, match=message):
            self.run()


def cases(table):
    """Parametrises `node` by the nodes of a dict, whose keys name them."""
    return pytest.mark.parametrize("node", table.values(), ids=list(table))
