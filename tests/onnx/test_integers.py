"""Integers: reductions that must not wrap, shape code that must, and division by 0."""

import math
from fractions import Fraction

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.passes import standard_engine

WIDE_TYPES = ["int32", "uint32", "int64", "uint64"]


@pytest.fixture(params=["reference", "cpu", "gpu"])
def anywhere(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else request.param


def rows_of(dtype, width=5):
    """Of every magnitude, with the type's two ends, and with sums that cancel."""
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    rows = random.integers(limits.min, limits.max, (400, width), dtype, endpoint=True)
    rows >>= random.integers(0, limits.bits, (400, 1)).astype(dtype)
    rows[0], rows[1], rows[2], rows[3, :2] = limits.max, limits.min, 0, (limits.max, limits.min)
    rows[4] = [limits.max, limits.min, 2, *[0] * (width - 3)]
    return rows


def by_rows(operator, rows, backend):
    text = f"({rows.dtype}[m, n] x) => (y) {{ y = {operator} <axes = [1], keepdims = 0> (x) }}"
    y = result(tk.compile(model(text, 13), backend), x=rows)
    assert y.dtype == rows.dtype
    return y.tolist()


def exact_means(rows):
    return [int(Fraction(sum(row), len(row))) for row in rows.tolist()]


@pytest.mark.parametrize("dtype", ["int8", *WIDE_TYPES])
def test_a_mean_is_exact(backend, dtype):
    rows = rows_of(dtype)
    assert by_rows("ReduceMean", rows, backend) == exact_means(rows)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_the_mean_of_several_tensors_is_exact(backend, dtype):
    text = f"({dtype}[n] a, {dtype}[n] b, {dtype}[n] c) => (y) {{ y = Mean (a, b, c) }}"
    a, b, c = (rows := rows_of(dtype, 3)).T
    assert result(tk.compile(model(text), backend), a=a, b=b, c=c).tolist() == exact_means(rows)


@pytest.mark.parametrize("dtype", WIDE_TYPES)
def test_a_norm_is_exact_and_saturates(backend, dtype):
    rows, highest = rows_of(dtype), np.iinfo(dtype).max
    for row, k in zip(rows[100:], rows[100:300, 0].tolist(), strict=False):
        k = abs(k) // 5 + 1  # a whole root, or just beside one
        row[:] = [3 * k, 4 * k - (k % 3 == 0), k % 2, 0, 0]
    rows[5], rows[6] = [highest, 0, 0, 0, 0], [highest - 1, 2 ** (rows.itemsize * 4), 0, 0, 0]
    roots = [math.isqrt(sum(x * x for x in row)) for row in rows.tolist()]
    assert by_rows("ReduceL2", rows, backend) == [min(root, highest) for root in roots]


@pytest.mark.parametrize("dtype", WIDE_TYPES)
def test_the_logarithm_of_a_sum_beyond_the_type(backend, dtype):
    rows = np.array([row for row in rows_of(dtype).tolist() if sum(row) > 0], dtype)
    expected = [int(math.log(sum(row))) for row in rows.tolist()]
    assert by_rows("ReduceLogSum", rows, backend) == expected


@pytest.mark.parametrize("dtype", WIDE_TYPES)
def test_log_sum_exp_keeps_every_digit_of_the_maximum(backend, dtype):
    def expected(row):
        rise = math.log(sum(math.exp(x - max(row)) for x in row))
        return min(int(max(row) + Fraction(rise)), np.iinfo(dtype).max)

    rows = rows_of(dtype)
    rows[200:] = rows[200:, :1] // 2 + rows[200:] % 2
    assert by_rows("ReduceLogSumExp", rows, backend) == list(map(expected, rows.tolist()))


# Shape code

CODES = {"int8": 3, "uint8": 2, "int16": 5, "int32": 6, "uint32": 12, "int64": 7, "uint64": 13}


def random_arithmetic(dtype, random):
    """Nodes that start from `v0`, and their constants. Divisors are constants, and not 0."""
    limits = np.iinfo(dtype)
    numbers = [1, 2, 7, 100, limits.max, limits.max // 3, limits.max // 30011 + 1]
    numbers += [-1, -5, limits.min] if limits.min else []
    constants = {f"k{n}": np.array([number], dtype) for n, number in enumerate(numbers)}
    nodes = []
    for n in range(1, 25):
        a, k = f"v{random.integers(max(n - 4, 0), n) * (n % 6 != 0)}", random.choice([*constants])
        b = random.choice([k, f"v{random.integers(n)}"])
        code = random.choice([*CODES.values()])
        choices = [
            *(f"v{n} = {op} ({a}, {b})" for op in ["Add", "Sub", "Mul", "Mul", "Max", "Min"]),
            *(f"v{n} = {op} ({a}, {k})" for op in ["Mul", "Div", "Mod", "Mod <fmod = 1>"]),
            f"v{n} = Abs ({a})",
            f"v{n} = ReduceProd ({a})",
            f"c{n} = {random.choice(['Less', 'Equal'])} ({a}, {b})  v{n} = Where (c{n}, {a}, {k})",
            f"c{n} = Cast <to = {code}> ({a})  v{n} = CastLike (c{n}, v0)",
        ]
        nodes.append(random.choice(choices))
    return (
        f"{' '.join(nodes)} y = Concat <axis = 0> ({', '.join(f'v{n}' for n in range(25))})",
        constants,
    )


@pytest.mark.parametrize("dtype", CODES)
def test_arithmetic_on_a_shape_is_that_on_a_tensor(backend, dtype):
    for seed in range(4 if backend == "reference" else 1):
        nodes, constants = random_arithmetic(dtype, np.random.default_rng([seed, CODES[dtype]]))
        nodes = f"v0 = Cast <to = {CODES[dtype]}> (s) {nodes}"
        of_shape = f"(bool[n, m, 0] x) => (y) {{ s = Shape <end = 2> (x) {nodes} }}"
        program = tk.compile(model(of_shape, **constants), backend)
        oracle = tk.compile(model(f"(int64[2] s) => (y) {{ {nodes} }}", **constants), "reference")
        for shape in (0, 1), (3, 300), (70_000, 50_000), (2**31 - 1, 2):
            y = result(program, x=np.zeros((*shape, 0), bool))
            assert y.tolist() == result(oracle, s=shape).tolist(), (nodes, shape)


@pytest.mark.parametrize(("dtype", "k"), [("int32", 100_000), ("int64", 6364136223846793005)])
def test_a_shape_may_come_from_arithmetic_that_wraps(backend, dtype, k):
    text = """(float[n] x) => (y) {
        s = Shape (x)  n = CastLike (s, k)  hash = Mul (n, k)  rest = Mod <fmod = 1> (hash, d)
        count = Abs (rest)  wide = Cast <to = 7> (count)  y = ConstantOfShape (wide)
    }"""
    k, d = np.array([k], dtype), np.array([97], dtype)
    program = tk.compile(model(text, k=k, d=d), backend)
    for n in 3, 30_000:
        assert result(program, x=floats(n)).shape == tuple(abs(np.fmod(k * n, d)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_shape_code_folds_away_though_it_could_overflow(dtype):
    text = """(float[a, b, c, 12] x) => (y) {
        shape = Shape (x)  own = CastLike (shape, four)  all = ReduceProd (own)
        rows = Div (all, four)  wanted = Concat <axis = 0> (rows, four)
        wide = Cast <to = 7> (wanted)  flat = Reshape (x, wide)
        ends = Concat <axis = 0> (rows, end)  y = Slice (flat, zeros, ends)
    }"""
    numbers = {"four": [4], "zeros": [0, 0], "end": [np.iinfo(dtype).max]}
    graph = tk.load(model(text, **{name: np.array(n, dtype) for name, n in numbers.items()}))
    standard_engine().run(graph)
    assert [node.op.name for node in graph] == ["Reshape"]
    assert str(graph.outputs[0].type) == "float32[3*a*b*c, 4]"


def test_a_shape_that_has_wrapped_is_refused_in_the_branch_that_reads_it(backend):
    text = """(bool[n, m, 0] x, bool go) => (y) {
        s = Shape <end = 2> (x)  narrow = Cast <to = 6> (s)  count = ReduceProd (narrow)
        y = If (go) <
            then_branch = t () => (y) { wide = Cast <to = 7> (count)  y = ConstantOfShape (wide) },
            else_branch = e () => (y) { y = Cast <to = 1> (count) }
        >
    }"""
    program, huge = tk.compile(model(text), backend), np.zeros((2**16, 2**16 + 1, 0), bool)
    assert result(program, x=huge[:2, :3], go=True).shape == (6,)
    assert result(program, x=huge, go=False).tolist() == [2**16]
    with pytest.raises(tk.LimitError, match="the size 4295032832 is beyond the range of int32"):
        result(program, x=huge, go=True)


def test_a_range_may_span_more_than_int64_holds(backend):
    source = model("(int64 a, int64 b, int64 step) => (y) { y = Range (a, b, step) }")
    program, low, high = tk.compile(source, backend), -(2**63), 2**63 - 1
    for a, b, step in (low, high, 2**62), (high, low, low), (3, 9, 3), (3, 3, 1), (3, 9, -1):
        assert result(program, a=a, b=b, step=step).tolist() == list(range(a, b, step))


# Division by 0

DIVISIONS = ["Div", "Mod", "Mod <fmod = 1>"]


def refused(operator):
    return pytest.raises(tk.RunError, match=f"{operator[:3]} 'y': an integer is divided by 0")


@pytest.mark.parametrize("operator", DIVISIONS)
def test_dividing_by_an_input_of_zero_ends_the_run(anywhere, operator, tmp_path):
    source = model(f"(int32[n, 1] a, int32[m] b) => (y) {{ y = {operator} (a, b) }}")
    tk.save(tk.load(source), tmp_path / "a.sqlite3")
    for program in tk.compile(source, anywhere), tk.compile(tmp_path / "a.sqlite3", anywhere):
        with refused(operator):
            result(program, a=[[7]], b=[2, 0])
        assert result(program, a=[[7]], b=[4]).tolist() == [[1 if operator == "Div" else 3]]
        assert result(program, a=np.zeros((0, 1), np.int32), b=[2, 0]).shape == (0, 2)


@pytest.mark.parametrize("operator", DIVISIONS)
@pytest.mark.parametrize("operands", ["x, zero", "s, zero", "one, zero", "x, s", "s, s", "one, s"])
def test_dividing_by_a_constant_or_a_size_of_zero_ends_the_run(backend, operator, operands):
    text = f"(int64[n] x, bool[m] of) => (y) {{ s = Shape (of)  y = {operator} ({operands}) }}"
    program = tk.compile(model(text, zero=[0], one=[1]), backend)
    with refused(operator):
        result(program, x=[5], of=np.zeros(0, bool))
    if operands.startswith("x"):
        assert result(program, x=np.zeros(0, int), of=np.zeros(0, bool)).shape == (0,)


@pytest.mark.parametrize("divisor", ["zero", "b"])
def test_a_division_that_does_not_run_is_no_error(backend, divisor):
    text = f"""(int64 a, int64 b, bool go, int64 n) => (chosen, last) {{
        chosen = If (go) <
            then_branch = t () => (y) {{ y = Div (a, {divisor}) }},
            else_branch = e () => (y) {{ y = Neg (a) }}
        >
        last = Loop (n, , a) <body = b (i, c, old) => (c, y) {{ y = Mod (old, {divisor}) }}>
    }}"""
    program = tk.compile(model(text, zero=0), backend)
    assert [*program.run({"a": 5, "b": 0, "go": False, "n": 0}).values()] == [-5, 5]
    with refused("Div"):
        program.run({"a": 5, "b": 0, "go": True, "n": 0})
    with refused("Mod"):
        program.run({"a": 5, "b": 0, "go": False, "n": 2})


def test_a_constant_divisor_needs_no_check():
    text = "(int64[n] x) => (y) { s = Shape (x)  d = Expand (seven, s)  y = Div (x, d) }"
    graph = tk.load(model(text, seven=7))
    standard_engine().run(graph)
    assert ([node.op.name for node in graph], graph.guards) == (["Expand", "Div"], {})
