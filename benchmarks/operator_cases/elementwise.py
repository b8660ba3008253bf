"""Functions of single elements: each operator once, then broadcasts and element types."""

import numpy as np

from operator_cases import Case, flags, floats, integers, stored, uniform

TOKENS = ("1", "128", 768)
MAP = (1, 64, 56, 56)
TYPE_NUMBERS = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
}

ANY_FLOAT = """
    Abs Neg Sign Ceil Floor Round Exp Erf Sin Cos Tan Atan Sinh Cosh Tanh Asinh IsInf IsNaN
    Relu LeakyRelu ThresholdedRelu Elu Celu Selu Sigmoid HardSigmoid HardSwish Mish Softplus
    Softsign Shrink Gelu Gelu<approximate="tanh">
"""
FROM_0_TO_1 = "Sqrt Reciprocal Log Asin Acos Atanh"
TWO_FLOATS = "Add Sub Mul Div Min Max Mean Sum Equal Less LessOrEqual Greater GreaterOrEqual"
TWO_INTEGERS = "Add Mul Div Mod Max Equal BitwiseAnd BitwiseOr BitwiseXor"


def numbers(dtype: str):
    return flags(*TOKENS) if dtype == "bool" else integers(*TOKENS, low=1, dtype=dtype)


CASES = [
    *(Case(f"{name}(x)", x=floats(*TOKENS)) for name in ANY_FLOAT.split()),
    *(Case(f"{name}(x)", x=uniform(*TOKENS)) for name in FROM_0_TO_1.split()),
    Case("Acosh(x)", x=uniform(*TOKENS, low=1, high=9)),
    Case("Swish(x)", x=floats(*TOKENS), opset=24),
    Case("Affine<alpha=2.0, beta=1.0>(x)", x=floats(*TOKENS), opset=9),
    Case("ScaledTanh<alpha=1.7, beta=0.6>(x)", x=floats(*TOKENS), opset=9),
    Case("ParametricSoftplus<alpha=1.5, beta=0.5>(x)", x=floats(*TOKENS), opset=9),
    Case("BitCast<to=6>(x)", x=floats(*TOKENS), opset=26),
    *(
        Case(
            f"RotaryEmbedding<interleaved={interleaved}>(x, table, table, positions)",
            x=floats(1, 12, "128", 64),
            table=stored(floats(512, 32)),
            positions=integers(1, "128"),
            opset=23,
        )
        for interleaved in (0, 1)
    ),
    Case("Clip(x, low, high)", x=floats(*MAP), low=0.0, high=6.0),
    Case("PRelu(x, slope)", x=floats(*MAP), slope=stored(floats(64, 1, 1))),
    *(Case("Pow(x, p)", x=uniform(*TOKENS), p=p) for p in (2.0, 3.0, 0.5, -1.5, 0.3, 2)),
    Case("Pow(x, p)", x=uniform(*TOKENS), p=floats(*TOKENS)),
    Case("Pow(b, x)", b=10000.0, x=uniform(*TOKENS)),
    Case("Mod<fmod=1>(a, b)", a=floats(*TOKENS, scale=100), b=6.2832),
    *(Case(f"{name}(a, b)", a=floats(*TOKENS), b=floats(*TOKENS)) for name in TWO_FLOATS.split()),
    *(
        Case(f"{name}(a, b)", a=numbers("int64"), b=numbers("int64"))
        for name in TWO_INTEGERS.split()
    ),
    *(Case(f"{name}(a, b)", a=numbers("int64"), b=7) for name in ("Div", "Mod")),
    Case("Div(a, b)", a=numbers("int32"), b=numbers("int32")),
    Case("Pow(a, b)", a=numbers("int64"), b=2),
    Case("Add(a, b)", a=numbers("uint8"), b=numbers("uint8")),
    Case("BitwiseNot(x)", x=numbers("uint8")),
    Case('BitShift<direction="RIGHT">(x, n)', x=numbers("uint8"), n=np.uint8(4)),
    Case("Not(x)", x=flags("512", "512")),
    *(Case(f"{name}(a, b)", a=flags(*TOKENS), b=flags(*TOKENS)) for name in ("And", "Or", "Xor")),
    Case("And(a, b)", a=flags("512", 1), b=flags(1, "512")),
    *(
        Case("Add(a, b)", a=floats(*a), b=floats(*b))
        for a, b in [
            (TOKENS, (768,)),
            (TOKENS, ("128", 1)),
            (MAP, (64, 1, 1)),
            ((1, 1024, 7, 7), (1, 1024, 1, 1)),
            (("1", 512, "7", "7"), (512, 1, 1)),
            ((1, 12, "128", "128"), (1, 1, 1, "128")),
            (("512", 1), (1, "512")),
            ((224, 224, 3), (3,)),
            (("8400", 4), ("8400", 1)),
            (("8400", 2), (2,)),
            (("200", 1, 2), (1, "300", 2)),
            (("2048", "2048"), ("2048", "2048")),
            ((1, 64), (1, 64)),
        ]
    ),
    *(
        Case(text, x=uniform(*TOKENS, dtype=dtype), tolerance=2e-3)
        for dtype in ("float16", "float64")
        for text in ("Mul(x, x)", "Exp(x)", "Log(x)", "Tanh(x)", "Sigmoid(x)", "Sin(x)", "Sqrt(x)")
    ),
    Case("Pow(x, p)", x=uniform(*TOKENS, dtype="float64"), p=np.float64(-1.5)),
    Case("Where(c, a, b)", c=flags(*TOKENS), a=floats(*TOKENS), b=floats(*TOKENS)),
    Case("Where(c, a, b)", c=flags(1, 1, "128", "128"), a=floats(1, 12, "128", "128"), b=-1e9),
    Case("Where(c, a, b)", c=flags(*TOKENS), a=numbers("int64"), b=0),
    *(
        Case(f"Cast<to={TYPE_NUMBERS[new]}>(x)", label=f"Cast to {new}", x=numbers(old))
        for other in list(TYPE_NUMBERS)[1:]
        for old, new in [("float32", other), (other, "float32")]
    ),
    Case("Cast<to=6>(x)", label="Cast to int32", x=numbers("int64")),
    Case("CastLike(x, like)", x=numbers("bool"), like=0),
    Case("QuantizeLinear(x, s, z)", x=floats(*MAP), s=0.02, z=np.uint8(128), tolerance=0.01),
    Case("DequantizeLinear(x, s, z)", x=numbers("uint8"), s=0.02, z=np.uint8(128)),
    Case("DequantizeLinear(x, s)", x=integers(*MAP, dtype="int8"), s=stored(uniform(64))),
    Case("y, s, z = DynamicQuantizeLinear(x)", x=floats(*TOKENS), tolerance=0.01),
]
