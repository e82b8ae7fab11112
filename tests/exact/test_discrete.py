import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE, assert_mean

import srmc
from srmc.exact import gumbel_max, race, top_k

WEIGHTS = np.array([1.0, 2.0, 3.0, 4.0])
DRAW_COUNT = 50_000


@pytest.mark.parametrize("sampler", [gumbel_max, lambda log_weights, **options: top_k(log_weights, 1, **options)])
def test_index_follows_the_weights_and_maximum_is_an_independent_gumbel(sampler, seed):
    indices, values = map(np.ravel, sampler(np.log(WEIGHTS), draws=DRAW_COUNT, seed=seed))
    assert_mean(np.eye(4)[indices], WEIGHTS / 10)
    assert_mean(values - np.euler_gamma, np.log(10))
    for index in range(4):
        assert stats.kstest(values[indices == index], stats.gumbel_r(np.log(10)).cdf).pvalue > FALSE_POSITIVE_RATE / 4


@pytest.mark.parametrize("offset", [0, -1e4, 1e4])
def test_top_k_has_the_inclusion_probabilities_of_sampling_without_replacement(offset, seed):
    one_hot = np.eye(4)[top_k(np.log(WEIGHTS) + offset, 2, draws=DRAW_COUNT, seed=seed).indices]
    assert_mean(one_hot.sum(1), [0.234524, 0.441270, 0.608333, 0.715873])
    assert_mean(one_hot[:, 0], WEIGHTS / 10)


def test_race_times_are_exponential(seed):
    order, log_times = race([*np.log(WEIGHTS), -np.inf], draws=DRAW_COUNT, seed=seed)
    times = np.exp(np.take_along_axis(log_times, order.argsort(), 1))
    assert stats.kstest((times * WEIGHTS).ravel(), "expon").pvalue > FALSE_POSITIVE_RATE


def test_noise_is_float64_for_float32_weights(seed):
    result = top_k(np.full(2, 2.0**60, np.float32), 1, draws=DRAW_COUNT, seed=seed)
    assert_mean(result.indices[:, 0], 0.5)
    assert len(np.unique(top_k(np.zeros(2, np.float32), 1, draws=DRAW_COUNT, seed=seed).values)) == DRAW_COUNT


@given(st.lists(st.floats(-1e6, 1e6) | st.just(-np.inf)), st.integers(0, 2**32))
def test_race_contains_exactly_the_positive_weights(log_weights, seed):
    log_weights = np.array([*log_weights, 0.0])
    order, log_times = race(log_weights, draws=3, seed=seed)
    assert (np.sort(order) == np.flatnonzero(log_weights > -np.inf)).all()
    assert (np.diff(log_times) >= 0).all()
    assert np.isfinite(log_weights[gumbel_max(log_weights, draws=20, seed=seed).indices]).all()


@pytest.mark.parametrize(
    ("log_weights", "k", "message"),
    [
        ([0, np.nan], 1, "NaN at index 1"),
        ([0, np.inf], 1, "must be finite"),
        ([-np.inf], 1, "at least one"),
        ([], 1, "one-dimensional array"),
        ([[0, 1]], 1, "one-dimensional array"),
        ([0, -np.inf], 2, "positive weights, 1, got 2"),
        ([0, 1], 0, "k must be"),
    ],
)
def test_invalid_arguments_raise_input_error(log_weights, k, message):
    with pytest.raises(srmc.InputError, match=message):
        top_k(log_weights, k)
