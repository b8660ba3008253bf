"""ai.onnx.ml's linear models, support vector machines and preparation of features."""

import math

import numpy as np
import pytest
from onnx.numpy_helper import from_array
from onnx_runtime import ML, assert_agrees, node_model

import tensorkiln as tk

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = {
    "linear": ("LINEAR", [0.0, 0, 0]),
    "cubic": ("POLY", [0.3, 0.5, 3]),
    "root": ("POLY", [0.01, 2, 1.5]),
    "radial": ("RBF", [0.2, 0, 0]),
    "sigmoid": ("SIGMOID", [0.2, -0.3, 0]),
}
NAN = math.nan


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def listed(count, seed=1):
    return normal(count, seed=seed).tolist()


def floats(values):
    return np.array(values, np.float32)


def strings(values):
    return np.array(values, object)


def model(op_type, *inputs, **attributes):
    named = {f"x{n}": x for n, x in enumerate(inputs)}
    return node_model(op_type, named, 1 + op_type.endswith("Classifier"), domain=ML, **attributes)


def agrees(op_type, *inputs, backend="reference", **attributes):
    return assert_agrees(*model(op_type, *inputs, **attributes), backend)


def run(op_type, *inputs, backend="reference", **attributes):
    source, feeds = model(op_type, *inputs, **attributes)
    return list(tk.compile(source, backend, cache=False).run(feeds).values())


def machine(counts, features=4, kernel="radial", probabilities=False, **others):
    classes, pairs = len(counts), math.comb(len(counts), 2)
    platt = {"prob_a": (normal(pairs) - 2).tolist(), "prob_b": listed(pairs, 5)}
    return {
        "kernel_type": KERNELS[kernel][0],
        "kernel_params": KERNELS[kernel][1],
        "vectors_per_class": counts,
        "support_vectors": listed(sum(counts) * features),
        "coefficients": listed(sum(counts) * (classes - 1), 2),
        "rho": listed(pairs, 3),
        "classlabels_ints": list(range(10, 10 + classes)),
        **(platt if probabilities else {}),
        **others,
    }


# Features


@pytest.mark.parametrize("x", [normal(5), normal(3, 5), normal(2, 3, 5), strings([list("abcde")])])
@pytest.mark.parametrize("indices", [2, [4, 0], [[1, 1], [3, 0]]])
def test_array_feature_extractor(x, indices):
    agrees("ArrayFeatureExtractor", x, indices)


def test_feature_vectorizer_cuts_and_pads():
    agrees(
        "FeatureVectorizer", normal(3, 4), normal(3, 2, 2), normal(3, 1), inputdimensions=[2, 4, 3]
    )
    agrees("FeatureVectorizer", np.arange(3), np.arange(2), inputdimensions=[3, 3])


def test_binarizer():
    agrees("Binarizer", floats([[-1, 0.5, 0.75]]), threshold=0.5)
    np.testing.assert_array_equal(run("Binarizer", [-1, 0, 1], threshold=-0.5), [[0, 1, 1]])


