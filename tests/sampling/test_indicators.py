"""Variable selection with sampled coefficients, against the enumeration of all subsets."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from models import call_without_warnings
from scipy import special, stats
from statistical_assertions import assert_within_mcse

import srmc
from srmc.engine.coupling import Coupling

pytestmark = pytest.mark.usefixtures("fast_compilation")

COUNT, SLAB_SD, SPIKE_SD = 4, 5.0, 0.02
_rng = np.random.default_rng(0)
X = _rng.normal(size=(30, COUNT)) + 0.7 * _rng.normal(size=(30, 1))
Y = X @ [0.6, 0.5, 0, 0] + _rng.normal(size=30)


def product_log_density(x):
    return -0.5 * (jnp.sum((Y - X @ (x["z"] * x["beta"])) ** 2) + jnp.sum((x["beta"] / SLAB_SD) ** 2))


def spike_log_density(x):
    sds = SPIKE_SD + (SLAB_SD - SPIKE_SD) * x["z"]
    return -0.5 * jnp.sum((Y - X @ x["beta"]) ** 2) - jnp.sum((x["beta"] / sds) ** 2 / 2 + jnp.log(sds))


@pytest.mark.parametrize("log_density, spike_sd", [(product_log_density, 0), (spike_log_density, SPIKE_SD)])
def test_inclusion_probabilities_are_exact_and_mix_faster_than_with_gibbs_alone(log_density, spike_sd, seed):
    subsets = np.array([*itertools.product([0, 1], repeat=COUNT)])
    covariances = np.eye(len(Y)) + X * np.where(subsets, SLAB_SD, spike_sd)[:, None] ** 2 @ X.T
    expected = special.softmax([stats.multivariate_normal(cov=each).logpdf(Y) for each in covariances]) @ subsets
    model = srmc.Model(log_density, {"z": np.zeros(COUNT), "beta": np.zeros(COUNT)}, support={"z": srmc.binary})
    fits = [call_without_warnings(srmc.sample, model, kernel=kernel, seed=seed) for kernel in (None, srmc.Gibbs())]
    value, error = fits[0].estimate()
    assert_within_mcse(value["z"], error["z"], expected)
    coupled_count, gibbs_count = (np.count_nonzero(np.diff(fit.draws["z"], axis=1)) for fit in fits)
    assert coupled_count > 2 * gibbs_count


def test_indicators_of_positive_coefficients_do_not_freeze(seed):
    """On the log scale their conditionals are far from normal, so the coupling fits them poorly."""
    y = np.arange(4) / 3
    included = np.exp(0.005 - y / 3) * stats.norm.cdf((y - 0.03) / 0.3) / 3
    model = srmc.Model(
        lambda x: -jnp.sum(x["beta"] / 3 + (y - x["z"] * x["beta"]) ** 2 / 0.18),
        {"z": np.zeros(4), "beta": np.full(4, 0.5)},
        support={"z": srmc.binary, "beta": srmc.positive},
    )
    for offset in range(4):
        value, error = call_without_warnings(srmc.sample, model, seed=4 * seed + offset).estimate()
        assert_within_mcse(value["z"], error["z"], included / (included + stats.norm.pdf(y, 0, 0.3)))


@pytest.mark.usefixtures("use_float64")
def test_a_coupling_is_reversible_and_states_its_slopes(rng):
    coupling = Coupling(
        np.int32(1), jnp.asarray(rng.normal(size=(2, 200))), jnp.exp(rng.normal(size=(2, 200))), np.ones(200)
    )
    position, zeros, step = jnp.asarray(rng.normal(0, 3, 202)), jnp.zeros((1, 200)), 1e-7
    levels = coupling.compute_levels(position, zeros)
    moved = levels.select_position(position, zeros + 1)
    np.testing.assert_allclose(coupling.compute_levels(moved, zeros + 1).select_position(moved, zeros), position)
    slopes = (coupling.compute_levels(position + step, zeros).values[1] - levels.values[1]) / step
    np.testing.assert_allclose(np.log(slopes), levels.log_slopes, atol=1e-5)
