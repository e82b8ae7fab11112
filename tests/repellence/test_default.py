"""The default repellence, compared with runs without it."""

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from scipy import stats
from statistical_assertions import (
    assert_coverage,
    assert_mean,
    assert_within_mcse,
    compute_variance_ratio_lower_bound,
    simulate_ar1,
)

import srmc
from srmc.kernels import Density
from srmc.repellence.default import DefaultRule

RUN_COUNT = 40


def sample_across_seeds(seed, repellence):
    return [models.sample(seed=RUN_COUNT * seed + index, repellence=repellence) for index in range(RUN_COUNT)]


def compute_standardized_errors(fits):
    """Of the sample mean of `mu`."""
    sample_means = np.array([fit.draws["mu"].mean((0, 1)) for fit in fits])
    return (sample_means - models.MEANS[:2]) / models.SDS[:2]


@pytest.fixture(scope="module")
def repellent_fits(seed):
    return sample_across_seeds(seed, srmc.Repellence())


@pytest.fixture(scope="module")
def baseline_fits(seed):
    return sample_across_seeds(seed, None)


def test_sample_mean_variance_is_reduced_8_times(baseline_fits, repellent_fits):
    assert (
        compute_variance_ratio_lower_bound(
            compute_standardized_errors(baseline_fits), compute_standardized_errors(repellent_fits)
        )
        > 8
    )


def test_the_variance_of_tail_frequencies_is_reduced_more_than_means_and_sds_can(baseline_fits, repellent_fits):
    def compute_errors(fits):
        z = np.array([fit.draws["mu"] - models.MEANS[:2] for fit in fits]) / models.SDS[:2]
        return np.mean(np.concatenate([z, -z], -1) > stats.norm.isf(0.05), (1, 2)) - 0.05

    # Linear and quadratic features explain 53% of the variance of a normal's 5% tail.
    assert compute_variance_ratio_lower_bound(*map(compute_errors, (baseline_fits, repellent_fits))) > 1 / 0.47


def test_gradient_count_is_unchanged(baseline_fits, repellent_fits):
    # HMC's trajectory lengths do not depend on the position, and runs with the same seed have the same warm-up.
    for baseline, repellent in zip(baseline_fits, repellent_fits, strict=True):
        if not any("replaced" in note or "NUTS" in note for note in repellent.notes):
            assert repellent.stats["gradients"].sum() == pytest.approx(baseline.stats["gradients"].sum(), rel=0.01)


def test_quantiles_and_log_density_are_unbiased(baseline_fits, repellent_fits):
    probabilities = [0.05, 0.95]
    quantiles = stats.gamma.ppf(probabilities, 5)
    fractions = [np.mean(fit.draws["scale"][..., None] < quantiles, (0, 1)) for fit in repellent_fits]
    assert_mean(fractions, probabilities)
    differences = [
        repellent.stats["log_density"].mean() - baseline.stats["log_density"].mean()
        for baseline, repellent in zip(baseline_fits, repellent_fits, strict=True)
    ]
    assert_mean(differences, 0)


def test_mcse_coverage(repellent_fits):
    # No control variate approximates an indicator function well.
    estimates = [fit.estimate(lambda x: x["mu"] > models.MEANS[:2] + models.SDS[:2]) for fit in repellent_fits]
    assert_coverage(*np.swapaxes(estimates, 0, 1), stats.norm.sf(1))


def test_false_positive_rates_of_problems_and_disabling(repellent_fits):
    max_count = stats.binom.isf(1e-5, RUN_COUNT, 1 / 20)
    assert sum(bool(fit.problems) for fit in repellent_fits) <= max_count
    assert sum(any("Repellence" in note for note in fit.notes) for fit in repellent_fits) <= max_count


@pytest.mark.parametrize(
    ("threshold", "penalty", "cause"),
    [
        (0.0, np.inf, "not finite"),
        (-2.5, np.inf, "not finite"),
        (0.0, 1.0, "discontinuity"),
        (0.0, 0.1, "discontinuity"),
    ],
)
def test_stein_violation_disables_repellence(threshold, penalty, cause, seed):
    data = {"threshold": threshold, "penalty": penalty}
    fit = models.call_without_warnings(
        srmc.sample, models.discontinuous_log_density, 1.0, data=data, draws=4000, seed=seed
    )
    assert any("Repellence" in note and "off" in note and cause in note for note in fit.notes)
    removed_fraction = -np.expm1(-penalty)
    expected = removed_fraction * stats.norm.pdf(threshold) / (1 - removed_fraction * stats.norm.cdf(threshold))
    value, mcse = fit.estimate()
    assert_within_mcse(value, mcse, expected)
    assert value == pytest.approx(fit.draws.mean()), "control variates must also be disabled"


@pytest.mark.usefixtures("use_float64")
def test_a_chain_still_moves_after_its_history_has_grown_while_it_was_stuck(rng, seed):
    draws = rng.normal(size=(4, 2, 200))
    rule, kernel = DefaultRule.calibrate(draws, -draws, 2, 1), srmc.HMC()
    history = jax.tree.map(lambda leaf: leaf[0], rule.init_history(1, 4))
    untilted = Density(lambda z: (-z @ z / 2, -z))
    density = rule.tilt_density(untilted, history._replace(coefficients=5 * rng.normal(size=(2, 4))))
    state = kernel.init(density.at(np.zeros(4)))
    keys = jax.random.split(jax.random.key(seed), 200)
    acceptance = jax.jit(jax.vmap(lambda key: kernel.step(key, state, density)[1].acceptance))(keys)
    assert acceptance.mean() > 0.5


def test_repellence_is_disabled_without_warmup():
    assert any("Repellence is off" in note for note in models.sample(warmup=0, draws=50).notes)


@pytest.mark.parametrize("stride", [1, 8])
def test_autocorrelation_time_is_independent_of_pilot_stride(stride, rng):
    positions = simulate_ar1(rng, 0.9, (16, 256, 800))[..., ::stride]
    rule = DefaultRule.calibrate(positions, -positions, 2, stride)
    # The exact value is (1 + 0.9) / (1 - 0.9). The estimate has an sd below 1%, and a batching bias of a few percent.
    assert rule.autocorrelation_time == pytest.approx(19, rel=0.1)


def test_the_variance_of_means_is_reduced_10_times_in_1000_correlated_dimensions(seed):
    def log_density(x):
        return -(x[0] ** 2) / 2 - jnp.sum((x[1:] - 0.8 * x[:-1]) ** 2) / 2 / 0.36

    fit = srmc.sample(log_density, np.zeros(1000), seed=seed)
    # These differences are independent across coordinates. Independent draws would give them the variance 0.36 / 4000.
    means = fit.draws.mean((0, 1))
    assert stats.chi2.sf(np.sum((means[1:] - 0.8 * means[:-1]) ** 2) / (0.36 / 4000 / 10), 999) > 1e-5
    assert_mean(np.square(fit.draws).mean((0, 1))[::20], 1)


def test_the_far_tails_of_a_student_t_are_not_overweighted(seed):
    def log_density(x):
        return -3 * jnp.log1p(x**2 / 5).sum()

    fits = (models.call_without_warnings(srmc.sample, log_density, np.zeros(2), seed=40 * seed + i) for i in range(40))
    assert_mean([np.mean(np.abs(fit.draws) > stats.t(5).isf(0.01)) for fit in fits], 0.02)
