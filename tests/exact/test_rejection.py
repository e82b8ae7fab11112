import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from statistical_assertions import (
    FALSE_POSITIVE_RATE,
    assert_mean,
    assert_within_mcse,
    compute_variance_ratio_lower_bound,
)

import srmc
from srmc.exact import BrokenBound, OutOfBudget, accept_reject

DRAW_COUNT = 20_000
NORMAL, WIDE_NORMAL = stats.norm(), stats.norm(0, 3)


def compute_normal_log_density(x):
    return -(x @ x + np.log(2 * np.pi)) / 2


def get_varying_proposal(trial):
    """The density of N(0, s²) is at least 1/s times that of N(0, 1)."""
    sd = 1.5 + trial % 3
    return stats.norm(0, sd), -np.log(sd)


@pytest.mark.parametrize(
    ("scale", "trial_count", "failure_probability"),
    [(lambda i: 1 / (i + 1), 9, 1 / 10), (lambda i: 1 / (i + 1) ** 2, 60, 62 / 122)],  # The second tends to 1/2.
)
def test_exhausting_max_trials_has_the_expected_probability_and_raises(scale, trial_count, failure_probability, seed):
    with pytest.raises(OutOfBudget, match=f"max_trials={trial_count} was reached") as exception_info:
        accept_reject(
            compute_normal_log_density,
            lambda i: (NORMAL, np.log(scale(i))),
            draws=DRAW_COUNT,
            seed=seed,
            max_trials=trial_count,
        )
    assert stats.binomtest(exception_info.value.missing, DRAW_COUNT, failure_probability).pvalue > FALSE_POSITIVE_RATE


def test_unit_scale_accepts_every_pending_draw(seed):
    result = accept_reject(
        compute_normal_log_density, lambda i: (NORMAL, 0.0 if i == 3 else -2.0), draws=100, seed=seed
    )
    assert result.trials.max() == 3
    assert result.evaluations == result.trials.sum() == len(result.tried.points)


def test_draws_follow_the_target_at_every_trial_count(seed):
    result = accept_reject(compute_normal_log_density, get_varying_proposal, draws=DRAW_COUNT, seed=seed)
    for is_selected in result.trials == 1, result.trials == 2, result.trials > 2:
        assert stats.kstest(result.draws[is_selected, 0], "norm").pvalue > FALSE_POSITIVE_RATE / 3
    assert_mean(result.trials > 2, (1 - 1 / 2.5) * (1 - 1 / 3.5))


def test_fixed_proposal_has_the_expected_trial_count(seed):
    uniform = stats.uniform(0, 2 * np.pi)
    result = accept_reject(jnp.sin, lambda _: (uniform, -1 - np.log(2 * np.pi)), draws=DRAW_COUNT, seed=seed)
    assert_mean(result.trials, 2.14703)
    assert_within_mcse(*result.estimate(lambda x: jnp.sin(x[0])), 0.44638997)


def test_rejected_points_follow_the_residual_density(seed):
    scale = 1 / 4
    records = accept_reject(
        compute_normal_log_density, lambda _: (WIDE_NORMAL, np.log(scale)), draws=DRAW_COUNT, seed=seed
    ).tried
    x = records.points[~records.is_accepted, 0]
    assert (
        stats.kstest(x, lambda x: (WIDE_NORMAL.cdf(x) - scale * NORMAL.cdf(x)) / (1 - scale)).pvalue
        > FALSE_POSITIVE_RATE
    )
    assert_mean(x**2 * NORMAL.pdf(x) * (1 - scale) / (WIDE_NORMAL.pdf(x) - scale * NORMAL.pdf(x)), 1)


def test_weighted_estimate_reduces_variance_and_has_a_calibrated_mcse(seed):
    """One run gives many independent groups of trials, since the proposal is fixed."""
    result = accept_reject(
        compute_normal_log_density, lambda _: (WIDE_NORMAL, -np.log(12)), draws=DRAW_COUNT, seed=seed
    )
    records = result.tried
    x, weights, is_accepted = (
        np.reshape(column[:200_000], (500, -1)) for column in (records.points, records.acceptance, records.is_accepted)
    )
    weighted_means = np.average(x, 1, weights)
    assert compute_variance_ratio_lower_bound(np.average(x, 1, is_accepted), weighted_means) > 4
    value, mcse = result.estimate()
    assert_within_mcse(value, mcse, 0)
    assert_mean(weighted_means**2 * x.shape[1], mcse**2 * result.evaluations)


def test_proposal_can_adapt_to_the_previous_trial(seed):
    def adapt_proposal(trial, previous_records):
        center = (
            np.full(2, 1.0)
            if trial == 1
            else previous_records.points[previous_records.log_density.argmax()].clip(-1, 1)
        )
        return stats.multivariate_normal(center, 4), -np.log(8 * np.pi) - center @ center / 6

    result = accept_reject(lambda x: -x @ x / 2, adapt_proposal, draws=DRAW_COUNT, seed=seed)
    assert stats.kstest(result.draws.ravel(), "norm").pvalue > FALSE_POSITIVE_RATE
    assert_within_mcse(*result.estimate(lambda x: x**2), 1)


def test_excessive_scale_raises_broken_bound_with_the_point(seed):
    with pytest.raises(BrokenBound, match="log_scale of trial 1") as exception_info:
        accept_reject(compute_normal_log_density, lambda _: (WIDE_NORMAL, 0.0), seed=seed)
    assert NORMAL.pdf(exception_info.value.point) > WIDE_NORMAL.pdf(exception_info.value.point)


@pytest.mark.parametrize(
    "proposal", [WIDE_NORMAL, lambda _: WIDE_NORMAL, lambda _: (WIDE_NORMAL, np.nan), lambda _: (None, 0.0)]
)
def test_invalid_proposal_raises_input_error(proposal):
    with pytest.raises(srmc.InputError, match="proposal must"):
        accept_reject(compute_normal_log_density, proposal)
