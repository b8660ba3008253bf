"""Large outputs take the memory of those that were dropped, and of no others."""

import gc

import numpy as np
import pytest

import tensorkiln as tk

ROWS = np.arange(2**17, dtype=np.float32)
FUNCTIONS = {
    "sized by shapes": lambda x, count: x + count,
    "sized by data": lambda x, count: x[:count] + count,
    "returned twice": lambda x, count: [x[:count] + count] * 2,
}


def call(function, count):
    results = function(ROWS[:count], count)
    return results[-1] if isinstance(results, list) else results


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_output_is_not_overwritten_while_a_view_of_it_lives(name):
    function, generator = tk.jit(FUNCTIONS[name], free={"x": 0}), np.random.default_rng(0)
    kept = []
    for count in generator.choice([0, 9, 40_000, 40_001, 41_000, 2**17], 60).tolist():
        view = call(function, count)[::2]
        kept = [it for it in [*kept, (count, view)] if generator.random() < 0.6]
        for size, it in [*kept, (count, view)]:
            np.testing.assert_array_equal(it, ROWS[:size:2] + size)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_growing_output_alternates_between_two_blocks(name, monkeypatch):
    monkeypatch.setattr("tensorkiln.runtime.frame_pool.IDLE_SECONDS", 3600)
    function, addresses = tk.jit(FUNCTIONS[name], free={"x": 0}), []
    for count in range(40_000, 48_000, 1000):
        addresses.append((_latest := call(function, count)).ctypes.data)
    assert len(set(addresses[1:5])) == 2


@pytest.mark.parametrize(("count", "is_pooled"), [(1, False), (6, True)])
def test_outputs_of_one_size_are_pooled_only_if_they_are_many(count, is_pooled):
    function = tk.jit(lambda x: [x + number for number in range(1, count + 1)])
    kept, latest = function(ROWS), function(ROWS + 1)
    assert [it.flags.owndata for it in latest] == [not is_pooled] * count
    np.testing.assert_array_equal(kept, [ROWS + number for number in range(1, count + 1)])


def test_reused_memory_is_not_taken_for_half_written_state():
    def fail_late(x, n):
        return tk.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1].at[s[0]].set(0)), (0, x))

    grow = tk.jit(FUNCTIONS["sized by data"])
    update = tk.jit(fail_late, donate_argnums=0)
    with pytest.raises(tk.RunError, match="half written"):
        update(grow(ROWS, 40_000), 40_001)
    gc.collect()
    assert update(grow(ROWS, 40_000), 1)[1][:2].tolist() == [0, 40_001]
