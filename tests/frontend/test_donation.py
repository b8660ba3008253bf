"""`jit` with donated arguments: what is overwritten, what is spared, and what a failure leaves."""

import gc
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
from traced import assert_same, normal

import tensorkiln as tk
from tensorkiln.driver import donation

pytestmark = pytest.mark.filterwarnings("error")


def appended(cache, position, rows):
    cache = {name: it.at[:, position].set(rows) for name, it in cache.items()}
    return cache["k"].sum() + cache["v"][:, position].sum(), cache


def new_cache(length=40):
    return {"k": np.zeros((2, length, 8)), "v": np.zeros((2, length, 8))}


def test_a_cache_is_updated_in_its_own_arrays(backend):
    step = tk.jit(appended, donate_argnames="cache", free={"cache": 1}, backend=backend)
    for length in 40, 9:
        cache, wanted = new_cache(length), np.zeros((2, length, 8))
        for position in range(3):
            wanted[:, position] = rows = normal(2, 8, seed=position)
            total, result = step(cache, position, rows)
            assert all(result[name] is cache[name] for name in cache)
            assert_same(cache["v"], wanted)
            assert_same(total, wanted.sum() + rows.sum())
    assert step(cache=cache, position=0, rows=rows)[1]["k"] is cache["k"]


def test_a_method_donates_by_position():
    class Counter:
        @tk.jit(donate_argnums=1)
        def add(self, counts, i):
            return counts.at[i].add(1)

    counts, counter = np.zeros(5), Counter()
    for i in 1, 1, -1:
        assert counter.add(counts, i) is counts
    assert counts.tolist() == [0, 2, 0, 0, 1]


def test_weights_and_moments_each_keep_their_arrays():
    optimizer, x = tk.Adam(0.1), normal(16, 40)

    def train(weights, state, x):
        gradients = tk.grad(lambda it: (np.tanh(x @ it["w"] + it["b"]) ** 2).sum())(weights)
        weights, state = optimizer.step(weights, gradients, state)
        return gradients, state, weights

    def start():
        weights = {"w": normal(40, 50) / 9, "b": normal(50)}
        return weights, optimizer.init(weights)

    donating, plain = tk.jit(train, donate_argnums=(0, 1)), tk.jit(train)
    (weights, state), (wanted, wanted_state) = start(), start()
    for _ in range(3):
        donating(weights, state, x)
        _, wanted_state, wanted = plain(wanted, wanted_state, x)
    tk.ops.tree_map(assert_same, (weights, state), (wanted, wanted_state))
    steps = (it.program(weights, state, x).explain().steps for it in (donating, plain))
    assert len(next(steps)) == len(next(steps))


def test_inside_a_trace_donation_has_no_effect():
    inner, x = tk.jit(lambda x: x.at[0].set(9), donate_argnums=0), np.zeros(3)
    assert tk.jit(lambda x: inner(x) + x + 1)(x).tolist() == [10, 1, 1]
    assert not x.any()


def test_numbers_and_tensors_can_be_donated():
    step = tk.jit(lambda state: [it + 1 for it in state], donate_argnums=0)
    tensor = tk.Tensor.zeros((1, 3, 2, 2))
    assert [it.sum() for it in step([1, np.float32(2), tensor])] == [2, 3, 12]
    assert np.asarray(tensor).all()
    with pytest.warns(tk.Notice, match="'state.0' is packed"):
        assert step([tensor.to("NC4HW4")])[0].sum() == 24


def test_an_argument_that_no_result_fits_is_left_alone():
    x = np.ones(4)
    with pytest.warns(tk.Notice, match=r"'x' finds no result of its type, float64\[4\]") as seen:
        assert tk.jit(lambda x: x[1:] * 2, donate_argnums=0)(x).tolist() == [2, 2, 2]
    assert seen[0].filename == __file__
    assert x.tolist() == [1] * 4


def test_bad_options_are_refused():
    for options in {"donate_argnames": "y"}, {"donate_argnums": 1}, {"donate_argnums": 0.5}:
        with pytest.raises(tk.OptionError, match="the donated argument"):
            tk.jit(lambda x: x, **options)
    with pytest.raises(tk.OptionError, match="both static and donated"):
        tk.jit(lambda x: x, donate_argnums=0, static_argnames="x")


def read_only(x):
    x.flags.writeable = False
    return x


UNFIT = {
    "is read-only": lambda x: (read_only(x[:100]), x[100:]),
    "is not dense": lambda x: (x[::2], np.ones(100)),
    "is not dense, aligned and native": lambda x: (x[:100].astype(">f8"), x[100:]),
    "shares memory": lambda x: (x[:100], x[50:150]),
    "shares memory with": lambda x: (x[100:],) * 2,
}


def test_an_array_that_cannot_be_overwritten_is_copied():
    function, memory = tk.jit(lambda x, y: x + y[::-1], donate_argnums=0), normal(200)
    for _ in range(2):  # the second time, its types have run before
        for reason, arguments in UNFIT.items():
            x, y = arguments(memory)
            with pytest.warns(tk.Notice, match=reason):
                assert_same(function(x, y), x + y[::-1])
            assert_same(memory, normal(200))
    function(memory[:100], memory[100:])
    assert_same(memory[:100], normal(200)[:100] + normal(200)[:99:-1])


