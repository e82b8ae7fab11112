"""Diamond prices: a regression on 5,000 rows with nearly collinear predictors."""

import numpy as np
from jax.scipy.stats import norm, t

import srmc

init = {"b": np.zeros(24), "Intercept": 0.0, "sigma": 1.0}
support = {"sigma": srmc.positive}


def log_density(x, data):
    prior = norm.logpdf(x["b"]).sum() + t.logpdf(x["Intercept"], 3, 8, 10) + t.logpdf(x["sigma"], 3, 0, 10)
    return prior + norm.logpdf(data["Y"], x["Intercept"] + data["Xc"] @ x["b"], x["sigma"]).sum()


def load(data_directory):
    from benchmarks.suite import posteriordb

    data = posteriordb.load_data(data_directory, "diamonds", "X", "Y")
    predictors = data["X"][:, 1:]
    return {"Xc": predictors - predictors.mean(axis=0), "Y": data["Y"]}


def load_reference(data_directory):
    from benchmarks.suite import posteriordb

    return posteriordb.load_draws(data_directory, "diamonds-diamonds")
