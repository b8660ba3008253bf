import copy
import pickle
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from traced import assert_same, normal

import tensorkiln as tk

Pair = namedtuple("Pair", "left right")


def counting(function, **options):
    traces = []

    def counted(x, y=1):
        traces.append(x)
        return function(x, y)

    return tk.jit(counted, **options), traces


def test_arguments_and_results_are_pytrees(backend):
    @tk.jit(backend=backend)
    def mix(pair, table, *, scale=None):
        return {"b": [pair.left + table["w"][1], None], "a": Pair(2, pair.right * scale)}

    x = normal(3)
    for _ in range(2):
        made = mix(Pair(x, x + 1), {"w": (None, x)}, scale=2.0)
        assert list(made) == ["b", "a"]
        assert made["b"][1] is None
        assert_same(made["b"][0], x + x)
        assert_same(made["a"].right, (x + 1) * 2)
        assert_same(made["a"].left, 2)


def test_one_compile_for_each_signature():
    scale, traces = counting(lambda x, y: x * y)
    x = normal(3, 4)
    for given, y in (x, 2), (x + 1, 3), (np.asfortranarray(x), 4), (x.astype(">f8"), 5), (x, 6):
        assert_same(scale(given, y), x * y + (given - x) * y)
    assert len(traces) == 1
    for given, y in (x[:2], 2), (x.astype(np.float32), 2), (x, 2.5), (x, True), (x, np.int64(2)):
        assert_same(scale(given, y), given * y)
    assert len(traces) == 6


def test_free_sizes_cost_no_compile_and_named_ones_must_agree():
    add, traces = counting(lambda x, y: (x + y).mean(0), free={"x": {0: "n"}, "y": {0: "n"}})
    for rows in 1, 5, 33:
        assert_same(
            add(normal(rows, 2), normal(rows, 1)), (normal(rows, 2) + normal(rows, 1)).mean(0)
        )
    assert len(traces) == 1
    for _ in range(2):
        with pytest.raises(tk.InputError, match="the size n is 2 in input 'x', but 3 in input 'y'"):
            add(normal(2, 2), normal(3, 1))
    with pytest.raises(tk.OptionError, match="no argument 'z'"):
        tk.jit(lambda x: x, free={"z": 0})(normal(2))


def test_static_arguments_are_part_of_the_signature():
    @tk.jit(static_argnames="axis", static_argnums=1)
    def total(x, factor, mode="plain", axis=0):
        return (x if mode == "plain" else abs(x)).sum(axis) * factor

    x = np.array([[1, -2], [3, 4]])
    for _ in range(2):
        assert_same(total(x, 1), x.sum(0))
        assert_same(total(x, 1.0), x.sum(0) * 1.0)
        assert_same(total(x, factor=2, axis=1), x.sum(1) * 2)
        assert_same(total(x, 2, "absolute", 1), abs(x).sum(1) * 2)


def test_results_are_new_arrays_and_closed_over_ones_are_frozen():
    table, x = np.ones(3), normal(3)
    both = tk.jit(lambda x: (x, x, x + table))
    first, second, _ = both(x)
    assert not np.shares_memory(first, x)
    assert not np.shares_memory(first, second)
    table[:] = 5
    assert_same(both(x)[2], x + 1)


def test_methods_nesting_and_threads():
    class Model:
        @tk.jit
        def double(self, x):
            return tk.jit(lambda y: y + x)(x)

    model = Model()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: model.double(np.full(4, n)), range(40)))
    assert_same(np.stack(results), np.arange(40).repeat(4).reshape(40, 4) * 2)


def test_the_graph_and_the_program_are_available(tmp_path):
    @tk.jit(free={"batch.x": {0: "rows"}})
    def score(batch, w):
        return {"score": tk.ops.tanh(batch["x"] @ w)}

    x, w = normal(2, 3), normal(3)
    graph = score.graph({"x": x}, w)
    assert [f"{it.name} {it.type}" for it in graph.inputs] == [
        "batch.x float64[rows, 3]",
        "w float64[3]",
    ]
    assert all("test_jit.py" in node.origin.source for node in graph)
    score.program({"x": x}, w).save(tmp_path / "score.kiln")
    for program in (
        tk.load_program(tmp_path / "score.kiln"),
        tk.compile(pickle.loads(pickle.dumps(graph))),
    ):
        assert_same(program.run({"batch.x": x[:1], "w": w})["score"], np.tanh(x[:1] @ w))


def test_an_error_shows_the_line_and_where_the_operands_were_made():
    def broken(x):
        hidden = tk.ops.relu(x)
        return hidden @ x

    with pytest.raises(tk.ShapeError) as caught:
        tk.jit(broken)(normal(2, 3))
    line = broken.__code__.co_firstlineno
    assert f"test_jit.py:{line + 2} `return hidden @ x`: inner sizes differ" in str(caught.value)
    assert f"from relu at test_jit.py:{line + 1}" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "tk.switch"),
        (lambda x: x if x.shape[0] == 3 else -x, "tk.switch"),
        (lambda x: [x for _ in range(x.argmax())], "tk.while_loop"),
        (lambda x: list(x), "is free"),
        (lambda x: float(x[0]), "not known until the run"),
        (lambda x: np.asarray(x), "tk.ops"),
        (lambda x: np.unique(x), "cannot be traced"),
        (lambda x: x.__setitem__(0, 1), r"x\.at"),
        (lambda x: np.ones(3).__iadd__(x), r"a = a \+ b"),
        (lambda x: np.ones(3).__setitem__(0, x[0]), r"asarray\(a\)\.at"),
        (lambda x: np.zeros(x.shape), "tk.ops.zeros"),
        (lambda x: x.sum().item(), "return it"),
        (lambda x: f"{x.sum():.2f}", "return it"),
        (lambda x: x.sum(x.argmax()), "static"),
        (lambda x: np.split(x, x.argmax()), "static"),
        (lambda x: tk.ops.layer_norm(x, epsilon=x[0]), "static"),
        (lambda x: np.linalg.trace(np.diag(x)), "cannot be traced"),
        (lambda x: np.emath.sqrt(x), "cannot be traced"),
    ],
)
def test_what_cannot_be_traced_says_what_to_do(function, advice):
    with pytest.raises(tk.TracingError, match=rf"test_jit.py:\d+.*`: .*{advice}"):
        tk.jit(function, free={"x": 0})(normal(3))


