"""Every operator in each type that its schema allows, at rank 0 and a high rank, and when empty.

The operator's first node case is varied. A variation counts if ONNX's type inference takes it and
agrees with ONNX's reference on the shapes. So a new operator is covered with no line here.
"""

import re
import warnings

import numpy as np
import onnx
import pytest
from node_cases import all_cases, as_array
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.formats.onnx.protos import NEWEST_OPSETS
from tensorkiln.formats.onnx.support import unsupported
from tensorkiln.formats.onnx.tensors import TYPE_CODES
from tensorkiln.tensor.dtypes import DType

TYPES = {f"tensor({onnx.TensorProto.DataType.Name(n).lower()})": it for it, n in TYPE_CODES.items()}
TOLERANCES = {"float64": 1e-11, "float32": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}
SUPPORTED = {
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if not schema.domain and not unsupported("", schema.name, NEWEST_OPSETS[""])
}

# `first_case` finds none for these.
WITHOUT_A_CASE = {
    *("ConcatFromSequence", "MaxRoiPool", "Multinomial", "Optional", "Scatter"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "SplitToSequence"),
    *(name for name in SUPPORTED if name.startswith("Sequence")),
}

# ONNX's reference gives these a result, though the standard's text does not allow them.
INVALID = {
    *("LpNormalization rank 0", "RMSNormalization rank 0"),
    *("NonMaxSuppression first empty", "ReverseSequence all empty"),
    *("StringNormalizer first empty", "StringNormalizer all empty", "TfIdfVectorizer T string"),
}
NO_STRINGS = {"NonZero T string"}  # ONNX Runtime takes none either
# Here the reference's digits are not to be trusted, so only types and shapes are compared.
THROUGH_FLOAT32 = ["DeformConv", "Erf", "Gelu", "GroupNormalization", "HardSwish"]
UNTRUSTED = re.compile(
    f"({'|'.join(THROUGH_FLOAT32)}) T float64"
    "|CastLike T2 u?int.*"  # a float out of range is left to the processor
    "|GridSample T1 (u?int.*|bool)"  # its weights become integers
    "|Bernoulli .*"
    "|CastLike T2 string"  # ours are ONNX Runtime's digits
    "|(CenterCropPad|Trilu) T string"  # it fills with the number 0
)


def feeds_of(case):
    given = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    return {info.name: as_array(data) for info, data in given}


def first_case(name):
    """The plainest that is one node on tensors, is not empty, and that the reference can run."""
    for _, case in sorted(all_cases().items(), key=lambda item: (len(item[0]), item[0])):
        graph = case.model.graph
        if len(graph.node) == 1 and graph.node[0].op_type == name:
            codes = {it.type.tensor_type.elem_type for it in (*graph.input, *graph.output)}
            expected = codes <= set(TYPE_CODES.values()) and expected_of(case, feeds_of(case))
            if expected and all(x.size for x in [*feeds_of(case).values()][:1]):
                return case
    return None


def converted(x, dtype):
    """Small numbers that the type holds. Those of float64 have more digits than float32 holds."""
    if DType.string in (dtype, DType.of_result(x)):
        return x if x.dtype == object else x.astype(str).astype(object)
    if not DType.of_result(x).is_float:
        return np.asarray(abs(x) if dtype.kind == "unsigned" else x).astype(dtype.numpy)
    wide = x.astype(np.float64)
    if dtype.is_float:
        return np.where(wide == np.floor(wide), wide, wide * (1 + 2**-30)).astype(dtype.numpy)
    whole = np.ceil(np.clip(np.nan_to_num(abs(wide) * 3), 1, 100))
    return np.asarray(np.copysign(whole, wide) if dtype.lowest else whole).astype(dtype.numpy)


def variations(schema, node, feeds):
    formals = {
        name: schema.inputs[min(n, len(schema.inputs) - 1)] for n, name in enumerate(node.input)
    }

    def changed(names, change):
        return {name: np.array(change(x)) if name in names else x for name, x in feeds.items()}

    yield "as it is", feeds
    for constraint in schema.type_constraints:
        names = [name for name in feeds if formals[name].type_str == constraint.type_param_str]
        for dtype in filter(None, map(TYPES.get, constraint.allowed_type_strs if names else ())):
            yield (
                f"{constraint.type_param_str} {dtype}",
                changed(names, lambda x, to=dtype: converted(x, to)),
            )
    for first in list(feeds.values())[:1]:
        alike = [name for name, x in feeds.items() if x.shape == first.shape]
        yield "rank 0", changed(alike, lambda x: x.ravel()[:1].reshape(()))
        yield "high rank", changed(alike, lambda x: np.broadcast_to(x, (2, 1, 1, *x.shape)))
        batched = [name for name, x in feeds.items() if x.shape[:1] == first.shape[:1] != ()]
        yield "first empty", changed(alike, lambda x: x[:0] if x.ndim else x)
        yield "all empty", changed(batched, lambda x: x[:0])


def model_of(case, feeds, form):
    """The inputs' sizes are "fixed" or "free", or else the inputs are "stored"."""
    (node,) = case.model.graph.node
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "varied", [], outputs)
    for name, x in feeds.items():
        if form == "stored":
            graph.initializer.append(onnx.numpy_helper.from_array(x, name))
        else:
            shape = x.shape if form == "fixed" else [None] * x.ndim
            graph.input.append(
                helper.make_tensor_value_info(name, TYPE_CODES[DType.of_result(x)], shape)
            )
    return helper.make_model(graph, opset_imports=case.model.opset_import)


def expected_of(case, feeds):
    """None if the variation is not valid. Half precision is worked out in float32."""
    wide = {name: x.astype(DType.of_result(x).widened.numpy) for name, x in feeds.items()}
    try:
        inferred = onnx.shape_inference.infer_shapes(model_of(case, feeds, "stored"), True, True)
        with warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(model_of(case, wide, "fixed")).run(None, wide)
    except Exception:
        return None
    expected = []
    for info, result in zip(inferred.graph.output, map(np.asarray, results), strict=True):
        declared = info.type.tensor_type
        shape = [it.dim_value if it.HasField("dim_value") else None for it in declared.shape.dim]
        fits = all(
            size in (None, actual) for size, actual in zip(shape, result.shape, strict=False)
        )
        if declared.HasField("shape") and not (fits and len(shape) == result.ndim):
            return None
        code = declared.elem_type
        with np.errstate(over="ignore"):
            expected.append(
                result.astype(helper.tensor_dtype_to_np_dtype(code)) if code else result
            )
    return expected


@pytest.mark.parametrize("name", sorted(SUPPORTED))
def test_variations(name):
    case = first_case(name)
    assert (case is None) == (name in WITHOUT_A_CASE)
    if case is None:
        return
    (node,), (opset,) = case.model.graph.node, case.model.opset_import
    varieties = variations(onnx.defs.get_schema(name, opset.version), node, feeds_of(case))
    for number, (label, varied) in enumerate(varieties):
        if (
            f"{name} {label}" in INVALID | NO_STRINGS
            or (expected := expected_of(case, varied)) is None
        ):
            continue
        source = model_of(case, varied, "free" if number % 2 else "fixed")
        results = tk.compile(source, "reference").run(varied).values()
        loosest = max(TOLERANCES.get(x.dtype.name, 0) for x in [*varied.values(), *expected])
        for got, wanted in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
            if UNTRUSTED.fullmatch(f"{name} {label}"):
                continue
            if DType.of_result(got).is_float:
                got, wanted = got.astype(float), wanted.astype(float)
                scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, loosest, loosest * scale, err_msg=label)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=label)
