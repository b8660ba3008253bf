"""Feeding, rewinding and copying sequences, and what their KV caches take."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny_language_models import TinyModel

import tensorkiln as tk
from tensorkiln.language import sequence as sequences

TINY = TinyModel.of()
IDS = np.random.default_rng(1).integers(96, size=700).tolist()
EXPECTED = TINY.logits(IDS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tk.LanguageModel(TINY.save(tmp_path_factory.mktemp("model")))


def continue_to(end, sequence):
    logits = sequence.feed(IDS[len(sequence) : end])
    assert len(sequence) == end
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, EXPECTED[end - 1], atol=1e-4)
    return logits


def test_the_cache_grows_as_it_fills_up_to_the_context(model):
    sequence, capacities = model.sequence(), []
    for end in 1, 256, 257, 699, 700:
        continue_to(end, sequence)
        capacities += {it.shape[-2] for it in sequence._cache}
    assert capacities == [256, 256, 512, 700, 700]
    with pytest.raises(tk.LimitError, match="701 tokens do not fit in the context of 700"):
        sequence.feed([0])


def test_the_cache_is_updated_in_place_and_the_logits_are_the_callers(model):
    sequence = model.sequence()
    first, cache = continue_to(3, sequence), list(sequence._cache)
    kept = first.copy()
    continue_to(4, sequence)[:] = np.nan
    continue_to(5, sequence)
    assert all(old is new for old, new in zip(cache, sequence._cache, strict=True))
    np.testing.assert_array_equal(first, kept)


def test_rewinding_forgets(model):
    sequence = model.sequence()
    sequence.feed([*IDS[:20], 1, 2, 3])
    sequence.rewind(20)
    for cache in sequence._cache:
        cache[..., 20:, :] = np.nan
    continue_to(21, sequence)
    for length in -1, 22, 1.0, None, "1":
        with pytest.raises(tk.OptionError):
            sequence.rewind(length)
    sequence.rewind(0)
    continue_to(2, sequence)


@pytest.mark.parametrize(
    "ids",
    [
        [],
        [96],
        [1, -1],
        [2**70],
        [1.0],
        [True],
        [[1]],
        "ab",
        b"ab",
        1,
        None,
        np.array(1),
        np.ones(2),
    ],
    ids=repr,
)
def test_bad_ids_are_refused(model, ids):
    sequence = model.sequence()
    continue_to(2, sequence)
    with pytest.raises(tk.InputError, match="token"):
        sequence.feed(ids)
    continue_to(3, sequence)


@pytest.mark.parametrize("kind", [tuple, iter, np.uint8, lambda ids: list(np.int32(ids))])
def test_ids_may_be_any_integers(model, kind):
    np.testing.assert_allclose(model.sequence().feed(kind(IDS[:4])), EXPECTED[3], atol=1e-4)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("place", ["step", "allocate_block"])
def test_a_feed_that_fails_halfway_leaves_the_sequence_as_it_was(model, place, error, monkeypatch):
    sequence, owner = model.sequence(), model._decoder if place == "step" else sequences
    continue_to(10, sequence)
    calls = [getattr(owner, place)]

    def only_once(*arguments):
        if not calls:
            raise error
        return calls.pop()(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, place, only_once)
        with pytest.raises(tk.LimitError if error is MemoryError else error):
            sequence.feed([5] * (sequences.CHUNK + 1))
    assert len(sequence) == 10
    continue_to(11, sequence)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_has_a_cache_of_its_own(model, copied):
    sequence = model.sequence()
    continue_to(3, copied(sequence))
    continue_to(5, sequence)
    twin = copied(sequence)
    sequence.rewind(0)
    sequence.feed([7] * 9)
    continue_to(6, twin)


def test_each_thread_may_use_a_sequence(model):
    def run(stride):
        sequence = model.sequence()
        return [continue_to(end, sequence) for end in range(stride, 300, stride)]

    with ThreadPoolExecutor(4) as pool:
        assert list(map(len, pool.map(run, [1, 2, 7, 100]))) == [299, 149, 42, 2]
