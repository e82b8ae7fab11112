"""A Gaussian in 1,000 dimensions with mean 0 and covariance rho^|i - j|."""

from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

init = {"x": np.zeros(1000)}
support: dict = {}


def log_density(x, data):
    x, rho = x["x"], data["rho"]
    return norm.logpdf(x[0]) + norm.logpdf(x[1:], rho * x[:-1], jnp.sqrt(1 - rho**2)).sum()


def load(data_directory):
    return {"rho": np.array(0.7)}


def get_exact_truth():
    """Every coordinate is a standard normal."""
    return {"mean": 0.0, "sd": 1.0, "q5": NormalDist().inv_cdf(0.05), "q95": NormalDist().inv_cdf(0.95)}
