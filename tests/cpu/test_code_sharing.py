"""Kernels that are written once, functions that layers share, and object code that is cached."""

import gc
import threading
from itertools import pairwise

import numpy as np
import pytest
from native import check, kinds, random

import tensorkiln as tk
from tensorkiln.backends.cpu import backend
from tensorkiln.backends.cpu.system import toolchain
from tensorkiln.backends.cpu.system.archives import members
from tensorkiln.driver import cache
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.windows import Window


def layers(*widths, seed=0):
    rng = np.random.default_rng(seed)
    shapes = pairwise(widths)
    weights = [(rng.standard_normal(it, "f") / 8, rng.standard_normal(it[1], "f")) for it in shapes]

    def network(x):
        results = []
        for matrix, bias in weights:
            results.append(x := np.maximum(x @ matrix + bias, 0))
        return results

    return network


def assert_right(network, x, **options):
    compiled = tk.jit(network, **options)
    for got, expected in zip(compiled(x), network(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
    return compiled.program(x)._compiled.default.runner.code


@pytest.fixture
def written(monkeypatch):
    kernels, write = [], backend._write
    monkeypatch.setattr(backend, "_write", lambda *it: kernels.append(it[-1]) or write(*it))
    return kernels


@pytest.fixture
def compiled(monkeypatch):
    units, compile = [], toolchain._compiled

    def noted(texts, target):
        units.extend(it for it in texts.values() if "@kernel" in it or "@tile" in it)
        return compile(texts, target)

    monkeypatch.setattr(toolchain, "_compiled", noted)
    return units


def test_equal_layers_are_written_once_and_keep_their_own_weights(written):
    assert_right(layers(*[192] * 7), random((9, 192)))
    assert len(written) == 1


def test_layers_of_other_sizes_share_a_function(written):
    code = assert_right(layers(192, 384, 192, 192), random((9, 192)))
    assert (len(written), len(set(code.executable.kernels.values()))) == (3, 1)


def test_constants_and_repeated_operands_tell_kernels_apart():
    def kernels(a, b):
        return [a * 0.0, a * -0.0, a + 2, b + 3, a - a, a - b, b - a]

    a, b = random((40,)), random((40,)) + 1
    for got, expected in zip(tk.jit(kernels)(a, b), kernels(a, b), strict=True):
        assert got.tobytes() == expected.tobytes()


def test_weights_that_call_for_other_code_get_it():
    filters, conv = random((64, 64, 3, 3)), Conv((Window(3, 1, 1, 1, 1),) * 2)

    def both(x):
        return [conv(x, x.writer.constant(it)) for it in (filters, filters.round(), filters * 2)]

    found = kinds(check(both, random((1, 64, 24, 24))))
    assert (found.count("winograd"), found.count("convolution")) == (2, 1)


def test_a_bad_index_names_its_own_node_among_equal_ones():
    def lookups(table, first, second):
        one = table[first]
        other = table[second]
        return one, other

    compiled, table, good, bad = tk.jit(lookups), random((5, 3)), np.arange(2), np.array([0, 7])
    messages = []
    for indices in (bad, good), (good, bad):
        with pytest.raises(tk.Error, match="7") as error:
            compiled(table, *indices)
        messages.append(str(error.value))
    assert messages[0] != messages[1]


def test_threads_compile_the_same_code_as_one_does(monkeypatch):
    def code(cores):
        monkeypatch.setattr(toolchain, "usable_cores", lambda: cores)
        return assert_right(layers(8, 24, 72), random((9, 8)), cache=False).kernels

    monkeypatch.setattr(toolchain, "_CHARACTERS_PER_THREAD", 1)
    assert code(4) == code(1)


def test_no_finalizer_runs_on_a_thread_that_helps_to_compile(monkeypatch):
    """That of a dropped program would wait for the compile, which waits for the thread."""
    finalized_on, has_helped, start = [], threading.Event(), toolchain.start_thread

    class Cycle(list):
        def __del__(self):
            finalized_on.append(threading.get_ident())

    def start_with_garbage(work):
        def litter_and_work():
            (cycle := Cycle()).append(cycle)
            del cycle
            [[] for _ in range(2 * gc.get_threshold()[0])]
            has_helped.set()
            work()

        return start(litter_and_work) and has_helped.wait()

    monkeypatch.setattr(toolchain, "start_thread", start_with_garbage)
    monkeypatch.setattr(toolchain, "usable_cores", lambda: 2)
    monkeypatch.setattr(toolchain, "_CHARACTERS_PER_THREAD", 1)
    assert_right(layers(8, 24), random((9, 8)), cache=False)
    gc.collect()
    assert gc.isenabled()
    assert set(finalized_on) == {threading.get_ident()}


def test_a_changed_model_compiles_only_its_new_functions(compiled):
    x = random((9, 64))
    first = assert_right(layers(64, 192), x)
    assert len(compiled) == len(members(first.kernels)) > 1
    compiled.clear()
    assert_right(layers(64, 192, seed=1), x)
    assert not compiled
    assert_right(lambda x: [np.tanh(layers(64, 192)(x)[0])], x)
    assert len(compiled) == 1


def damage(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"\x7fELF") + 100] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize("spoil", [damage, lambda path: path.chmod(0o666)])
def test_object_code_that_cannot_be_trusted_is_not_reused(spoil, compiled):
    x = random((2, 8))
    assert_right(layers(8, 8), x)
    first = compiled.copy()
    spoil(*cache.entries())
    compiled.clear()
    assert_right(layers(8, 8, seed=1), x)
    assert compiled == first != []
