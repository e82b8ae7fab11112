"""The mass of a funnel's neck is estimated from draws that lack it."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import call_without_warnings
from scipy import special, stats
from statistical_assertions import assert_within_mcse

import srmc
from srmc.adaptation.preconditioner_fit import fit_new_preconditioner
from srmc.modes.necks import estimate_neck_mass
from srmc.modes.regions import Draws
from srmc.modes.search import ModeSearch
from srmc.targets import Model, Target

DIMENSION = 12


def funnel_log_density(x, data):
    log_sd = data["sign"] * x[0]
    return -(log_sd**2) / 2 - jnp.sum((x[1:] * jnp.exp(-log_sd)) ** 2 / 2 + log_sd)


@pytest.mark.parametrize("sign", [-1.0, 1.0])
@pytest.mark.parametrize("missed_mass", [0.0, 0.04])
def test_a_truncated_funnel_has_its_missed_mass(missed_mass, sign, rng):
    target = Target.from_model(Model(funnel_log_density, np.zeros(DIMENSION), data={"sign": sign}))
    log_sds = stats.norm.ppf(missed_mass + (1 - missed_mass) * (np.arange(4000) + 0.5) / 4000)
    x = np.c_[sign * log_sds, np.exp(log_sds)[:, None] * rng.normal(size=(len(log_sds), DIMENSION - 1))]
    log_densities, scores = target.evaluate(x)
    preconditioner = fit_new_preconditioner(x[None], scores[None], trust_scores=True)
    z, scores = preconditioner.whiten(x), preconditioner.whiten_score(scores)
    draws = Draws(z, scores, log_densities, lambda indices: np.zeros((len(indices), 0)))
    region = estimate_neck_mass(ModeSearch(target, preconditioner, rng), draws, 0, np.zeros(0, int))
    assert (region.mass if region else 0) == pytest.approx(missed_mass, rel=0.2)


def robust_log_density(p, y):
    prior = -(p["sd"] ** 2) / 8 - jnp.sum((p["effects"] / p["sd"]) ** 2 / 2 + jnp.log(p["sd"]))
    return prior - jnp.log1p(((y - p["effects"]) / 0.5) ** 2).sum()


@pytest.mark.parametrize("seed_offset", range(2))
def test_a_neck_that_an_approximate_map_may_hide_is_within_the_mcse(seed_offset, seed):
    """With Cauchy errors, the conditional of an effect has two modes, which no map fits."""
    y = np.r_[stats.norm.ppf(np.linspace(0.03, 0.97, 17), 0, 1.3), -6, 4, 9]
    init, support = {"effects": np.zeros(len(y)), "sd": 1.0}, {"sd": srmc.positive}
    fit = call_without_warnings(srmc.sample, robust_log_density, init, data=y, support=support, seed=seed + seed_offset)
    grid = np.linspace(0.001, 8, 4000)
    cumulative = np.cumsum(np.exp(-(grid**2) / 8) * special.voigt_profile(y, grid[:, None], 0.5).prod(1))
    row = fit.summary().loc["sd"]
    assert_within_mcse(row["q5"], row["q5_error"], np.interp(0.05, cumulative / cumulative[-1], grid))
