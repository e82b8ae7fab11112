"""Eight schools, non-centered."""

import numpy as np
from jax.scipy.stats import cauchy, norm

import srmc

init = {"z": np.zeros(8), "mu": 0.0, "tau": 1.0}
support = {"tau": srmc.positive}


def log_density(x, data):
    theta = x["mu"] + x["tau"] * x["z"]
    prior = norm.logpdf(x["z"]).sum() + norm.logpdf(x["mu"], 0, 5) + cauchy.logpdf(x["tau"], 0, 5)
    return prior + norm.logpdf(data["y"], theta, data["sigma"]).sum()


def load(data_directory):
    from benchmarks.suite import posteriordb

    return posteriordb.load_data(data_directory, "eight_schools", "y", "sigma")


def load_reference(data_directory):
    from benchmarks.suite import posteriordb

    draws = posteriordb.load_draws(data_directory, "eight_schools-eight_schools_noncentered")
    mu, tau = draws["mu"], draws["tau"]
    return {"z": (draws["theta"] - mu[..., None]) / tau[..., None], "mu": mu, "tau": tau}
