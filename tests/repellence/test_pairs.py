"""Repellence from the agreement of neighbors, on a chain, whose edges agree independently."""

import jax.numpy as jnp
import numpy as np
import pytest
from statistical_assertions import assert_mean, compute_variance_ratio_lower_bound

import srmc

pytestmark = pytest.mark.usefixtures("fast_compilation")

SITE_COUNT, COUPLING = 32, 0.6
EDGES = np.c_[np.arange(SITE_COUNT - 1), np.arange(1, SITE_COUNT)]


def chain_log_density(x):
    return COUPLING * jnp.sum(x[1:] * x[:-1] + (1 - x[1:]) * (1 - x[:-1]))


@pytest.mark.parametrize(
    "model, level_count",
    [
        (srmc.Model(chain_log_density, np.zeros(SITE_COUNT), support=srmc.binary), 2),
        (srmc.energy.Potts(EDGES, 3, COUPLING), 3),
    ],
    ids=["derived graph", "declared graph"],
)
def test_agreement_is_unbiased_and_has_a_lower_variance(model, level_count, seed):
    expected = np.exp(COUPLING) / (np.exp(COUPLING) + level_count - 1)
    baseline, repelled = (
        np.mean(np.diff(srmc.sample(model, chains=32, repellence=repellence, seed=seed).draws) == 0, 1) - expected
        for repellence in (None, srmc.Repellence())
    )
    assert_mean(repelled.mean(1), 0)
    assert compute_variance_ratio_lower_bound(baseline, repelled) > 1


@pytest.mark.parametrize("edges", [[0, 1], [[0, 2]], [[-1, 0]], [[0.0, 1.0]]])
def test_invalid_edges_are_refused(edges):
    with pytest.raises(srmc.InputError, match="edges must be rows of two integers from 0 to 1"):
        srmc.sample(
            jnp.sum, np.zeros(2), support=srmc.binary, kernel=srmc.Gibbs(conditionals=jnp.ones_like, edges=edges)
        )
