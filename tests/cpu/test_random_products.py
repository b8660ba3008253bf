"""Random ONNX products, quantised ones too: any type, and any axis free, on each kind of target."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native import assert_close, random

import tensorkiln as tk
from tensorkiln.formats.onnx.tensors import TYPE_CODES
from tensorkiln.tensor.dtypes import DType

FLOATS = [it for it in DType if it.is_float]
WIDE_INTEGERS = [it for it in DType if it.is_integer and it.bits >= 32]
BYTES = st.sampled_from([DType.uint8, DType.int8])
SIZES = st.sampled_from([1, 2, 3, 4, 7, 16, 19, 37])


class Model:
    """Independent nodes in one model, since one compile is cheaper than many."""

    def __init__(self, draw):
        self.draw, self.feeds, self.graph = draw, {}, onnx.GraphProto(name="products")

    def operand(self, array, may_be_constant=True):
        if may_be_constant and self.draw(st.booleans()):
            return self.constant(array)
        name = f"x{len(self.graph.input)}"
        shape = [self.draw(st.sampled_from([None, size])) for size in array.shape]
        code = TYPE_CODES[DType.of(array.dtype)]
        self.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
        self.feeds[name] = array
        return name

    def constant(self, array):
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, op_type, inputs, **attributes):
        name = f"y{len(self.graph.node)}"
        self.graph.node.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        self.graph.output.add(name=name)

    def product(self):
        draw = self.draw
        rows, depth, columns = (draw(SIZES) for _ in range(3))
        if draw(st.booleans()):
            batch = draw(st.sampled_from([(), (2,)]))
            shapes, kind, attributes = [(2, rows, depth), (*batch, depth, columns)], "MatMul", {}
        else:
            groups, taps = draw(st.sampled_from([1, 1, 3])), draw(st.sampled_from([1, 3]))
            shapes = [(2, groups * depth, rows), (groups * columns, depth, taps)]
            kind, attributes = "Conv", {"group": groups, "kernel_shape": [taps], "pads": [1, 1]}
        form = draw(st.sampled_from(["{}", "{}Integer", "{}Integer", "QLinear{}"]))
        self.node(form.format(kind), self._inputs(form, kind, shapes), **attributes)

    def _inputs(self, form, kind, shapes):
        draw = self.draw
        if form == "{}":
            dtypes = [draw(st.sampled_from(FLOATS + WIDE_INTEGERS * (kind == "MatMul")))] * 2
        else:
            dtypes = [draw(BYTES), draw(BYTES)]
        x, w = map(random, shapes, dtypes)
        w = w // 2 if w.dtype == np.int8 and draw(st.booleans()) else w  # seven bits
        x, w = self.operand(x, may_be_constant=False), self.operand(w)
        if form == "{}":
            return [x, w]
        x_zero, w_zero = (self.operand(random((), it)) for it in dtypes)
        if form == "{}Integer":
            return [x, w, *[x_zero, w_zero][: draw(st.integers(0, 2))]]
        scale, y_scale = self.constant(np.float32(0.125)), self.constant(np.float32(16))
        return [x, scale, x_zero, w, scale, w_zero, y_scale, x_zero]


@pytest.mark.parametrize("cpu", ["", "haswell", "sandybridge", "x86-64"], indirect=True)
@settings(max_examples=5)
@given(st.data())
def test_products_match_the_reference(cpu, data):
    made = Model(data.draw)
    for _ in range(8):
        made.product()
    model = onnx.helper.make_model(made.graph, opset_imports=[onnx.helper.make_opsetid("", 22)])
    got, expected = (tk.compile(model, it).run(made.feeds).values() for it in ("cpu", "reference"))
    assert_close(got, expected)
