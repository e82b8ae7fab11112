"""A sparse linear regression with a non-centered horseshoe prior, on simulated data."""

import numpy as np
from jax.scipy.stats import cauchy, norm

import srmc

init = {"z": np.zeros(20), "local": np.ones(20), "tau": 1.0, "sigma": 1.0}
support = {"local": srmc.interval(0, 100), "tau": srmc.positive, "sigma": srmc.positive}


def log_density(x, data):
    """The local scales are truncated, so that they have a mean and an sd."""
    prior = norm.logpdf(x["z"]).sum() + cauchy.logpdf(x["local"]).sum()
    prior += norm.logpdf(x["tau"], 0, 0.2) + norm.logpdf(x["sigma"], 0, 2)
    return prior + norm.logpdf(data["y"], data["x"] @ (x["z"] * x["local"] * x["tau"]), x["sigma"]).sum()


def load(data_directory):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(80, 20))
    return {"x": x, "y": rng.normal(x[:, :3] @ np.array([1.5, -1, 0.5]))}
