"""Children's test scores: a regression with an interaction and uncentered, so correlated, coefficients."""

import numpy as np
from jax.scipy.stats import cauchy, norm

import srmc

init = {"b": np.zeros(4), "sigma": 1.0}
support = {"sigma": srmc.positive}


def log_density(x, data):
    b, hs, iq = x["b"], data["mom_hs"], data["mom_iq"]
    mean = b[0] + b[1] * hs + b[2] * iq + b[3] * hs * iq
    return cauchy.logpdf(x["sigma"], 0, 2.5) + norm.logpdf(data["kid_score"], mean, x["sigma"]).sum()


def load(data_directory):
    from benchmarks.suite import posteriordb

    return posteriordb.load_data(data_directory, "kidiq", "kid_score", "mom_hs", "mom_iq")


def load_reference(data_directory):
    from benchmarks.suite import posteriordb

    draws = posteriordb.load_draws(data_directory, "kidiq-kidscore_interaction")
    return {"b": draws["beta"], "sigma": draws["sigma"]}
