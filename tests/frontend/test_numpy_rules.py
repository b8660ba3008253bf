"""One function, run by NumPy and traced: values, shapes and element types must agree."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from traced import assert_like_numpy, assert_same, normal

import tensorkiln as tk

UFUNCS = [it for name in tk.ops.__all__ if isinstance(it := getattr(np, name, None), np.ufunc)]
UNARY = [it for it in UFUNCS if it.nin == 1]
BINARY = [it for it in UFUNCS if it.nin == 2 and it is not np.matmul]
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
SPECIAL = [0.0, -0.0, 1, -1, 2, 0.5, -2.5, 7, -9, 0.1, 3, np.inf, -np.inf, np.nan]


def examples(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(SPECIAL, dtype)
    if dtype == "bool":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([n for n in (0, 1, -1, 2, 3, -7, 9) if n >= limits.min] + [limits.max], dtype)


def defined(ufuncs, *operands):
    """Those that NumPy has for these operands."""

    def works(ufunc):
        try:
            with np.errstate(all="ignore"):
                ufunc(*operands)
        except (TypeError, ValueError, OverflowError):
            return False
        return True

    return list(filter(works, ufuncs))


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_of_one_array(dtype, backend):
    x = examples(dtype)[:-1]
    ufuncs = [it for it in defined(UNARY, x) if it is not np.reciprocal or x.dtype.kind == "f"]
    assert_like_numpy(lambda x: {it.__name__: it(x) for it in ufuncs}, x, backend=backend)


@pytest.mark.parametrize(
    ("left", "right", "backend"),
    [
        *((*pair, "reference") for pair in itertools.product(DTYPES, repeat=2)),
        *((dtype, dtype, "cpu") for dtype in ("int32", "uint8", "float32")),
    ],
)
def test_functions_of_two_arrays(left, right, backend):
    a, b = examples(left)[:, None], examples(right)
    ufuncs = defined(BINARY, a, b)
    assert_like_numpy(lambda a, b: {f.__name__: f(a, b) for f in ufuncs}, a, b, backend=backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("number", [3, -2, 300, 1.5, True, np.float32(2), np.int16(2)])
def test_numbers_take_the_type_of_the_array_whether_written_or_passed(dtype, number):
    x = examples(dtype)
    ufuncs = defined(defined(BINARY, x, number), number, x)

    def both_ways(x, y):
        return {(f.__name__, a is x): f(a, b) for f in ufuncs for a, b in [(x, y), (y, x)]}

    assert_like_numpy(both_ways, x, number, backend="reference")
    assert_like_numpy(lambda x: both_ways(x, number), x, backend="reference")


def test_a_number_that_the_type_cannot_hold_is_refused(backend):
    x = np.arange(3, dtype=np.uint8)
    with pytest.raises(tk.DTypeError, match="uint8 cannot hold 300"):
        tk.jit(lambda x: x + 300)(x)
    add = tk.jit(lambda x, n: x + n, backend=backend)
    assert_same(add(x, 200), x + 200)
    with pytest.raises(tk.Error, match="uint8 cannot hold -1"):
        add(x, -1)
    with pytest.raises(tk.Error, match="no negative powers"):
        tk.jit(lambda a, b: a**b, backend=backend)(np.arange(3), np.array([1, -1, 2]))


def operators(x, n, rate):
    table = np.arange(4, dtype=np.float32)
    return {
        "arithmetic": (2 - x) * x / 3 + x**2 - 2**x + abs(-x) // 0.3 + +x % 0.7,
        "an array on the left": table * x + (table < x) - (x.T @ x) @ table,
        "logic": ~(x > 0) & (x <= 1) | (x == 0) ^ (x != 2),
        "bits": (n << 2) | (n >> 1) & 5,
        "numbers stay weak": x * (rate / 2 + 1) * -rate * 2**-1,
        "a function of one does not": x * np.sqrt(rate),
        "mixed": n[:, None] * x,
    }


def reductions(x, n, rate):
    kinds = ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all"]
    made = {}
    for array, kind, axis in itertools.product([x, n, x > 0], kinds, [None, 0, -1, (0,), ()]):
        made[len(made), kind] = getattr(array, kind)(axis=axis, keepdims=axis == 0)
    for kind, axis in itertools.product(["argmax", "argmin", "cumsum", "cumprod"], [None, 0, 1]):
        made[kind, axis] = getattr(x, kind)(axis)
    return made | {
        "kept": x.argmax(keepdims=True),
        "small sum": n.sum(dtype=np.int8),
        "ddof": np.std(x, 1, ddof=1),
        "norm": np.linalg.norm(x, axis=1),
        "sorted": np.sort(x, 0),
        "order": x.argsort(),
    }


def shapes(x, n, rate):
    cube = x.reshape(-1, 2, 2)
    modes = ["constant", "edge", "reflect", "symmetric", "wrap"]
    return {mode: np.pad(x, [(1, 0), (2, 9)], mode) for mode in modes} | {
        "filled": np.pad(x, 1, constant_values=7),
        "reshape": x.reshape((x.shape[0] * 2, x.shape[1] // 2)).T,
        "axes": np.moveaxis(cube.transpose(2, 0, 1), [0, 1], [2, 0]).swapaxes(0, 1).mT,
        "ones": np.expand_dims(x, (0, -1)).squeeze(0).flatten(),
        "by columns": cube.reshape(4, -1, order="F"),
        "flat by columns": x.flatten("F") + np.ravel(cube, order="F"),
        "joined": np.concatenate([x, n[:, None], np.ones_like(x)], axis=1),
        "stacked": np.stack([n, n * 2], -1),
        "split": np.split(x, 2, 1)[1] - np.split(x, [1, 3], axis=1)[1],
        "rolled": np.roll(x, 5) + np.roll(x, (1, -2), (0, 1)) + np.flip(x),
        "repeated": np.tile(x, (2, 1, 3)) + x.repeat(3, 1),
        "spread": np.broadcast_to(n, (2, n.shape[0])),
        "triangles": np.tril(x) - np.triu(x, 1),
        "steps": np.diff(x, 2),
        "chosen": np.where(n[:, None], x, 0).clip(-1, rate).round(1),
        "cast": (x * 9).astype(np.int16),
        "products": np.einsum("ij,kj->ik", x, x) + x.dot(x.T),
        "outer": np.outer(n, n),
        "dot": np.dot(cube, cube),
        "det": np.linalg.det(cube),
        "by size": x.sum(0) / x.shape[0] + x.size,
    }


def matrices(x, n, rate):
    cube, truths = x.reshape(-1, 2, 2), x > 0
    made = {(k, "diagonal"): np.diag(x, k) for k in (0, 2, -1, 9, -9)}
    made |= {(k, "matrix"): np.diag(n, k) for k in (0, 2, -1)}
    made |= {order: np.linalg.norm(x, order, 1) for order in (0, 1, 2, 3, np.inf, -np.inf)}
    return made | {
        "frobenius": np.linalg.norm(x, "fro"),
        "trace": x.trace(1) + np.trace(cube, 0, 2, 1),
        "diagonals": cube.diagonal(0, 0, 2),
        "moving triangle": np.triu(x, n[1] + 1),
        "tensordot": np.tensordot(cube, cube, ([0, 2], [0, 1])) + np.tensordot(x.T, x, 1)[:2, :2],
        "no pairs": np.tensordot(n, x, 0),
        "bool products": truths.dot(truths.T) ^ np.einsum("ij,kj", truths, ~truths, optimize=True),
        "bool steps": np.diff(np.outer(truths, truths)),
        "scaled": np.dot(x, 2.0),
        "side by side": np.hstack([x, np.column_stack([n, x]), np.vstack([x[1:], x[0]])]),
        "end to end": np.hstack([n, 7, n]),
    }


def choices(x, n, rate):
    holes = np.where(x > 1, np.nan, x / n[:, None])
    return {
        "mended": np.nan_to_num(holes),
        "mended as told": np.nan_to_num(holes, nan=1, posinf=2, neginf=3),
        "close": np.isclose(holes, holes * (1 + x / 1e5)),
        "close or nan": np.isclose(holes, holes.round(1), atol=0.02, equal_nan=True),
        "places": np.stack(np.where(x > 0)),
        "bounded": np.clip(x, a_min=0, a_max=rate),
        "counted": np.count_nonzero(x > 0, axis=1),
        "median": np.median(x) + np.median(x, 0) + np.median(holes, 1, keepdims=True),
        "median of planes": np.median(x.reshape(-1, 2, 2), (2, 0), keepdims=True),
        "median of the huge": np.median(abs(x[:, 0]) * 0 + np.float32(3e38)),
        "variance in integers": np.var(n * 3, dtype=int, ddof=round(rate * 4)),
        "median of integers": np.median(n),
        "wide variance": x.var(dtype=np.float64),
        "sorted": np.sort(np.copy(x), kind="stable"),
        "divided": np.stack(divmod(x, rate) + divmod(3, x)),
        "rounded number": n * round(rate * 10) * round(rate, 1),
        "truths count": x * ((x.shape[0] > 1) + (rate < 1)) * ((rate > 0) * 2.5),
    }


@pytest.mark.parametrize("function", [operators, reductions, shapes, matrices, choices])
@pytest.mark.parametrize("free", [None, {"x": {0: "rows"}, "n": {0: "rows"}}])
def test_methods_and_functions(function, free, backend):
    x, n = normal(3, 4, dtype=np.float32), np.array([5, 0, -3], np.int32)
    assert_like_numpy(function, x, n, 0.25, backend=backend, free=free)


def test_functions_on_plain_arrays_run_eagerly():
    x = normal(2, 5, dtype=np.float32)
    weights = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_same(tk.ops.softmax(x), weights)
    assert_same(tk.ops.logsumexp(x, 1), np.log(np.exp(x).sum(1)))
    assert_same(tk.ops.one_hot([2, 0], 3), np.eye(3, dtype=np.float32)[[2, 0]])
    assert_same(tk.ops.eye(2, 3, 1), np.eye(2, 3, 1))
    assert_same(tk.ops.arange(0, 1, 0.25), np.arange(0, 1, 0.25))
    assert_same(tk.ops.full((2,), 7), np.full((2,), 7))
    with pytest.raises(tk.RunError, match="index 3 is out of range"):
        tk.ops.one_hot([3], 3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_logarithms_of_powers_are_exact(dtype, backend):
    twos = np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp).astype(dtype)
    tens = np.arange(np.finfo(dtype).precision + 1).astype(dtype)
    assert (tk.jit(np.log2, backend=backend)(np.exp2(twos)) == twos).all()
    assert (tk.jit(np.log10, backend=backend)(10**tens) == tens).all()


def test_logarithms_of_a_powers_neighbours_are_not_whole(backend):
    def floors(singles, double):
        return {"2": np.log2(singles) // 1, "10": np.log10(singles) // 1, "": np.log2(double) // 1}

    singles = np.array([2**19 - 1, 2**20 - 1, 999_998], np.float32)
    assert_like_numpy(floors, singles, np.array(2.0**47 - 1), backend=backend)


@pytest.mark.parametrize("name", ["floor_divide", "logaddexp", "hypot", "arctan2", "deg2rad"])
def test_half_precision_is_rounded_once(name, backend):
    ufunc = getattr(np, name)
    operands = [normal(500, dtype=np.float16, seed=seed) * 30 for seed in range(ufunc.nin)]
    wanted = ufunc(*(x.astype(np.float64) for x in operands)).astype(np.float16)
    assert np.count_nonzero(tk.jit(ufunc, backend=backend)(*operands) != wanted) <= 1


def test_logsumexp_of_more_elements_than_half_precision_can_count():
    assert tk.ops.logsumexp(np.zeros(70_000, np.float16)) == np.float16(np.log(70_000))


def test_a_remainder_of_zero_has_the_divisors_sign(backend):
    a, b = np.array([[4.0], [-4.0], [0.0], [-0.0]]), np.array([2.0, -2.0])
    assert_like_numpy(
        lambda a, b: {"passed": 1 / (a % b), "written": 1 / (a % 2)}, a, b, backend=backend
    )


def test_softmax_over_several_axes():
    x = normal(2, 3, 4)
    for axis in None, (2, 0), ():
        weights = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
        assert_same(tk.ops.softmax(x, axis), weights)
        assert_same(tk.ops.log_softmax(x, axis), np.log(weights))


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: tk.ops.one_hot(x, 3), "must be integers"),
        (lambda x: tk.ops.one_hot([1, -1], 3), "index -1 is negative"),
        (lambda x: np.diff(x, -1), "order -1"),
        (lambda x: np.sum(x, initial=1), "'initial'; it takes x, axis, dtype, keepdims"),
        (lambda x: np.linalg.norm(np.diag(x), 2), "no norm 2 over 2 axes"),
        (lambda x: np.einsum(x, [0]), "takes a string"),
        (lambda x: tk.ops.gelu(x, "none"), "True or False"),
        (lambda x: tk.ops.max_pool(x[None, None], 2, padding=[(1, 0, 1)]), "a number or a pair"),
        (lambda x: tk.ops.apply("Softmax", x, axis="last"), "'axis' of Softmax must be int"),
        (lambda x: tk.ops.apply("Transpose", x, perm=0), "'perm' of Transpose must be tuple"),
        (lambda x: tk.ops.apply("LeakyRelu", x, alpha=x[0]), "'alpha' of LeakyRelu is traced"),
        (lambda x: x + np.ma.masked_less(np.arange(3), 1), "masked"),
        (lambda x: x.astype("floot"), "'floot' is not an element type"),
        (lambda x: x.ravel("K"), "order is 'C' or 'F', not 'K'"),
    ],
)
def test_what_would_be_misread_is_refused(function, complaint):
    with pytest.raises(tk.Error, match=complaint):
        tk.jit(function)(normal(3))


def test_windows():
    x, taps = np.arange(16.0).reshape(1, 1, 4, 4), np.ones((1, 1, 3, 3))
    padded = np.lib.stride_tricks.sliding_window_view(np.pad(x[0, 0], 1), (3, 3))
    assert_same(tk.ops.conv(x, taps, np.ones(1), padding="same")[0, 0], padded.sum((2, 3)) + 1)
    assert_same(tk.ops.conv(x, taps, stride=2, padding=1)[0, 0], padded.sum((2, 3))[::2, ::2])
    assert_same(tk.ops.max_pool(x, 2), x[..., 1::2, 1::2])
    assert_same(tk.ops.avg_pool(x, (1, 4)), x.mean(3, keepdims=True))
    assert_same(tk.ops.conv_transpose(x, taps[..., :2, :2], stride=2), x.repeat(2, 2).repeat(2, 3))


def test_an_attribute_may_be_one_of_numpys_types():
    assert_same(tk.ops.apply("Cast", np.arange(3), to=np.float32), np.arange(3, dtype=np.float32))


def test_bfloat16_is_known_by_name_in_a_new_process():
    code = "import tensorkiln as tk; print(tk.ops.zeros(2, 'bfloat16').dtype)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "bfloat16\n"


def test_an_update_may_have_extra_axes_of_size_1():
    x = normal(3)
    assert_same(tk.jit(lambda x: x.at[:2].set(x[None, None, 1:]))(x), x[[1, 2, 2]])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_statistics_of_integers_do_not_wrap(dtype, backend):
    def statistics(x):
        norms = {order: np.linalg.norm(x, order, axis=1) for order in (1, 2, np.inf)}
        return norms | {it.__name__: it(x, 1) for it in (np.mean, np.var, np.std, np.median)}

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[high] * 4, [low, high, low, low]], dtype)
    assert_like_numpy(statistics, x, backend=backend)
