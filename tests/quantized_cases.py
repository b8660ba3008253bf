"""One node of each quantised operator in each of its forms, with the result worked out in NumPy."""

from dataclasses import dataclass, field
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

MICROSOFT = "com.microsoft"
BYTES = (np.uint8, np.int8)
NIBBLES = (ml_dtypes.uint4, ml_dtypes.int4)


@dataclass
class Case:
    """`inputs` are in the node's order, and None where absent. All but `fed` are stored."""

    op_type: str
    inputs: dict
    expected: np.ndarray
    attributes: dict = field(default_factory=dict)
    domain: str = MICROSOFT
    fed: str = "x"
    tolerance: float = 1e-5  # for floats, as a share of the largest

    @property
    def feeds(self):
        return {self.fed: self.inputs[self.fed]} if self.fed else {}

    def model(self):
        names = [name if x is not None else "" for name, x in self.inputs.items()]
        while not names[-1]:
            names.pop()
        node = helper.make_node(
            self.op_type, names, ["y"], "layer", domain=self.domain, **self.attributes
        )
        graph = helper.make_graph([node], "case", [], [onnx.ValueInfoProto(name="y")])
        for name in filter(None, names):
            tensor = onnx.numpy_helper.from_array(np.asarray(self.inputs[name]), name)
            if name == self.fed:
                graph.input.append(
                    helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                )
            else:
                graph.initializer.append(tensor)
        opsets = [helper.make_opsetid("", 25), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def check(self, got):
        expected = np.asarray(self.expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        errors = abs(got.astype(float) - expected.astype(float))
        if got.dtype.kind == "f":
            tolerance = max(self.tolerance, np.finfo(got.dtype).eps)
            assert errors.max() <= tolerance * abs(expected).max()
        elif got.dtype == np.int32:
            assert not errors.any()
        else:  # a number that is all but halfway between two codes may get either
            assert errors.max() <= 1
            assert errors.mean() <= 0.02


class Data:
    """Seeded operands."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def floats(self, *shape, dtype=np.float32):
        return self.random.standard_normal(shape).astype(dtype)

    def codes(self, dtype, *shape):
        limits = ml_dtypes.iinfo(dtype)
        return np.asarray(self.random.integers(limits.min, limits.max + 1, shape)).astype(dtype)

    def scales(self, *shape, about=0.02, dtype=np.float32):
        return np.asarray(self.random.uniform(about / 2, about * 2, shape), dtype)

    def zeros(self, dtype, *shape):
        """Near the middle of the range, so that few results saturate."""
        middle = 128 if dtype is np.uint8 else 0
        return np.asarray(middle + self.random.integers(-20, 20, shape), dtype)

    def parameters(self, name, dtype, *shape, about=0.02):
        scale, zero = self.scales(*shape, about=about), self.zeros(dtype, *shape)
        return {f"{name}_scale": scale, f"{name}_zero": zero}

    def tensor(self, name, dtype, *shape, each=()):
        return {name: self.codes(dtype, *shape), **self.parameters(name, dtype, *each)}


def numbers(codes, scale=1, zero=None):
    return (codes.astype(float) - (0 if zero is None else zero.astype(float))) * scale


def codes_of(x, scale, zero):
    limits = ml_dtypes.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero.astype(int), limits.min, limits.max).astype(zero.dtype)


def dynamically_rounded(x):
    low, high = min(x.min(), 0), max(x.max(), 0)
    scale = np.float32(high - low) / 255 if high > low else 1
    zero = np.rint(-low / scale).astype(np.uint8)
    return numbers(codes_of(x, scale, zero), scale, zero)


def by_the_standard(op_type, *inputs, **attributes):
    names = [f"x{port}" for port in range(len(inputs))]
    node = helper.make_node(op_type, names, ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, dict(zip(names, inputs, strict=True)))[0]


def repeated(parameter, block, shape, axis):
    return np.repeat(parameter, block, axis).take(range(shape[axis]), axis)


def unpacked(data, bits):
    """Each byte's codes, from its low end."""
    codes = data[..., None] >> np.arange(0, 8, bits) & 2**bits - 1
    return codes.reshape(*data.shape[:-1], -1)


def conversions(data):
    shape = (3, 5, 21)
    forms = {
        "tensor": ((), {}, lambda it: it),
        "vector of one": ((1,), {}, lambda it: it),
        "axis": ((5,), {}, lambda it: it[:, None]),
        "last axis": ((21,), {"axis": -1}, lambda it: it),
        "blocks": ((3, 5, 3), {"axis": 2, "block_size": 8}, lambda it: repeated(it, 8, shape, 2)),
        "row blocks": ((3, 3, 21), {"block_size": 2}, lambda it: repeated(it, 2, shape, 1)),
    }
    dtypes = (*BYTES, np.int16, np.uint16, *NIBBLES, ml_dtypes.uint2, ml_dtypes.int2)
    for (each, attributes, spread), dtype in product(forms.values(), dtypes):
        scale, zero = data.scales(*each), data.codes(dtype, *each)
        x, codes = data.floats(*shape), data.codes(dtype, *shape)
        is_whole = np.dtype(dtype).kind in "iu"
        for domain in ["", MICROSOFT] if dtype in BYTES and len(each) < 2 else [""]:
            inputs = {"x": codes, "x_scale": scale, "x_zero": zero}
            y = numbers(codes, spread(scale), spread(zero)).astype(np.float32)
            yield Case("DequantizeLinear", inputs, y, attributes, domain, "x" if is_whole else "")
            if is_whole:
                y = codes_of(x, spread(scale), spread(zero))
                yield Case("QuantizeLinear", inputs | {"x": x}, y, attributes, domain)
    codes, scale = data.codes(np.int8, 4, 32), data.scales(4, 2, dtype=np.float16)
    y = numbers(codes, scale.repeat(16, 1)).astype(np.float16)
    yield Case("DequantizeLinear", {"x": codes, "x_scale": scale}, y, {"block_size": 16}, "")


def matrix_products(data):
    for left, right, each in product(BYTES, BYTES, [(), (19,)]):
        a, b = data.tensor("x", left, 2, 7, 33), data.tensor("w", right, 33, 19, each=each)
        (x, x_scale, x_zero), (w, w_scale, w_zero) = a.values(), b.values()
        zeros, output = {"x_zero": x_zero, "w_zero": w_zero}, data.parameters("y", left, about=0.3)
        sums, bias = numbers(x, 1, x_zero) @ numbers(w, 1, w_zero), data.floats(19)
        y = sums * x_scale * w_scale
        yield Case("MatMulInteger", {"x": x, "w": w, **zeros}, sums.astype(np.int32), domain="")
        yield Case("QLinearMatMul", a | b | output, codes_of(y, *output.values()), domain="")
        inputs = {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, **zeros, "bias": bias}
        yield Case("MatMulIntegerToFloat", inputs, (y + bias).astype(np.float32))
    for right, each, is_full in product(BYTES, [(), (19,)], [False, True]):
        x, b = data.floats(2, 7, 33), data.tensor("w", right, 33, 19, each=each)
        b, bias = (b, data.floats(19)) if is_full else (b | {"w_zero": None}, None)
        y = dynamically_rounded(x) @ numbers(*b.values()) + (bias if is_full else 0)
        yield Case("DynamicQuantizeMatMul", {"x": x, **b, "bias": bias}, y.astype(np.float32))


def general_products(data):
    for dtype, each, (transA, transB, alpha, bias_shape) in product(
        BYTES, [(), (19,)], [(0, 0, 1.0, (19,)), (0, 1, 0.5, (7, 1)), (1, 1, 2.0, None)]
    ):
        a, b = data.tensor("x", dtype, 7, 33), data.tensor("w", np.int8, 33, 19, each=each)
        bias = bias_shape and data.random.integers(-9000, 9000, bias_shape, np.int32)
        y = numbers(*a.values()) @ numbers(*b.values())
        y = alpha * (y + (0 if bias is None else bias * a["x_scale"] * b["w_scale"]))
        a["x"], b["w"] = a["x"].T if transA else a["x"], b["w"].T if transB else b["w"]
        inputs, output = a | b | {"bias": bias}, data.parameters("y", dtype, about=0.3)
        attributes = {"transA": transA, "transB": transB, "alpha": alpha}
        yield Case("QGemm", inputs, y.astype(np.float32), attributes)
        yield Case("QGemm", inputs | output, codes_of(y, *output.values()), attributes)


def convolutions(data):
    forms = [
        ((2, 4, 7, 6), (6, 4, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 7, 6), (6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER"}),
        ((2, 4, 13), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [2, 2]}),
    ]
    for (shape, filters, attributes), dtype, each in product(forms, BYTES, [(), (6,)]):
        a, b = data.tensor("x", dtype, *shape), data.tensor("w", np.int8, *filters, each=each)
        (x, x_scale, x_zero), (w, w_scale, w_zero) = a.values(), b.values()
        spatial = [1] * (len(shape) - 2)
        centred = numbers(x, 1, x_zero), numbers(w, 1, w_zero.reshape(-1, 1, *spatial))
        sums = by_the_standard("Conv", *centred, **attributes)
        inputs = {"x": x, "w": w, "x_zero": x_zero, "w_zero": w_zero}
        yield Case("ConvInteger", inputs, sums.astype(np.int32), attributes, "")
        bias = data.random.integers(-9000, 9000, 6, np.int32)
        output = data.parameters("y", dtype, about=0.3)
        y = (sums + bias.reshape(-1, *spatial)) * x_scale * w_scale.reshape(-1, *spatial)
        inputs, y = a | b | output | {"bias": bias}, codes_of(y, *output.values())
        yield Case("QLinearConv", inputs, y, attributes, "")
        yield channels_last(Case("QLinearConv", inputs, y, attributes))


def channels_last(case):
    x, y = (np.moveaxis(it, 1, -1) for it in (case.inputs["x"], case.expected))
    return Case(case.op_type, case.inputs | {"x": x}, y, case.attributes | {"channels_last": 1})


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def unary_operators(data):
    def pooled(**attributes):
        return "AveragePool", attributes, lambda x: by_the_standard("AveragePool", x, **attributes)

    overhanging = {
        "kernel_shape": [1, 4],
        "strides": [1, 4],
        "ceil_mode": 1,
        "count_include_pad": 1,
    }
    forms = [
        ("Sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
        ("LeakyRelu", {"alpha": 0.3}, lambda x: np.maximum(x, 0.3 * x)),
        ("LeakyRelu", {}, lambda x: np.maximum(x, 0.01 * x)),
        ("Softmax", {"opset": 13}, lambda x: softmax(x, -1)),
        ("Softmax", {"opset": 13, "axis": 1}, lambda x: softmax(x, 1)),
        ("Softmax", {"opset": 11, "axis": 2}, lambda x: softmax(x, (2, 3))),
        ("ReduceMean", {"axes": [1, -1], "keepdims": 0}, lambda x: x.mean((1, -1))),
        ("GlobalAveragePool", {}, lambda x: x.mean((2, 3), keepdims=True)),
        pooled(kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        pooled(kernel_shape=[3, 2], pads=[1, 0, 1, 1], count_include_pad=1),
        pooled(kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
        pooled(kernel_shape=[2, 2], auto_pad="SAME_LOWER"),
        ("AveragePool", overhanging, lambda x: np.add.reduceat(x, [0, 4], -1) / 4),
    ]
    for (name, attributes, function), dtype in product(forms, BYTES):
        x, output = data.tensor("x", dtype, 2, 5, 7, 6), data.parameters("y", dtype, about=0.01)
        if name == "Softmax":
            output = {"y_scale": np.float32(1 / 256), "y_zero": dtype(np.iinfo(dtype).min)}
        y = codes_of(function(numbers(*x.values())), *output.values())
        yield (case := Case(f"QLinear{name}", x | output, y, attributes))
        if name.endswith("Pool"):
            yield channels_last(case)
    x, attributes = data.codes(np.uint8, 2, 7, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2]}
    y = by_the_standard("MaxPool", np.moveaxis(x, -1, 1).astype(float), **attributes)
    yield Case("NhwcMaxPool", {"x": x}, np.moveaxis(y, 1, -1).astype(np.uint8), attributes)


def binary_operators(data):
    for dtype in BYTES:
        a, b = data.tensor("x", dtype, 3, 5, 19), data.tensor("w", dtype, 5, 1)
        output, condition = data.parameters("y", dtype, about=0.04), data.floats(3, 1, 19) > 0
        x, w = numbers(*a.values()), numbers(*b.values())
        yield Case("QLinearAdd", a | b | output, codes_of(x + w, *output.values()))
        yield Case("QLinearMul", a | b | output, codes_of(x * w, *output.values()))
        y = codes_of(np.where(condition, x, w), *output.values())
        yield Case("QLinearWhere", {"condition": condition} | a | b | output, y)
        y = numbers(a["x"], a["x_scale"]) + numbers(b["w"], b["w_scale"])
        inputs = a | b | output | dict.fromkeys(["x_zero", "w_zero", "y_zero"])
        yield Case("QLinearAdd", inputs, codes_of(y, output["y_scale"], dtype(0)))
        b = data.tensor("w", dtype, 3, 2, 19)
        y = codes_of(np.concatenate([x, numbers(*b.values())], 1), *output.values())
        yield Case("QLinearConcat", output | a | b, y, {"axis": -2})


def n_bit_product(data, bits, depth, block, zeros=None, groups=None, dtype=np.float32, level=0):
    """Where the blocks are ragged the parameters are flat, and there is a bias."""
    blocks, is_ragged = -(-depth // block), depth % block > 0
    x, w = data.floats(2, 3, depth, dtype=dtype), data.codes(np.uint8, 9, blocks, block * bits // 8)
    scale, zero, stored = (
        data.scales(9, blocks, dtype=dtype),
        np.full((9, blocks), 2**bits / 2),
        None,
    )
    if zeros == "packed":
        stored = data.codes(np.uint8, 9, -(-blocks * bits // 8))
        zero = unpacked(stored, bits)
    elif zeros == "float":
        zero = stored = (zero + data.floats(9, blocks)).astype(dtype)
    chosen = np.arange(depth) // block if groups is None else groups
    weights = numbers(
        unpacked(w.reshape(9, -1), bits)[:, :depth], scale[:, chosen], zero[:, chosen]
    )
    rounded = x.astype(np.float32)
    for start in range(0, depth, min(block, 128)) if level == 4 else ():
        part = rounded[..., start : start + min(block, 128)]
        peak = abs(part).max(-1, keepdims=True)
        part[:] = np.rint(part * (127 / peak)) * (peak / 127)
    bias = data.floats(9, dtype=dtype) if is_ragged else None
    if is_ragged:
        scale, stored = scale.ravel(), zeros and stored.ravel()
    inputs = {"x": x, "w": w, "w_scale": scale, "w_zero": stored, "g_idx": groups, "bias": bias}
    attributes = {"K": depth, "N": 9, "bits": bits, "block_size": block, "accuracy_level": level}
    y = rounded @ weights.T + (bias if is_ragged else 0)
    return Case("MatMulNBits", inputs, y.astype(dtype), attributes)


def n_bit_products(data):
    for bits, (depth, block), zeros in product(
        [2, 4, 8], [(96, 32), (75, 16)], [None, "packed", "float"]
    ):
        yield n_bit_product(data, bits, depth, block, zeros)
    for depth, block in (96, 32), (75, 16), (512, 256):
        yield n_bit_product(data, 4, depth, block, level=4)
        yield n_bit_product(data, 4, depth, block, "packed", dtype=np.float16)
    for depth, zeros in product([64, 75], [None, "packed"]):
        in_order = np.arange(depth, dtype=np.int32) // 16
        for groups in (
            in_order,
            data.random.permutation(in_order),
            data.random.choice(in_order, depth),
        ):
            yield n_bit_product(data, 4, depth, 16, zeros, groups)
    case = n_bit_product(data, 4, 75, 16)
    absent = {"w": np.zeros((0, 5, 8), np.uint8), "w_scale": np.zeros(0, np.float32)}
    y = np.broadcast_to(case.inputs["bias"], case.expected.shape)
    yield Case("MatMulNBits", case.inputs | absent, y, case.attributes)


FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
NF4 = np.array(
    [
        *(-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1),
    ]
)


def codebook_products(data):
    for (kind, codebook), depth, transB in product(enumerate([FP4, NF4]), [64, 37], [1, 0]):
        count, x = 9 * depth, data.floats(2, 3, depth if transB else 9)
        w, scale = data.codes(np.uint8, -(-count // 2)), data.scales(-(-count // 32))
        codes = np.stack([w >> 4, w & 15], 1).ravel()[:count]
        weights = (codebook[codes] * scale.repeat(32)[:count]).reshape(9, depth)
        y = (x @ (weights.T if transB else weights)).astype(np.float32)
        attributes = {"K": depth, "N": 9, "block_size": 32, "quant_type": kind, "transB": transB}
        yield Case("MatMulBnb4", {"x": x, "w": w, "w_scale": scale}, y, attributes)


def gathers(data):
    def case(w, scale, zero, table, gather_axis=0, **attributes):
        indices = np.array([[0, 4, -1], [2, 2, -5]], np.int64 if zero is None else np.int32)
        y = table.take(indices, gather_axis).astype(scale.dtype)
        inputs = {"w": w, "x": indices, "w_scale": scale, "w_zero": zero}
        attributes |= {"block_size": 16, "gather_axis": gather_axis}
        return Case("GatherBlockQuantized", inputs, y, attributes)

    for bits, has_zeros, dtype in product([2, 4, 8], [False, True], [np.float32, np.float16]):
        w, scale = data.codes(np.uint8, 5, 40 * bits // 8), data.scales(5, 3, dtype=dtype)
        stored = data.codes(np.uint8, 5, -(-3 * bits // 8)) if has_zeros else None
        zero = unpacked(stored, bits) if has_zeros else np.full((5, 3), 2**bits / 2)
        table = numbers(unpacked(w, bits), *(repeated(it, 16, (5, 40), 1) for it in (scale, zero)))
        yield case(w, scale, stored, table, bits=bits)
    for dtype, has_zeros, (shape, each, axis, gather_axis) in product(
        NIBBLES, [False, True], [((5, 40), (5, 3), -1, 0), ((19, 5, 3), (2, 5, 3), 0, 1)]
    ):
        w, scale = data.codes(dtype, *shape), data.scales(*each)
        zero = data.codes(dtype, *each) if has_zeros else None
        spread = (repeated(it, 16, shape, axis) for it in (scale, zero) if it is not None)
        yield case(w, scale, zero, numbers(w, *spread), gather_axis, quantize_axis=axis)


def lstm(x, w, r, bias, h, c):
    outputs = []
    for projection in dynamically_rounded(x) @ w + sum(np.split(bias, 2)):
        *gates, candidate = np.split(projection + dynamically_rounded(h) @ r, 4, -1)
        input_gate, output_gate, forget_gate = 1 / (1 + np.exp(-np.array(gates)))
        c = forget_gate * c + input_gate * np.tanh(candidate)
        outputs.append(h := output_gate * np.tanh(c))
    return np.array(outputs, np.float32)


def recurrences(data):
    directions = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    for (direction, orders), (dtype, each) in product(
        directions.items(), [(np.uint8, ()), (np.int8, (24,))]
    ):
        count, x = len(orders), data.floats(4, 3, 11)
        w, r = data.codes(dtype, count, 11, 24), data.codes(dtype, count, 6, 24)
        bias, h, c = data.floats(count, 48), data.floats(count, 3, 6), data.floats(count, 3, 6)
        for_w, for_r = (data.parameters(name, dtype, count, *each, about=0.004) for name in "wr")
        runs = []
        for n, order in enumerate(orders):
            weights = numbers(w[n], *(it[n] for it in for_w.values()))
            recurrence = numbers(r[n], *(it[n] for it in for_r.values()))
            runs.append(lstm(x[::order], weights, recurrence, bias[n], h[n], c[n])[::order])
        inputs = {"x": x, "w": w, "r": r, "b": bias, "lengths": None, "h": h, "c": c, "p": None}
        attributes = {"direction": direction, "hidden_size": 6}
        yield Case("DynamicQuantizeLSTM", inputs | for_w | for_r, np.stack(runs, 1), attributes)


@cache
def cases_by_operator():
    families = (
        *(conversions, matrix_products, general_products, convolutions, unary_operators),
        *(binary_operators, n_bit_products, codebook_products, gathers, recurrences),
    )
    found = {}
    for family in families:
        for case in family(Data()):
            found.setdefault(case.op_type, []).append(case)
    return found
