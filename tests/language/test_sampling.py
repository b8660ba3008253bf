import numpy as np
import pytest
from scipy.stats import chisquare

import tensorkiln as tk
from tensorkiln.language.sampling import Sampler, Sampling

RNG = np.random.default_rng(0)
LOGITS = {
    "few": RNG.normal(0, 2, 30),
    "flat": RNG.normal(0, 0.5, 2500),
    "long tail": RNG.permutation(np.r_[0, RNG.uniform(-3, -1, 12), RNG.uniform(-7, -5.8, 2487)]),
    "ties": np.r_[np.repeat([2.0, 1, 0], 4), -np.inf],
}


def sampler(*settings, seed=0, recommended=()):
    return Sampler(Sampling(*settings), Sampling(*recommended), seed)


def probabilities(logits, temperature, top_k, top_p):
    weights = np.exp(logits.astype(np.float64) / temperature)
    weights[np.argsort(-weights, kind="stable")[top_k or len(weights) :]] = 0
    ahead = np.array([weights[weights > weight].sum() for weight in weights])
    weights *= ahead < top_p * weights.sum()
    return weights / weights.sum()


@pytest.mark.parametrize("name", LOGITS)
@pytest.mark.parametrize(
    "settings", [(1, 0, 1), (0.6, 0, 1), (1, 6, 1), (1, 0, 0.8), (1.3, 0, 0.3), (2, 300, 0.7)]
)
def test_the_distribution_is_exact(name, settings):
    logits, count = LOGITS[name].astype(np.float32), 4000
    draw, expected = sampler(*settings), probabilities(logits, *settings) * count
    seen = np.bincount([draw(logits) for _ in range(count)], minlength=len(logits))
    assert not seen[expected == 0].any()
    order = np.argsort(expected)[np.sum(expected == 0) :]
    for ranked in order, np.sort(order):  # rare tokens are pooled: by weight, and by place
        pools = np.unique(expected[ranked].cumsum() // 100, return_index=True)[1]
        pooled = (np.add.reduceat(it[ranked], pools) for it in (seen, expected))
        assert len(pools) == 1 or chisquare(*pooled).pvalue > 1e-4


@pytest.mark.parametrize("settings", [(0,), (1e-320,), (1e-20,), (1, 1), (1, 0, 0), (1, 9, 1e-9)])
@pytest.mark.parametrize("name", ["few", "flat", "long tail"])
def test_the_narrowest_settings_are_greedy(settings, name):
    logits, draw = LOGITS[name].astype(np.float32) + 1000, sampler(*settings)
    assert {draw(logits) for _ in range(20)} == {logits.argmax()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-20, 1, 1e300])
@pytest.mark.parametrize("top_k", [0, 3])
def test_masked_tokens_are_never_drawn(temperature, top_k):
    logits = np.full(5000, -np.inf, np.float32)
    logits[[7, 4999]], logits[9] = 0, np.finfo(np.float32).min
    draw = sampler(temperature, top_k, 0.99)
    assert {draw(logits) for _ in range(40)} == {7, 4999}


def test_top_k_keeps_the_first_of_tokens_that_tie():
    logits = np.zeros(5000, np.float32)
    logits[[4999, 700, 3000, 140, 2000]] = 1
    logits[4000] = 1.5
    draw = sampler(1, 3)
    assert {draw(logits) for _ in range(60)} == {4000, 140, 700}


@pytest.mark.parametrize("settings", [(0,), (1,), (1, 1)])
@pytest.mark.parametrize("logits", [[9, np.nan, 1], [0, np.inf], [-np.inf] * 2])
def test_logits_that_are_no_numbers_are_an_error(logits, settings):
    with pytest.raises(tk.RunError, match="as a logit"):
        sampler(*settings)(np.float32(logits))


def test_what_is_not_given_comes_from_the_model():
    logits = LOGITS["few"].astype(np.float32)

    def draws(*settings, **options):
        draw = sampler(*settings, **options)
        return [draw(logits) for _ in range(50)]

    assert draws(seed=None) == draws(0) != draws()
    assert draws() == draws(0.8) != draws(0.8, seed=1)
    assert draws(recommended=(2, 5, 0.9)) == draws(2, 5, 0.9)
    assert draws(3, 0, recommended=(2, 5, 0.9)) == draws(3, 0, 0.9)
