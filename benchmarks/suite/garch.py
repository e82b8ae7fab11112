"""GARCH(1, 1) with flat priors: a recursion, and a bound that depends on another parameter."""

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import srmc

init = {"mu": 0.0, "alpha0": 1.0, "alpha1": 0.5, "beta1": 0.25}
support = {
    "alpha0": srmc.positive,
    "alpha1": srmc.interval(0, 1),
    "beta1": lambda x: srmc.interval(0, 1 - x["alpha1"]),
}


def log_density(x, data):
    def step(variance, shock):
        variance = shock + x["beta1"] * variance
        return variance, variance

    y = data["y"]
    initial_variance = data["sigma1"] ** 2
    shocks = x["alpha0"] + x["alpha1"] * (y[:-1] - x["mu"]) ** 2
    _, later_variances = jax.lax.scan(step, initial_variance, shocks)
    return norm.logpdf(y, x["mu"], jnp.sqrt(jnp.append(initial_variance, later_variances))).sum()


def load(data_directory):
    from benchmarks.suite import posteriordb

    return posteriordb.load_data(data_directory, "garch", "y", "sigma1")


def load_reference(data_directory):
    from benchmarks.suite import posteriordb

    return posteriordb.load_draws(data_directory, "garch-garch11")
