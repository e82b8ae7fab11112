"""Radon in Minnesota: an intercept for each county, non-centered."""

import numpy as np
from jax.scipy.stats import norm

import srmc

init = {"z": np.zeros(85), "mu": 0.0, "b": 0.0, "sigma_a": 1.0, "sigma_y": 1.0}
support = {"sigma_a": srmc.positive, "sigma_y": srmc.positive}


def log_density(x, data):
    prior = norm.logpdf(x["z"]).sum() + norm.logpdf(x["mu"], 0, 10) + norm.logpdf(x["b"], 0, 10)
    prior += norm.logpdf(x["sigma_a"]) + norm.logpdf(x["sigma_y"])
    mean = x["mu"] + x["sigma_a"] * x["z"][data["county"]] + x["b"] * data["floor_measure"]
    return prior + norm.logpdf(data["log_radon"], mean, x["sigma_y"]).sum()


def load(data_directory):
    from benchmarks.suite import posteriordb

    data = posteriordb.load_data(data_directory, "radon_mn", "log_radon", "floor_measure", "county_idx")
    data["county"] = data.pop("county_idx").astype(int) - 1
    return data
