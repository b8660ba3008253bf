"""The generator, the distributions, and when a random operator draws anew."""

import math

import numpy as np
import pytest
from native import assert_close, kinds
from onnx_models import compile_on, model, result

import tensorkiln as tk
from tensorkiln.operators.random_numbers import Threefry

DRAWS = """(float[N] x) => (uniform, normal, wide) {
    uniform = RandomUniformLike(x)
    normal = RandomNormalLike(x)
    wide = RandomNormalLike<dtype = 11>(x)
}"""


def test_threefry_gives_its_known_answers():
    keys = np.array([0, 2**64 - 1, 0x13198A2E03707344], np.uint64)
    counters = np.array([0, 2**64 - 1, 0x243F6A8885A308D3], np.uint64)
    expected = [0x6B20015999BA4EFE, 0x1CB996FCBB002BE7, 0xC4923A9C483DF7A0]
    bits = Threefry().reference(keys.view(np.int64), counters.view(np.int64))
    assert bits.view(np.uint64).tolist() == expected


def test_a_seed_gives_the_same_numbers_on_every_back_end():
    programs = [compile_on(model(DRAWS), it, seed=1) for it in ("reference", "lowered", "cpu")]
    for length in 1000, 0, 37:
        expected, *others = ([*it.run({"x": np.zeros(length, "f")}).values()] for it in programs)
        for got in others:
            assert_close(got, expected)
    assert kinds(programs[-1]) == ["map"] * 3


def test_a_device_draws_them_too(gpu):
    program, reference = (tk.compile(model(DRAWS), it, seed=1) for it in (gpu, "reference"))
    assert_close(*([*it.run({"x": np.zeros(99, "f")}).values()] for it in (program, reference)))
    assert not program.explain().fallbacks


def test_distributions():
    uniform, *normals = tk.compile(model(DRAWS), seed=0).run({"x": np.zeros(10**5, "f")}).values()
    levels = [uniform, *(np.vectorize(math.erfc)(it / math.sqrt(2)) / 2 for it in normals)]
    for drawn in levels:
        assert abs(np.sort(drawn) - np.linspace(0, 1, len(drawn))).max() < 0.006
    neighbours = [it[start:][: 10**5 - 1] for it in levels for start in (0, 1)]
    np.testing.assert_allclose(np.corrcoef(neighbours), np.eye(6), atol=0.015)


@pytest.mark.parametrize("attribute", ["", ", seed = 3.0"])
def test_each_iteration_and_each_run_draws_anew(attribute, backend):
    text = f"""() => (y) {{ y = Loop(count, ) <body = round (int64 i, bool go) => (on, r) {{
        on = Identity(go)  r = RandomUniform<shape = [2]{attribute}>()
    }}> }}"""
    first, second = (tk.compile(model(text, count=np.int64(5)), backend) for _ in range(2))
    drawn = [result(it) for it in (first, first, second)]
    assert len(np.unique(drawn)) == (20 if attribute else 30)


def test_multinomial_follows_its_probabilities(backend):
    source = model("(float[2, 5] x) => (y) { y = Multinomial<sample_size = 20000>(x) }")
    shares = np.array([[0.1, 0, 0.2, 0.3, 0.4], [0, 0.5, 0, 0.5, 0]])
    with np.errstate(divide="ignore"):
        drawn = result(tk.compile(source, backend, seed=0), x=np.log(shares, dtype="f"))
    found = np.array([np.bincount(row, minlength=5) / len(row) for row in drawn])
    np.testing.assert_allclose(found, shares, atol=0.015)
    assert not found[shares == 0].any()
