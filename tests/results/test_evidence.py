"""The evidence of an untempered run with a gradient."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import call_without_warnings
from scipy import special, stats
from statistical_assertions import assert_coverage, assert_within_mcse, simulate_ar1

import srmc
from srmc.estimators.bridge import estimate_bridge


def test_the_error_of_bridge_sampling_covers_with_correlated_draws(rng):
    def compute_log_ratio(x):
        return 7 + stats.norm.logpdf(x) - stats.norm.logpdf(x, 0.5, 1.5)

    draws, proposals = simulate_ar1(rng, 0.8, (300, 4, 500)), rng.normal(0.5, 1.5, (300, 1000))
    pairs = zip(compute_log_ratio(draws), compute_log_ratio(proposals), strict=True)
    assert_coverage(*np.transpose([estimate_bridge(*pair, are_coupled=False) for pair in pairs]), 7)


def test_the_evidence_of_a_funnel_is_exact_and_is_stored_once_read(seed, tmp_path):
    def log_density(x):
        return 7 * jnp.log(x["precision"]) - x["precision"] * (1 + jnp.sum(x["z"] ** 2) / 2)

    fit = srmc.sample(
        log_density, {"precision": 1.0, "z": np.zeros(3)}, support={"precision": srmc.positive}, seed=seed
    )
    fit.save(tmp_path / "before.nc")
    assert_within_mcse(*fit.log_evidence, 1.5 * np.log(2 * np.pi) + special.gammaln(6.5))
    assert fit.log_evidence.error < 0.03
    fit.save(tmp_path / "after.nc")
    assert srmc.load(tmp_path / "after.nc").log_evidence == fit.log_evidence
    assert srmc.load(tmp_path / "before.nc", target=log_density).log_evidence == pytest.approx(fit.log_evidence)
    with pytest.raises(srmc.InputError, match="needs the model"):
        _ = srmc.load(tmp_path / "before.nc").log_evidence


def flat_prior_model():
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(mu), obs=1.0)


def two_modes(x):
    return jnp.logaddexp(-2 * (x - 3) ** 2, -2 * (x + 3) ** 2)


@pytest.mark.parametrize(
    ("create_arguments", "message"),
    [
        (lambda: {"target": srmc.from_numpyro(flat_prior_model)}, "improper"),
        (lambda: {"target": two_modes, "init": 3.0}, "missed_mode"),
        (lambda: {"target": lambda x: -(x**2), "init": 0.0, "draws": 20}, "fewer than 32"),
    ],
)
def test_an_unreliable_evidence_is_withheld_with_the_reason(create_arguments, message):
    fit = call_without_warnings(srmc.sample, **create_arguments(), seed=0)
    with pytest.raises(srmc.InputError, match=f"withheld.*{message}"):
        _ = fit.log_evidence
