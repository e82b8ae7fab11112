"""Runs on integers of a wide range, and on many labels that are independent given the rest."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import poisson
from models import call_without_warnings, get_problem_kinds
from scipy import special, stats
from statistical_assertions import assert_within_mcse, compute_variance_ratio_lower_bound

import srmc
from srmc.kernels.discrete.counts import WINDOW_SIZE

pytestmark = pytest.mark.usefixtures("fast_compilation")

RATES = np.array([0.3, 12, 1e6])


def poisson_log_density(n, data):
    return jnp.sum(n * jnp.log(data) - gammaln(n + 1))


def assert_moments(fit, means, sds):
    summary = fit.summary()
    assert_within_mcse(summary["mean"], summary["mean_error"], means)
    assert_within_mcse(summary["sd"], summary["sd_error"], sds)


def test_independent_counts_of_any_scale_are_drawn_together(seed):
    fit = srmc.sample(poisson_log_density, np.zeros(3), data=RATES, support=srmc.integer(0), seed=seed)
    assert_moments(fit, RATES, RATES**0.5)
    assert fit.draws.dtype.kind == "i"
    assert (fit.stats["gradients"] == WINDOW_SIZE + 1).all()


def test_repellence_reduces_the_variance_of_means_and_keeps_the_sd(seed):
    options = {"data": np.full(3, 12.0), "support": srmc.integer(0), "chains": 32, "seed": seed}
    plain = srmc.sample(poisson_log_density, np.zeros(3), repellence=None, **options)
    repelled = srmc.sample(poisson_log_density, np.zeros(3), **options)
    assert compute_variance_ratio_lower_bound(plain.draws.mean(1) - 12, repelled.draws.mean(1) - 12) > 4
    squares = np.square(repelled.draws - 12).mean(1).ravel()
    assert_within_mcse(squares.mean(), stats.sem(squares), 12)


def test_coupled_counts_stay_in_their_range(seed):
    """Above its lower bound n[0] is geometric, and n[1] exceeds it by 9 plus a Poisson count."""

    def log_density(n):
        excess = n[1] - n[0] - 9
        poisson_term = jnp.where(excess >= 0, excess * np.log(30) - gammaln(jnp.abs(excess) + 1), -jnp.inf)
        return n[0] * np.log(0.5) + poisson_term + jnp.where(n.min() < -4, jnp.nan, 0)

    fit = srmc.sample(log_density, np.array([-4, 5]), support=srmc.integer(-4), seed=seed)
    assert_moments(fit, np.array([-3, 36]), np.sqrt([2, 32]))
    assert (fit.stats["gradients"] > WINDOW_SIZE + 1).all()


def test_uniform_count_stays_within_low_and_high(seed):
    fit = srmc.sample(lambda n: 0.0 * n, 5, support=srmc.integer(1, 100_000), seed=seed)
    assert_moments(fit, 50_000.5, 100_000 / 12**0.5)
    assert 1 <= fit.draws.min() < fit.draws.max() <= 100_000


def test_zero_inflated_counts_reach_both_modes(seed):
    def log_density(n, data):
        return jnp.logaddexp(jnp.log(0.3 * (n == 0)), np.log(0.7) + poisson.logpmf(n, data)).sum()

    fit = srmc.sample(log_density, np.zeros(3), data=RATES, support=srmc.integer(0), seed=seed)
    assert_moments(fit, 0.7 * RATES, np.sqrt(0.7 * RATES * (1 + 0.3 * RATES)))


def test_a_distant_mode_of_a_count_is_reported_with_its_mass(seed):
    def log_density(n):
        return jnp.logaddexp(poisson.logpmf(n, 5.0), poisson.logpmf(n, 1e7 + 0.5))

    fit = call_without_warnings(srmc.sample, log_density, 0, support=srmc.integer(0), seed=seed)
    ((kind, message),) = fit.problems
    assert kind == "missed_mode"
    location, percent = re.search(r"x = (\d+), which holds roughly (\d+)%", message).groups()
    assert int(location) == pytest.approx(1e7, abs=1e7**0.5)
    assert int(percent) == pytest.approx(50, abs=5)


def test_an_improper_count_is_reported(seed):
    fit = call_without_warnings(srmc.sample, lambda n: 0.0 * n, 5, support=srmc.integer(0), seed=seed)
    assert "improper" in get_problem_kinds(fit)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"kernel": srmc.GWG()}, "GWG.* takes at most 10,000 values"),
        ({"dtype": "float32"}, "float64"),
        ({"tempering": srmc.ParallelTempering()}, "at most 10,000 integers for x"),
        ({"repellence": srmc.Repellence.published(0.1)}, "no score"),
        ({"init": -1}, "not in its support, the integers from 0"),
    ],
)
def test_unsupported_options_raise_input_error(options, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(lambda n: -1.0 * n, **{"init": 0, "support": srmc.integer(0)} | options)


@pytest.mark.parametrize("bounds", [(0.5,), (3, 3), (0, 2**60), (-(2**52),), (np.zeros(2, int),), (0, np.inf)])
def test_invalid_bounds_are_refused(bounds):
    with pytest.raises(srmc.InputError, match=r"low|high"):
        srmc.integer(*bounds)


def test_independent_labels_are_drawn_together(rng, seed):
    means, y = np.array([-1.0, 0, 2]), rng.normal(size=40)

    def log_density(x):
        is_allowed = jnp.all((x["z"] > 0) | (y < 1))
        return jnp.where(is_allowed, -0.5 * jnp.sum((y - jnp.asarray(means)[x["z"]]) ** 2), -jnp.inf)

    fit = srmc.sample(log_density, {"z": np.ones(40)}, support=srmc.categorical(3), seed=seed)
    logits = np.where((np.arange(3) == 0) & (y[:, None] >= 1), -np.inf, -0.5 * (y[:, None] - means) ** 2)
    value, error = fit.estimate()
    assert_within_mcse(value["z"], error["z"], special.softmax(logits, 1) @ np.arange(3))
    assert (fit.stats["gradients"] == 1).all()


def test_an_infinite_term_is_rejected_and_reported(seed):
    def log_density(z):
        return jnp.where((z > 0) & (np.arange(24) == 0), jnp.inf, -z).sum()

    fit = call_without_warnings(srmc.sample, log_density, np.zeros(24), support=srmc.binary, draws=50, seed=seed)
    assert "nan_state" in get_problem_kinds(fit)
    assert not fit.draws[..., 0].any()