def test_an_array_that_is_donated_twice_or_captured_is_spared():
    x = np.ones(100)
    twice = tk.jit(lambda a, b: (a + 1, b * 5), donate_argnums=(0, 1))
    capturing = tk.jit(lambda a: a + x, donate_argnums=0)
    for _ in range(2):
        with pytest.warns(tk.Notice, match="shares memory"):
            assert [it[0] for it in (*twice(x, x), capturing(x))] == [2, 5, 2]
    assert (x == 1).all()


def test_a_program_overwrites_nothing_even_when_saved_or_pickled(tmp_path):
    step, cache = tk.jit(appended, donate_argnames="cache"), new_cache()
    program = step.program(cache, 3, np.ones((2, 8)))
    program.save(tmp_path / "step.kiln")
    loaded = [tk.load_program(tmp_path / "step.kiln", machine_code=it) for it in (True, False)]
    compiled = tk.compile(step.graph(cache, 3, np.ones((2, 8))))
    inputs = {"cache.k": cache["k"], "cache.v": cache["v"], "position": 3, "rows": np.ones((2, 8))}
    for each in program, pickle.loads(pickle.dumps(program)), compiled, *loaded:
        assert each.run(inputs)["output.0"] == each.run_async(inputs).wait()["output.0"] == 32
    assert program.check(inputs)
    assert not cache["k"].any()


def test_a_profile_repeats_a_run_that_advances_a_position():
    def step(table, position, square):
        return table.at[position].set(1), position + 1, square.T

    arguments = np.zeros(2), np.array(0), np.eye(9)
    program = tk.jit(step, donate_argnums=(0, 1, 2)).program(*arguments)
    inputs = dict(zip(["table", "position", "square"], arguments, strict=True))
    profile = program.profile(inputs, seconds=0)
    assert len(profile.kernels) == len(program.explain().steps)
    assert "Copy" in profile.to_html()
    assert program.explain().declined()
    assert not arguments[0].any()


# Failures


def test_a_failure_before_the_first_write_leaves_the_state_usable(backend):
    def step(count, total, first, second, i, j, rows):
        return count + 1, total + 1, first.at[i].set(rows), second.at[:, j + count].add(1)

    function = tk.jit(step, donate_argnums=range(4), free={"rows": 0}, backend=backend)
    state = np.array(0), np.zeros(99), np.zeros((4, 3)), np.zeros((3, 4))
    good, bad, rows = np.array([0, 1]), np.array([0, 4]), np.ones((2, 3))
    for arguments in (bad, good, rows), (good, bad, rows), (good, good, np.ones((3, 3))):
        with pytest.raises(tk.Error, match=r"index 4 is out of range|broadcast") as caught:
            function(*state, *arguments)
        assert "half written" not in str(caught.value)
        assert not any(it.any() for it in state)
    function(*state, good, good, rows)
    assert [it.sum() for it in state] == [1, 99, 6, 6]


def counted(table, rounds):
    def step(state):
        i, table = state
        return i + 1, table.at[i % 8].add(1)

    return tk.while_loop(lambda state: state[0] < rounds, step, (0, table))[1]


def assert_refused_until_refilled(function, table):
    for view in table, table[:], tk.Tensor(table):
        with pytest.raises(tk.InputError, match="a failed run may have left 'table' half written"):
            function(view, 0)
    assert function(np.zeros_like(table), 3).sum() == 3
    function.refilled(table[1:])
    with pytest.raises(tk.InputError, match="half written"):
        function.run_async(table, 0)
    table[...] = 0
    function.refilled({"table": table})
    assert function(table, 3).sum() == table.sum() == 3


def test_a_failure_after_it_names_the_arrays_which_are_then_refused():
    function, table = tk.jit(counted, donate_argnames="table"), np.zeros(5)
    for _ in range(2):
        with pytest.raises(tk.RunError, match=r"out of range.*\n  'table' may be half written"):
            function(table, 6)
        assert_refused_until_refilled(function, table)


def test_freed_memory_is_not_half_written():
    function, table = tk.jit(counted, donate_argnames="table"), np.zeros(5)
    gc.collect()
    before = len(donation._half_written)
    with pytest.raises(tk.RunError):
        function(tk.Tensor(table[:]), 6)
    gc.collect()
    assert len(donation._half_written) == before + 1
    del table
    assert len(donation._half_written) == before


def test_another_librarys_tensor_stays_half_written():
    class Foreign:
        def __init__(self):
            self.memory = bytearray(40)

        def __array__(self, dtype=None, copy=None):
            return np.frombuffer(self.memory)

    function, table = tk.jit(counted, donate_argnames="table"), Foreign()
    with pytest.raises(tk.RunError):
        function(table, 6)
    gc.collect()
    with pytest.raises(tk.InputError, match="half written"):
        function(table, 1)


def wait_until_written(table):
    while not table.any():
        time.sleep(0.001)


def test_an_asynchronous_run_owns_the_state_and_may_be_cancelled():
    function, table = tk.jit(counted, donate_argnames="table"), np.zeros(8)
    assert function.run_async(table, 0).wait() is table
    run = function.run_async(table, 2**62)
    wait_until_written(table)
    with pytest.raises(tk.InputError, match="another run is overwriting 'table'"):
        function(table, 1)
    assert run.cancel()
    with pytest.raises(tk.Cancelled, match="'table' may be half written"):
        run.wait()
    assert_refused_until_refilled(function, table)


def test_ctrl_c_names_the_arrays_too():
    function, table = tk.jit(counted, donate_argnames="table"), np.zeros(8)

    def interrupt():
        wait_until_written(table)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt, match="'table' may be half written"):
            function(table, 2**62)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_refused_until_refilled(function, table)
