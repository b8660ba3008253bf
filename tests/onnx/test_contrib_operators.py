"""What else ONNX Runtime runs beyond the standard: operators of its own, and withdrawn ones."""

import numpy as np
import pytest
from onnx_models import floats
from onnx_runtime import MICROSOFT, assert_agrees, node_model

import tensorkiln as tk

IMAGE, ROWS = floats(2, 4, 7, 6), floats(5, 12)
BOXES = np.float32([[0, 0, 1, 1], [0.13, 0.31, 0.77, 0.9], [0.9, 0.2, 0.1, 1.4], [-0.3, 0, 0.6, 1]])
BATCH = np.int32([1, 0, 1, 0])
MASK = (floats(1, 1, 7, 6) > -0.5).astype(np.int32) * np.int32(np.arange(42).reshape(7, 6) > 0)


def single(op_type, inputs, attributes, domain=MICROSOFT, outputs=1):
    """Short integer inputs are stored, as exporters store them, unless they are given in a list."""
    arrays = {f"in{n}": x if x is None else np.asarray(x) for n, x in enumerate(inputs)}
    stored = [f"in{n}" for n, x in enumerate(inputs) if np.ndim(x) < 2 and type(x) is not list]
    return node_model(op_type, arrays, outputs, domain=domain, stored=stored, **attributes)


def first(case):
    return case if isinstance(case, str) else ""


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Affine", [ROWS], {"alpha": 2.0, "beta": -1.0}),
        ("Affine", [ROWS], {}),
        ("ParametricSoftplus", [ROWS * 50], {"alpha": 2.0, "beta": 0.7}),
        ("ScaledTanh", [ROWS], {"alpha": 2.0, "beta": 0.7}),
        ("ThresholdedRelu", [ROWS], {}),
        ("Scale", [ROWS], {"scale": 3.0}),
        ("ImageScaler", [IMAGE], {"scale": 0.5, "bias": [1.0, 2.0, 3.0, 4.0]}),
        ("Crop", [IMAGE], {"border": [1, 2, 0, 3]}),
        ("Crop", [IMAGE], {"border": [1, 2, 0, 0], "scale": [4, 3]}),
        ("DynamicSlice", [IMAGE, [1, -3], [99, -1]], {}),
        ("DynamicSlice", [IMAGE, np.int32([2]), np.int32([5]), np.int32([3])], {}),
        ("MeanVarianceNormalization", [IMAGE * 1e-7], {}),
        ("MeanVarianceNormalization", [IMAGE[0]], {"across_channels": 1}),
        ("MeanVarianceNormalization", [IMAGE], {"normalize_variance": 0}),
        ("MemcpyFromHost", [ROWS], {}),
        ("MemcpyToHost", [ROWS > 0], {}),
        ("Reshape", [IMAGE], {"shape": [0, -1, 3], "opset": 4}),
    ],
    ids=first,
)
def test_old_operators_of_the_default_domain(op_type, inputs, attributes):
    assert_agrees(*single(op_type, inputs, {"opset": 7} | attributes, ""), "reference")


CASES = [
    ("CDist", [ROWS, floats(9, 12)], {}),
    ("CDist", [np.float64(ROWS), np.float64(floats(9, 12))], {"metric": "euclidean"}),
    (
        "ConvTransposeWithDynamicPads",
        [IMAGE, floats(4, 3, 3, 3), [1, 0, 2, 1]],
        {"strides": [2, 2]},
    ),
    (
        "ConvTransposeWithDynamicPads",
        [IMAGE, floats(4, 3, 3, 3), np.int64([1, 1, 0, 1]), floats(6)],
        {"strides": [2, 3], "group": 2, "output_padding": [1, 0]},
    ),
    ("CropAndResize", [IMAGE, BOXES, BATCH, np.int32([4, 7])], {"extrapolation_value": 9.0}),
    ("CropAndResize", [IMAGE, BOXES, BATCH, np.int32([5, 3])], {"mode": "nearest"}),
    ("CropAndResize", [IMAGE, BOXES, BATCH, list(np.int32([1, 2]))], {}),
    ("ExpandDims", [ROWS, np.int32(-2)], {}),
    ("GatedAdd", [ROWS, floats(5, 12, seed=1), floats(5, 1)], {}),
    ("GatedRMSNorm", [ROWS, floats(4), floats(5, 12, seed=1)], {}),
    ("GatedRMSNorm", [ROWS, floats(1, 12), floats(5, 12, seed=1)], {"activation": "sigmoid"}),
    ("GatherND", [IMAGE, np.int32([[1, 3], [0, -1]])], {}),
    ("GridSample", [IMAGE, floats(2, 3, 5, 2)], {}),
    ("GridSample", [IMAGE, floats(2, 3, 5, 2)], {"mode": "bicubic", "padding_mode": "border"}),
    ("Inverse", [floats(2, 3, 4, 4) + np.eye(4, dtype=np.float32)[::-1] * 4], {}),
    ("Inverse", [np.float64([[0, 0, 2], [3, 0, 0], [1, 5, 0]])], {}),
    ("Inverse", [np.float32([[4]])], {}),
    ("MatMulInteger16", [np.int16(ROWS * 3000), np.int16(floats(12, 3) * 3000)], {}),
    ("MaxpoolWithMask", [IMAGE, MASK], {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}),
    ("MaxpoolWithMask", [IMAGE[:, :, 0], MASK[:, :, 0]], {"kernel_shape": [2], "strides": [2]}),
    ("Pad", [ROWS, np.int64([1, 0, -1, 2]), np.float32([7])], {}),
    ("Pad", [ROWS, np.int64([[1, 0, 2, 2]])], {"mode": "reflect"}),
    ("Range", [np.int32(2), np.int32(7)], {}),
    ("Range", [[5.0], [1.0], [-1.5]], {}),
    ("ScaledSiLU", [ROWS], {"alpha": 0.5}),
    ("ScaledSiLU", [ROWS, np.float16(3)], {"alpha": 0.5}),
    ("Trilu", [IMAGE], {}),
    ("Trilu", [IMAGE, np.int64(-1)], {"upper": 0}),
    ("UnfoldTensor", [IMAGE], {"size": 3, "step": 2, "dim": -2}),
    ("UnfoldTensor", [np.int64(ROWS * 9)], {"size": 5, "dim": 0}),
]
COMPOSED = ["ConvTransposeWithDynamicPads", "CropAndResize", "Inverse", "MaxpoolWithMask"]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=first)
def test_operators_of_onnx_runtime(op_type, inputs, attributes):
    assert_agrees(*single(op_type, inputs, attributes), "reference")


