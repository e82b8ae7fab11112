"""A sigmoid Emax dose-response curve with Student-t errors, on simulated doses below the plateau."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, t

import srmc

init = {"e0": 0.0, "emax": 1.0, "ed50": 1.0, "hill": 1.0, "sigma": 1.0}
support = {"ed50": srmc.positive, "hill": srmc.positive, "sigma": srmc.positive}


def _lognormal_log_density(value, mu, sigma):
    return norm.logpdf(jnp.log(value), mu, sigma) - jnp.log(value)


def log_density(x, data):
    prior = norm.logpdf(x["e0"], 0, 10) + norm.logpdf(x["emax"], 0, 20) + norm.logpdf(x["sigma"], 0, 5)
    prior += _lognormal_log_density(x["ed50"], 3, 1) + _lognormal_log_density(x["hill"], 0, 0.5)
    mean = x["e0"] + x["emax"] * jax.nn.sigmoid(x["hill"] * jnp.log(data["dose"] / x["ed50"]))
    return prior + t.logpdf(data["y"], 4, mean, x["sigma"]).sum()


def load(data_directory):
    rng = np.random.default_rng(3)
    dose = np.repeat([1, 2.5, 5, 10, 20, 40, 80, 120], 12)
    return {"dose": dose, "y": 2 + 12 / (1 + (25 / dose) ** 1.3) + 1.2 * rng.standard_t(4, dose.size)}
