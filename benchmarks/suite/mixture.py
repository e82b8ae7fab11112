"""A mixture of two normals, on simulated data. The second mean is the first plus a positive `gap`, to identify them."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, norm

import srmc

init = {"weight": 0.5, "mu": 0.0, "gap": 1.0, "sigma": np.ones(2)}
support = {"weight": srmc.interval(0, 1), "gap": srmc.positive, "sigma": srmc.positive}


def log_density(x, data):
    weight, sigma = x["weight"], x["sigma"]
    prior = beta.logpdf(weight, 5, 5) + norm.logpdf(x["mu"], 0, 2) + norm.logpdf(x["gap"], 0, 5)
    prior += (norm.logpdf(jnp.log(sigma), 0, 0.5) - jnp.log(sigma)).sum()
    first_component = jnp.log(weight) + norm.logpdf(data["y"], x["mu"], sigma[0])
    second_component = jnp.log1p(-weight) + norm.logpdf(data["y"], x["mu"] + x["gap"], sigma[1])
    return prior + jnp.logaddexp(first_component, second_component).sum()


def load(data_directory):
    rng = np.random.default_rng(2)
    is_first_component = rng.random(300) < 0.4
    return {"y": rng.normal(np.where(is_first_component, -1.5, 1.5), np.where(is_first_component, 0.7, 1.0))}