@pytest.mark.parametrize("op_type", [*COMPOSED, "MatMulInteger16", "UnfoldTensor"])
def test_they_compile_to_native_code(op_type):
    case = next(case for case in CASES if case[0] == op_type)
    assert not assert_agrees(*single(*case)).explain().fallbacks


def test_unique_keeps_the_order_of_first_appearance():
    source = single("Unique", [list(np.float32([2, 1, 1, 3, 2, 2]))], {}, outputs=3)
    assert_agrees(*source, "reference")


def test_each_image_has_its_own_mask():
    """ONNX Runtime reads only a part of such a mask."""
    x, mask = np.float32([[[1, 2, 3]], [[4, 5, 6]]]), np.int32([[[1, 1, 0]], [[1, 0, 0]]])
    source, feeds = single("MaxpoolWithMask", [x, mask], {"kernel_shape": [3]})
    assert tk.compile(source, "reference").run(feeds)["out0"].tolist() == [[[2]], [[4]]]


def test_a_singular_matrix_has_no_finite_inverse():
    source, feeds = single("Inverse", [np.ones((2, 2), np.float32)], {})
    assert not np.isfinite(tk.compile(source, "reference").run(feeds)["out0"]).any()


def test_a_dilated_window_does_not_count_what_overhangs_the_padding():
    windows = {"kernel_shape": [3, 2], "strides": [3, 3], "dilations": [2, 2], "pads": [1, 0, 1, 1]}
    source = node_model("AveragePool", {"x": IMAGE}, ceil_mode=1, count_include_pad=1, **windows)
    assert_agrees(*source, "reference")


@pytest.mark.parametrize(
    ("domain", "op_type", "inputs", "attributes", "message"),
    [
        ("", "Crop", [IMAGE], {"border": [1, 2]}, "cannot crop by a border of"),
        ("", "Crop", [IMAGE], {"border": [4, 0, 4, 0]}, "negative"),
        ("", "Crop", [IMAGE], {"border": [0, 5, 0, 0], "scale": [3, 3]}, "Crop"),
        ("", "ImageScaler", [IMAGE], {"bias": [1.0]}, "the bias must have shape"),
        ("", "Reshape", [IMAGE], {"opset": 1}, "'shape' is missing"),
        (MICROSOFT, "CDist", [ROWS, ROWS], {"metric": "cosine"}, "the metric cannot be 'cosine'"),
        (MICROSOFT, "CDist", [ROWS, ROWS.T], {}, "inner sizes differ"),
        (MICROSOFT, "ConvTransposeWithDynamicPads", [IMAGE, IMAGE, [1]], {}, "1 pads for 2 axes"),
        (MICROSOFT, "CropAndResize", [IMAGE, BOXES, BATCH + 1, BATCH[:2] + 1], {}, "out of range"),
        (MICROSOFT, "CropAndResize", [IMAGE, BOXES, BATCH, BATCH], {}, "the crop size must have"),
        (MICROSOFT, "Inverse", [ROWS], {}, "a 5 by 12 matrix is not square"),
        (MICROSOFT, "UnfoldTensor", [ROWS], {"size": 13}, "does not fit"),
        (MICROSOFT, "UnfoldTensor", [ROWS], {"size": 2, "step": 0}, "must be positive"),
    ],
    ids=first,
)
def test_what_does_not_fit_is_refused(domain, op_type, inputs, attributes, message):
    source, feeds = single(op_type, inputs, attributes, domain)
    with pytest.raises(tk.Error, match=message):
        tk.compile(source, "reference").run(feeds)