def test_bad_arguments_and_results():
    kept = []
    tk.jit(lambda x: kept.append(x) or x)(1.0)
    for use in lambda: kept[0] + 1, lambda: tk.jit(lambda y: y + kept[0])(1.0):
        with pytest.raises(tk.GraphError, match="used outside the function"):
            use()
    with pytest.raises(tk.InputError, match=r"argument 'x' cannot be traced.*complex128"):
        tk.jit(lambda x: x)(np.ones(2, complex))
    with pytest.raises(tk.DTypeError, match="this str cannot be used"):
        tk.jit(lambda x: "text")(1.0)
    with pytest.raises(tk.InputError, match="must be hashable"):
        tk.jit(lambda x: 1)({1, 2})


def test_repeated_calls_tell_static_arguments_apart():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @tk.jit(static_argnames="times")
        def apply(self, x, times, how):
            return getattr(np, how)(x * self.factor * times)

    x, scalers = np.arange(3), [Scaler(2), Scaler(3)]
    for scaler, times, how in 2 * list(product(scalers, [1, 1.0, 2], ["sum", "max"])):
        wanted = getattr(np, how)(x * scaler.factor * times)
        assert_same(scaler.apply(x, times, how), wanted)
        assert_same(scaler.apply(x, how=how, times=times), wanted)
    with pytest.raises(tk.OptionError, match="static argument 1"):
        tk.jit(lambda x: x, static_argnums=1)


def test_an_array_that_is_used_many_times_is_kept_once_unless_it_changes():
    weights = normal(8, 8)

    def layers(x):
        for _ in range(5):
            x = x @ weights
        weights[0] = 0
        return x @ weights

    assert len(tk.jit(layers).graph(normal(8)).constants()) == 2


def test_numpy_finds_every_function_without_the_help_of_an_import():
    script = """
import numpy as np, tensorkiln as tk
from tensorkiln.frontend.tracer import OPERATIONS
before = set(OPERATIONS)
assert tk.jit(lambda x: np.triu(x).trace())(np.ones((2, 2))) == 2
tk.ops.add
assert before == set(OPERATIONS), set(OPERATIONS) - before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_element_type_is_an_argument_like_a_string():
    convert = tk.jit(lambda x, dtype: x.astype(dtype))
    for dtype in 2 * [np.int8, np.float32, np.dtype("uint8")]:
        assert_same(convert(np.arange(3), dtype), np.arange(3, dtype=dtype))


def test_a_deep_copy_of_a_tree_is_still_traced():
    assert_same(tk.jit(lambda tree: copy.deepcopy(tree)["w"] + 1)({"w": np.zeros(2)}), np.ones(2))


def test_nothing_is_saved_under_the_name_of_another_format(tmp_path):
    function, model = tk.jit(np.tanh), tmp_path / "model.ONNX"
    model.write_bytes(b"precious")
    for save in (
        lambda: tk.save(function.graph(1.0), model),
        lambda: tk.save(function.graph(1.0), tmp_path / "graph.kiln"),
        lambda: tk.save_checkpoint({"w": np.ones(1)}, model),
        lambda: function.program(1.0).save(model),
    ):
        with pytest.raises(tk.OptionError, match="another format's name"):
            save()
    assert [it.read_bytes() for it in tmp_path.iterdir()] == [b"precious"]


def test_a_constant_past_the_limit_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.ones(1), (2**20, 2**20))
    with pytest.raises(tk.LimitError):
        tk.jit(lambda x: x + huge)(1.0)


def test_products_of_free_sizes_stay_formulas_in_shapes():
    @tk.jit(free={"x": (0, 1, 2)}, backend="reference")
    def flattened(x):
        batch, length, width = x.shape
        count = batch * length * width

        def step(state):
            return state[0] + 1, state[1] + x.reshape(count // 2, 2).reshape(count)

        return tk.while_loop(lambda state: state[0] < 2, step, (0, x.reshape(count)))[1]

    x = np.arange(24.0).reshape(2, 3, 4)
    assert (flattened(x) == 3 * x.ravel()).all()
    assert "ReadSizes" not in str(flattened.graph(x))


def test_arithmetic_on_a_free_size_wraps_as_int64_does(backend):
    def hashes(n):
        return n * 6364136223846793005 % 7, n**8 // 11, n * 2**40 * 2**20 > 0

    found = tk.jit(lambda x: hashes(x.shape[0]), free={"x": 0}, backend=backend)(np.zeros(300))
    assert list(found) == [it[0] for it in hashes(np.array([300]))]


def test_a_compiled_function_can_be_pickled():
    negate = tk.jit(np.negative)
    assert negate(np.ones(2)).tolist() == [-1, -1]
    assert pickle.loads(pickle.dumps(negate))(np.ones(3)).tolist() == [-1, -1, -1]
