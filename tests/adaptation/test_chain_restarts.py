"""Warm-up restarts a chain in a region of negligible mass, and no other chain."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import call_without_warnings
from scipy.special import digamma
from statistical_assertions import assert_mean_of_draws

import srmc
from srmc.adaptation import schedule

pytestmark = pytest.mark.usefixtures("fast_compilation")

# A cubic in the year is saturated by four years, so each log rate is the log of a Gamma(count) variable.
DESIGN = np.vander([-1.7, -0.6, 0.6, 1.7], increasing=True)
COUNTS = np.array([26.0, 44, 150, 244])


def poisson_log_density(coefficients):
    rate = jnp.exp(DESIGN @ coefficients)
    return jnp.sum(COUNTS * jnp.log(rate) - rate)


def mixture_log_density(x, data):
    mean, sd, log_weight = data
    return jnp.logaddexp(*(log_weight - 0.5 * jnp.sum((x[:, None] - mean) ** 2, 0) / sd**2 - len(x) * jnp.log(sd)))


@pytest.mark.parametrize("seed_offset", range(3))
def test_wide_uniform_priors_with_exp_link_converge(seed_offset, seed):
    support = srmc.interval([-20, -10, -10, -10], [20, 10, 30, 40])
    fit = srmc.sample(poisson_log_density, np.array([0.0, 0, 10, 15]), support=support, seed=seed + seed_offset)
    assert not fit.problems
    assert not fit.stats["divergent"].any()
    assert_mean_of_draws(fit.draws @ DESIGN.T, digamma(COUNTS))


@pytest.mark.parametrize(
    ("sd", "log_weight", "last_initial_position", "should_restart"),
    [
        ([1.0, 1.0], [0.0, -1000.0], 100.0, True),
        ([1e-4, 1.0], [0.0, 0.0], 100.0, False),
        ([1.0, 1.0], [0.0, 0.0], 3000.0, False),
    ],
    ids=["negligible mode", "wide mode with a low density", "distant initial position in another basin"],
)
def test_only_chain_in_negligible_mode_is_restarted(
    sd, log_weight, last_initial_position, should_restart, seed, monkeypatch
):
    # The final positions would not show it, since a distant chain can overshoot into either basin.
    masks, restart = [], schedule.restart_stragglers
    monkeypatch.setattr(
        schedule, "restart_stragglers", lambda sampler, mask: masks.append(mask) or restart(sampler, mask)
    )
    starts = np.outer([0, 0, 0, last_initial_position], np.ones(30))
    data = np.array([[0.0, 100.0], sd, log_weight])
    fit = call_without_warnings(
        srmc.sample, mixture_log_density, starts=starts, data=data, warmup=400, draws=50, seed=seed
    )
    assert [mask.tolist() for mask in masks] == [[False, False, False, True]] * should_restart
    assert not (should_restart and fit.draws.mean() > 1)


@pytest.mark.parametrize(("log_weight", "expected_chain_count"), [(-30.0, 0), (-3.0, 1)])
def test_a_small_gap_suffices_in_few_dimensions(log_weight, expected_chain_count, seed):
    starts, data = np.outer([0, 0, 0, 100.0], np.ones(2)), np.array([[0.0, 100.0], [1.0, 1.0], [0.0, log_weight]])
    fit = call_without_warnings(srmc.sample, mixture_log_density, starts=starts, data=data, draws=50, seed=seed)
    assert np.sum(fit.draws.mean((1, 2)) > 50) == expected_chain_count
