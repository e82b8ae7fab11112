"""Seizure counts in a simulated trial: negative binomial, with an intercept for each patient, non-centered."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import gamma, norm

import srmc

init = {"z": np.zeros(40), "b": np.zeros(4), "tau": 1.0, "phi": 1.0}
support = {"tau": srmc.positive, "phi": srmc.positive}


def log_density(x, data):
    y, phi = data["y"], x["phi"]
    prior = norm.logpdf(x["z"]).sum() + norm.logpdf(x["b"], 0, 2.5).sum()
    prior += norm.logpdf(x["tau"]) + gamma.logpdf(phi, 2, scale=10)
    log_mean = data["X"] @ x["b"] + x["tau"] * x["z"][data["patient"]]
    normalizer = gammaln(y + phi) - gammaln(phi) + phi * jnp.log(phi)
    return prior + (normalizer + y * log_mean - (y + phi) * jnp.log(phi + jnp.exp(log_mean))).sum()


def load(data_directory):
    rng = np.random.default_rng(1)
    patient, visit = np.divmod(np.arange(160), 4)
    treated = patient % 2
    baseline = rng.normal(size=40)[patient]
    X = np.column_stack([np.ones(160), treated, baseline, visit - 1.5])
    mean = np.exp(X @ [1.7, -0.3, 0.6, -0.1] + rng.normal(0, 0.5, 40)[patient])
    return {"X": X, "patient": patient, "y": rng.negative_binomial(6, 6 / (6 + mean))}
