"""Outputs in the memory of donated inputs: NumPy's results, and no copy where none is needed."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from traced import assert_same, normal

import tensorkiln as tk
from tensorkiln.diagnostics.replay import Replay
from tensorkiln.driver.jit.function import compile_traced
from tensorkiln.driver.options import CompileOptions
from tensorkiln.schedule.formulas import Lookup, postorder
from tensorkiln.schedule.indexing import trip_count
from tensorkiln.schedule.kernels import Map
from tensorkiln.schedule.rounds import Rounds
from tensorkiln.schedule.steps import Transfer


def put(x, key, values, adds=False):
    if not isinstance(x, np.ndarray):
        return x.at[key].add(values) if adds else x.at[key].set(values)
    x = x.copy()
    if adds:
        np.add.at(x, key, values)
    else:
        x[key] = values
    return x


def repeated(count, step, state):
    if isinstance(state, np.ndarray):
        return reduce(lambda state, i: step(i, state), range(count), state)
    return tk.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(*s)), (0, state))[1]


def chosen(i, x, *branches):
    return branches[i % 2]() if isinstance(x, np.ndarray) else tk.switch(i % 2, branches)


# Each makes a new table of two older ones.
EDITS = [
    lambda i, x, y: put(x, i, y[i - 1] / 2),
    lambda i, x, y: put(x, np.s_[1:], y[:-1]),
    lambda i, x, y: put(x, np.s_[:, i], y[i], adds=True),
    lambda i, x, y: put(x, np.s_[:, i : i + 2], y[:2].T),
    lambda i, x, y: put(x, np.s_[::2, np.array([1, 0, 1]) + i], y[:4, :3], adds=True),
    lambda i, x, y: put(x, (i, i), np.tanh(y[:i].sum())),
    lambda i, x, y: put(x.reshape(4, 16), i, y[:2].ravel()).reshape(8, 8),
    lambda i, x, y: put(x, np.argmax(y[i] + np.arange(8) / 1000), y[0]),
    lambda i, x, y: x - y / 4,
    lambda i, x, y: x - y.T @ np.tanh(y) / 8,
    lambda i, x, y: np.sin(x) + y[::-1] / 2,
    lambda i, x, y: x - x.mean(1, keepdims=True) + y[i],
    lambda i, x, y: x.T,
    lambda i, x, y: np.sort(x, 0) + y[0, 0],
    lambda i, x, y: np.concatenate([x[1:], y[:1]]),
    lambda i, x, y: np.concatenate([x[:2], y[5:], x[:1], x[6:]]),
    lambda i, x, y: np.hstack([x[:, :i], y[:, :2] / 2, x[:, i + 2 :]]).reshape(x.shape),
    lambda i, x, y: chosen(i, x, lambda: x, lambda: put(x, i, y[0])),
    lambda i, x, y: chosen(i, x, lambda: put(x, 0, y[1]), lambda: y),
    lambda i, x, y: repeated(i, lambda j, t: put(t, j, t[j - 1] - y[j]), x),
    lambda i, x, y: repeated(i, lambda j, t: t / 2 + y, x),
]


@pytest.mark.filterwarnings("ignore:.*finds no result of its type")
@pytest.mark.parametrize("seed", range(24))
def test_random_updates(seed):
    """Any output may be aliased to any input, and may also be returned again."""
    generator = np.random.default_rng(seed)
    edits = generator.integers([len(EDITS), 4, 6], size=(generator.integers(1, 7), 3))
    returned = generator.integers(len(edits) + 2, size=4)

    def function(a, b, c, i):
        tables = [c, b, a]
        for edit, x, y in edits:
            tables.append(
                EDITS[edit](i, tables[-1 - x % len(tables)], tables[-1 - y % len(tables)])
            )
        return [tables[-1 - it] for it in returned]

    inputs = {name: normal(8, 8, seed=number) for number, name in enumerate("abc")}
    free = {name: {0: "n", 1: "n"} for name in inputs if seed % 3 == 0}
    traced = tk.jit(function, free=free, donate_argnums=(0, 1))
    outputs = generator.permutation(4)
    aliases = tuple((f"output.{it}", name) for it, name in zip(outputs, "ab", strict=False))
    aliases = traced.program(**inputs, i=0)._compiled.options.aliases if seed % 2 else aliases
    model = compile_traced(traced.graph(**inputs, i=0), CompileOptions(aliases=aliases))
    for i in 3, 0, 2:
        wanted = [it.copy() for it in function(**inputs, i=i)]
        _, results = model.run(inputs | {"i": np.array(i)})
        assert all(results[output] is inputs[name] for output, name in aliases)
        assert_same(np.stack(list(results.values())), wanted)
        assert_same(inputs["c"], normal(8, 8, seed=2))


def whole_passes(function, state, *arguments, **options):
    """The steps that write as much as the state, once the results have matched the reference's."""
    wanted = tk.jit(function, backend="reference")(state, *arguments)
    donating = tk.jit(function, donate_argnums=0, **options)
    tk.ops.tree_map(assert_same, donating(state, *arguments), wanted)
    model = donating.program(state, *arguments)._compiled
    replay = Replay(model, model.default)
    plan = replay.schedule(replay.finished_graph())
    whole = plan.inputs[0].type

    def is_whole(step):
        if isinstance(step, Transfer):
            return step.nbytes == whole.nbytes
        if isinstance(step, Rounds):
            return any(is_whole(it) for it in step.stages if isinstance(it, Map | Transfer))
        if isinstance(step, Map):
            return trip_count(step.loops) == whole.size
        return any(it.type.size == whole.size for it in step.writes)

    return sum(map(is_whole, plan.steps))


