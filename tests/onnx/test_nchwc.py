"""Models that ONNX Runtime has saved fully optimised, with their channels in blocks."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import floats, model, result
from onnx_runtime import assert_agrees, assert_same, node_model, onnxruntime, oracle

import tensorkiln as tk
from tensorkiln.formats.onnx.channel_blocks import LOCAL_BLOCK
from tensorkiln.formats.onnx.registry import NCHWC

NETWORK = """(float[n, 3, h, w] x) => (y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, stem, bias) b = Relu (a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (b)
    d = Conv <group = 32, pads = [1, 1, 1, 1]> (c, depthwise) e = Sigmoid (d) f = Mul (d, e)
    g = Conv <group = 2> (f, grouped) s = Add (g, c) i = HardSwish (s)
    j = GlobalAveragePool (i) k = Add (i, j) l = GlobalMaxPool (k) m = Mul (k, l)
    o = Concat <axis = 1> (m, f) p = AveragePool <kernel_shape = [2, 2]> (o)
    q = Resize <mode = "linear"> (p, "", twice) r = Conv (q, narrow)
    t = Tanh (r) y = Transpose <perm = [0, 2, 3, 1]> (t)
}"""
WEIGHTS = {
    "stem": floats(32, 3, 3, 3) / 5,
    "bias": floats(32),
    "depthwise": floats(32, 1, 3, 3) / 3,
    "grouped": floats(32, 16, 1, 1) / 4,
    "twice": np.float32([1, 1, 2, 2]),
    "narrow": floats(32, 64, 1, 1) / 100,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path_factory.mktemp("nchwc") / "saved.onnx")
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    onnxruntime.InferenceSession(model(NETWORK, **WEIGHTS).SerializeToString(), options)
    source = onnx.load(options.optimized_model_filepath)
    if all(node.domain != NCHWC for node in source.graph.node):
        pytest.skip("ONNX Runtime does not block channels on this processor")
    return source


@pytest.mark.filterwarnings("error")
def test_a_saved_network_agrees_and_reorders_nothing(saved):
    program = assert_agrees(saved, {"x": floats(2, 3, 9, 12)})
    plain = tk.compile(model(NETWORK, **WEIGHTS))
    assert len(program.explain().steps) == len(plain.explain().steps)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("ReorderInput", {}),
        ("ReorderInput", {"channels_last": 1}),
        ("ReorderOutput", {"channels": 29}),
        ("ReorderOutput", {"channels": 32, "channels_last": 1}),
        ("MaxPool", {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 0, 0, 1]}),
        ("AveragePool", {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER"}),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        ("AveragePool", {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("GlobalMaxPool", {}),
        ("GlobalAveragePool", {}),
        ("Upsample", {"scales": [1, 1, 2, 3]}),
        *(
            ("Upsample", {"scales": [1, 1, 2, 3], "mode": "linear", **transformation})
            for transformation in (
                {},
                {"coordinate_transformation_mode": "align_corners"},
                {"coordinate_transformation_mode": "half_pixel"},
            )
        ),
    ],
)
def test_each_operator_has_the_layout_of_onnx_runtime(op_type, attributes):
    source = node_model(op_type, {"x": floats(2, 32, 5, 12)}, domain=NCHWC, **attributes)
    assert_agrees(*source, "reference")


def blocked_conv(w, block):
    """A convolution, as a machine with this block size saves it."""
    filters, depth, *taps = w.shape
    inner = block if depth >= block else 1
    padded = np.pad(w, [(0, -filters % block), (0, -depth % inner), (0, 0), (0, 0)])
    tiles = padded.reshape(-1, block, padded.shape[1] // inner, inner, *taps)
    stored = tiles.transpose(0, 2, 4, 5, 3, 1).reshape(padded.shape)
    text = f"""(float[n, {depth}, h, w] x) => (y) {{
        a = {f"{NCHWC}.ReorderInput" if inner > 1 else "Identity"} (x) b = {NCHWC}.Conv (a, filters)
        y = {NCHWC}.ReorderOutput <channels = {filters}> (b)
    }}"""
    source = model(text, filters=stored)
    source.opset_import.append(helper.make_opsetid(NCHWC, 1))
    return source


def assert_convolves(source, w):
    inputs = {"x": floats(1, w.shape[1], 4, 5), "w": w}
    (expected,) = oracle(node_model("Conv", inputs)[0]).run(None, inputs)
    assert_same(result(tk.compile(source, "reference", cache=False), x=inputs["x"]), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("shape", [(24, 32), (3, 16), (32, 8)], ids=str)
def test_the_block_size_is_inferred_from_padding(shape, block):
    w = floats(*shape, 2, 3)
    assert_convolves(blocked_conv(w, block), w)


def test_the_local_block_size_is_assumed_with_a_notice_if_nothing_shows_it():
    w = floats(32, 16, 2, 3)
    with pytest.warns(tk.Notice, match=f"Blocks of {LOCAL_BLOCK} channels are assumed"):
        assert_convolves(blocked_conv(w, LOCAL_BLOCK), w)


def test_channels_that_are_not_whole_blocks_are_refused():
    with pytest.raises(tk.FormatError, match="fit neither blocks of 8 nor blocks of 16"):
        tk.load(blocked_conv(floats(12, 4, 1, 1), 4))
    source, feeds = node_model("GlobalMaxPool", {"x": floats(1, 20, 2, 2)}, domain=NCHWC)
    with pytest.raises(tk.ShapeError, match="channels leave 4 over"):
        tk.compile(source, "reference").run(feeds)
