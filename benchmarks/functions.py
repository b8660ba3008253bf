"""Measure traced functions beside NumPy, numexpr and JAX, and print a table in Markdown."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable

import numpy as np
from harness import in_new_process, print_headings, print_row

SIZES = {"16M elements": 2**24, "48 elements": 48}
ROUNDS = 5


def expression(in1, in2, sqrt=np.sqrt):
    """The example of ADE's tutorial."""
    return sqrt((in1 + in2 + 1) * 3 - (in2 + 2 - 4))


def with_tensorkiln(in1: np.ndarray, in2: np.ndarray) -> Callable[[], object]:
    import tensorkiln as tk

    compiled = tk.jit(expression)
    return lambda: compiled(in1, in2)


def with_numpy(in1: np.ndarray, in2: np.ndarray) -> Callable[[], object]:
    return lambda: expression(in1, in2)


def with_numexpr(in1: np.ndarray, in2: np.ndarray) -> Callable[[], object]:
    import numexpr

    signature = [("in1", float), ("in2", float)]  # to numexpr, `float` means float32
    compiled = numexpr.NumExpr("sqrt((in1 + in2 + 1) * 3 - (in2 + 2 - 4))", signature)
    return lambda: compiled(in1, in2)


def with_jax(in1: np.ndarray, in2: np.ndarray) -> Callable[[], object]:
    """Its inputs are its own arrays already, so that no copy is timed."""
    import jax

    compiled = jax.jit(lambda in1, in2: expression(in1, in2, jax.numpy.sqrt))
    own = jax.device_put((in1, in2))
    return lambda: compiled(*own).block_until_ready()


IMPLEMENTATIONS = {
    "tensorkiln": with_tensorkiln,
    "NumPy": with_numpy,
    "numexpr": with_numexpr,
    "`jax.jit`": with_jax,
}


def seconds(name: str, size: int) -> float:
    in1, in2 = np.random.default_rng(0).random((2, size), np.float32)
    call = IMPLEMENTATIONS[name](in1, in2)
    result = np.asarray(call())
    np.testing.assert_allclose(result, expression(in1, in2), rtol=1e-6, strict=True)
    calls = max(10**5 // size, 1)
    return statistics.median(timeit.repeat(call, number=calls, repeat=15)) / calls


def main() -> None:
    print_headings(["float32", *IMPLEMENTATIONS])
    for label, size in SIZES.items():
        rounds = [
            [in_new_process(seconds, name, size) for name in IMPLEMENTATIONS] for _ in range(ROUNDS)
        ]
        ours, *theirs = np.min(rounds, axis=0)
        shown = f"{ours * 1e3:.1f} ms" if ours > 1e-3 else f"{ours * 1e6:.1f} µs"
        print_row([label, shown, *(f"{time / ours:.2f}x" for time in theirs)])


if __name__ == "__main__":
    main()