def old_and_new_readers(x, i):
    new = x.at[:, i].set(x[:, i - 1] * 2)
    return new, new[:, :i].sum() + x[:, i].sum() + x[0, : i + 1].sum()


SCATTERS = [
    lambda x, i: x.at[:, i + np.arange(2)].set(1).at[0, :, i].add(2).at[..., i:5, ::2].max(0),
    lambda x, i: x.reshape(-1, 8).at[i].multiply(3).reshape(x.shape),
    lambda x, i: repeated(i, lambda j, t: t.at[:, j].add(t[:, j - 1]), x.at[0, 0].set(1)),
    lambda x, i: tk.switch(i > 0, [lambda: x, lambda: x.at[1, i].set(x[0, i])]),
    old_and_new_readers,
    lambda x, i: np.concatenate([x[:, :i], -x[:, :2], x[:, i + 2 :]], 1),
    lambda x, i: np.concatenate([x[..., :1], x[..., 6:], x[..., 3:7], x[..., :1]], -1),
]


@pytest.mark.parametrize("function", SCATTERS)
def test_a_scatter_costs_what_it_writes(function):
    assert whole_passes(function, normal(2, 50, 8), 3, free={"x": 1}) == 0


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_concatenation_that_outgrows_its_input_writes_nothing(backend):
    @tk.jit(donate_argnames="cache", free={"cache": 0, "new": 0}, backend=backend)
    def splice(cache, new, n):
        return np.concatenate([cache[:n], new, cache[n + new.shape[0] :]])

    cache = np.zeros(6)
    for n, count in (4, 2), (-5, 1), (6, 0):
        assert splice(cache, np.full(count, float(n)), n) is cache
    for _ in range(2):
        with pytest.raises(tk.ShapeError, match=r"needs 7 rows, but the tensor .* has 6$"):
            splice(cache, np.ones(2), 5)
    assert cache.tolist() == [0, -5, 0, 0, 4, 4]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_not_widened_for_a_scatter(dtype):
    def function(x, i):
        return x.at[i].add(x[0]).at[i + np.array([1, 2, 1])].max(x[:3]).at[:, i].set(1)

    assert whole_passes(function, normal(50, 8, dtype=dtype), 3) == 0


@pytest.mark.parametrize("free", [{}, {"x": (0, 1)}])
def test_slices_are_written_without_looking_up_indices(free):
    def function(x, i):
        return x.at[::-2, i : i + 3].add(1).at[:, 1::4].set(0).at[5, 7:2:-1].max(i)

    x = normal(9, 40)
    assert whole_passes(function, x, 3, free=free) == 0
    model = tk.jit(function, donate_argnums=0, free=free).program(x, 3)._compiled
    replay = Replay(model, model.default)
    *_, first, second, _ = replay.schedule(replay.finished_graph()).steps
    assert not any(isinstance(it, Lookup) for it in postorder([first.body, second.body]))


def test_attention_reads_the_caches_where_they_are():
    def step(caches, x, length):
        keys, values = caches
        for layer in range(3):
            keys = keys.at[layer, :, :, length].set(x[:, :, 0])
            values = values.at[layer, :, :, length].set(x[:, :, 0] * 2)
            x = x + tk.ops.attention(x, keys[layer], values[layer], length=length + 1)
        return (keys, values), x

    caches = [normal(3, 1, 2, 30, 16, dtype=np.float32, seed=seed) for seed in range(2)]
    x, free = normal(1, 2, 1, 16, dtype=np.float32), {"caches": {3: "capacity"}}
    assert whole_passes(step, caches, x, 7, free=free) == 0


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda s, g: (s[0] - g / 8, s[1]), 1),
        (lambda s, g: (s[0] - (velocity := s[1] / 2 + g), velocity), 2),
        (lambda s, g: (s[0] - g, (s[0] + s[1]) / 2), 2),
        (lambda s, g: (s[0] + s[1], s[1] - s[0]), 3),
        (lambda s, g: (s[0].T, s[1]), 2),
    ],
)
def test_other_updates_are_copied_only_if_the_old_value_is_still_needed(function, passes):
    state = [normal(40, 40, seed=seed) for seed in range(2)]
    assert whole_passes(function, state, normal(40, 40, seed=2)) == passes


def test_a_product_is_subtracted_in_place_however_it_is_blocked():
    w, x, g = normal(70, 90), normal(70, 3000), normal(3000, 90)
    assert whole_passes(lambda w, x, g: w - x @ g / 64, w, x, g) == 1