@pytest.mark.parametrize("replaced", [NAN, 2.0])
@pytest.mark.parametrize("values", [[7.0], [7.0, 8.0, 9.0]])
def test_imputer(replaced, values):
    x = floats([[NAN, 2, 1], [2, NAN, NAN]])
    agrees("Imputer", x, replaced_value_float=replaced, imputed_value_floats=values)
    agrees("Imputer", [2, 3, 2], replaced_value_int64=2, imputed_value_int64s=[*map(int, values)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("count", [1, 4])
def test_scaler(dtype, count):
    for x in normal(3, 4), normal(4):
        agrees("Scaler", (9 * x).astype(dtype), offset=listed(count), scale=listed(count, 2))


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    agrees("Normalizer", floats([[3, -4], [-1, -2], [0, -3], [0, 0], [NAN, 2]]), norm=norm)
    agrees("Normalizer", [3, -4], norm=norm)


# Categories

KEYS = {
    "few": np.array([2**40, -3, 2**40]),
    "dense": np.arange(50) * 3 - 20,
    "sparse": np.append(np.arange(-40, 41) ** 9, [-(2**63), 2**63 - 1]),
    "lowest": np.array([-(2**63), 2 - 2**63]),
    "int32": np.array([5, 2**31 - 1, -(2**31), 9, 7, 5], np.int32),
    "few floats": floats([NAN, 0, 1.5]),
    "floats": floats([*listed(37), NAN, -math.inf, 0, NAN]),
    "doubles": np.array([1, 1 + 1e-12, NAN, 4, 5, 6, 7]),
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_every_way_of_looking_up(keys, backend):
    keys = KEYS[keys]
    x, values = np.stack([keys, keys + 1, keys - 1, -keys]), np.arange(len(keys))
    tensors = {"keys_tensor": from_array(keys), "values_tensor": from_array(values)}
    if keys.dtype != np.int32:
        agrees("LabelEncoder", x, backend=backend, opset=4, **tensors)
    else:  # ONNX Runtime has no kernel for it
        expected = [[[*keys, it].index(it) % 6 if it in keys else -1 for it in row] for row in x]
        assert run("LabelEncoder", x, backend=backend, opset=4, **tensors)[0].tolist() == expected


LISTS = {
    "int64s": ([3, 1, 3], np.array([[1, 2], [3, 1]])),
    "floats": ([0.5, NAN, 0.5], floats([0.5, NAN, 2])),
    "strings": (["b", "", "b"], strings(["", "a", "b"])),
}


@pytest.mark.parametrize("opset", [2, 4])
@pytest.mark.parametrize("keys", LISTS)
@pytest.mark.parametrize("values", [[7, 8, 9], [0.5, 1.5, 2.5], ["x", "y", "z"]])
def test_label_encoder(opset, keys, values):
    kind = {int: "int64", float: "float", str: "string"}[type(values[0])]
    lists = {f"keys_{keys}": LISTS[keys][0], f"values_{kind}s": values}
    agrees("LabelEncoder", LISTS[keys][1], opset=opset, **lists)
    agrees(
        "LabelEncoder", LISTS[keys][1], opset=opset, **lists, **{f"default_{kind}": values[1] * 2}
    )


@pytest.mark.parametrize("dtype", ["int16", "float64"])
def test_label_encoder_with_tensors(dtype):
    lists = {"keys_strings": ["a", "b"], "values_tensor": from_array(np.array([4, 5], dtype))}
    agrees("LabelEncoder", strings(["b", "c"]), opset=4, **lists)
    default = from_array(np.array([9], dtype))
    agrees("LabelEncoder", strings(["b", "c"]), opset=4, default_tensor=default, **lists)


@pytest.mark.parametrize("x", [np.array([[-1, 0, 1], [2, 3, 7]]), strings(["a", "b", "c"])])
def test_mapping_both_ways(x):
    agrees("LabelEncoder", x, opset=1, classes_strings=["a", "b", "a"], default_int64=9)
    agrees("CategoryMapper", x, backend="cpu", cats_strings=["a", "b", "a"], cats_int64s=[7, 7, 2])


def test_one_hot_encoder():
    agrees("OneHotEncoder", floats([[1.5, -0.5], [NAN, 7]]), cats_int64s=[1, 0, 1])
    agrees("OneHotEncoder", [4, 2], cats_int64s=[2, 4], zeros=0)
    agrees("OneHotEncoder", strings([["b"], ["?"]]), backend="cpu", cats_strings=["a", "b"])


# Models


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("columns", [1, 2, 5])
def test_linear_models(transform, columns):
    weights = {"coefficients": listed(4 * columns), "post_transform": transform}
    agrees("LinearRegressor", normal(4), targets=columns, **weights)
    weights["intercepts"], labels = listed(columns), range(max(columns, 2))
    agrees("LinearRegressor", normal(9, 4), targets=columns, **weights)
    agrees("LinearClassifier", normal(9, 4), classlabels_ints=[7 - n for n in labels], **weights)
    agrees("LinearClassifier", [1, 0, -2, 3], classlabels_strings=[*map(str, labels)], **weights)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("supports", [0, 4])
def test_svm_regressor(kernel, one_class, supports):
    attributes = machine([2, 2], kernel=kernel, n_supports=supports, one_class=one_class)
    del attributes["vectors_per_class"], attributes["classlabels_ints"]
    agrees("SVMRegressor", normal(30, 4), **attributes)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("counts", [[3, 4], [2, 0, 5], [1, 2, 3] * 3])
@pytest.mark.parametrize("probabilities", [False, True])
def test_svm_classifier(kernel, counts, probabilities):
    agrees("SVMClassifier", normal(20, 4), **machine(counts, 4, kernel, probabilities))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("classes", [2, 3])
def test_svm_transforms_and_linear_form(transform, classes):
    attributes = machine([2] * classes, post_transform=transform)
    agrees("SVMClassifier", normal(20, 4), **attributes)
    del attributes["vectors_per_class"], attributes["support_vectors"]
    for weights in normal(4 * classes), abs(normal(4 * classes)):
        agrees("SVMClassifier", normal(20, 4), **attributes | {"coefficients": weights.tolist()})


def test_svm_is_native_at_any_batch_size():
    attributes = machine([9, 20, 0, 7], probabilities=True)
    program = agrees("SVMClassifier", normal(37, 4), backend="cpu", **attributes)
    assert "NumPy" not in str(program.explain())
    assert [x.shape for x in program.run({"x0": normal(0, 4)}).values()] == [(0,), (0, 4)]
    _, scores = program.run({"x0": floats([[NAN, 0, 0, 0], [math.inf, 0, 0, 0]])}).values()
    assert np.isnan(scores).all(1).tolist() == [True, False]


@pytest.mark.parametrize("spread", [1, 1000, 1e6])
def test_radial_kernel_of_unscaled_features(spread):
    vectors = 5000 + spread * normal(12, 4)
    attributes = machine([6, 6], support_vectors=vectors.ravel().tolist())
    agrees("SVMClassifier", vectors + normal(12, 4, seed=1), backend="cpu", **attributes)


# Refusals

ROWS = normal(2, 4)
REFUSED = [
    ("ArrayFeatureExtractor", [ROWS, [-5]], {}, "out of range"),
    ("FeatureVectorizer", [ROWS], {"inputdimensions": [1, 2]}, "widths of 1 inputs"),
    ("FeatureVectorizer", [ROWS, normal(3, 1)], {"inputdimensions": [1, 2]}, "2.* 3|3.* 2"),
    ("Imputer", [ROWS], {"imputed_value_floats": [1.0, 2.0]}, "2 features, not 4"),
    ("Imputer", [ROWS], {"imputed_value_int64s": [1]}, "do not suit"),
    ("Scaler", [ROWS], {"scale": [1.0]}, "0 offsets"),
    ("Scaler", [strings(["a"])], {"scale": [1.0], "offset": [1.0]}, "cannot be string"),
    ("Normalizer", [ROWS], {"norm": "L3"}, "L3"),
    ("Normalizer", [normal(1, 2, 3)], {}, "rank 1 or 2"),
    ("OneHotEncoder", [[3]], {"cats_int64s": [1], "zeros": 0}, "unknown category"),
    ("OneHotEncoder", [[3]], {"cats_strings": ["3"]}, "the keys are string"),
    ("LabelEncoder", [[3]], {"keys_int64s": [1], "values_int64s": [1, 2]}, "1 keys and 2 values"),
    ("LabelEncoder", [[3]], {"values_int64s": [1]}, "one list of keys"),
    ("LinearRegressor", [ROWS], {"coefficients": listed(3)}, "3 features, not 4"),
    ("LinearRegressor", [ROWS], {"coefficients": listed(7), "targets": 2}, "2 rows"),
    ("LinearClassifier", [ROWS], {"coefficients": [1.0], "classlabels_ints": [0]}, "intercepts"),
    ("SVMRegressor", [ROWS], {"coefficients": listed(4)}, "rho"),
    ("SVMClassifier", [ROWS], machine([2, 2], vectors_per_class=[5, -1]), "vectors_per_class"),
    ("SVMClassifier", [ROWS], machine([2, 2], kernel_type="CUBIC"), "CUBIC"),
    ("SVMClassifier", [ROWS], machine([2, 2], prob_a=[1.0]), "prob_b"),
    ("SVMClassifier", [ROWS], machine([2, 2], coefficients=[1.0]), "coefficients"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "message"), REFUSED)
def test_refusals(op_type, inputs, attributes, message):
    with pytest.raises(tk.Error, match=message):
        run(op_type, *inputs, **attributes)


def test_a_native_run_refuses_an_unknown_category():
    program = agrees("OneHotEncoder", [1], backend="cpu", cats_int64s=[1], zeros=0)
    with pytest.raises(tk.Error, match="unknown category"):
        program.run({"x0": np.array([1, 2])})
