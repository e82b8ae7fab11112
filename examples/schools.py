"""Eight schools: the effect of coaching on SAT-V scores, pooled over eight experiments.

The effects `y` and their standard errors `sigma` are from D. B. Rubin, "Estimation in parallel randomized
experiments", Journal of Educational Statistics 6(4), 1981, rounded to integers.

    srmc sample examples/schools.py --data examples/schools.json
"""

import jax.numpy as jnp
from jax.scipy.stats import cauchy, norm

import srmc

support = {"tau": srmc.positive}


def init(data):
    return {"mu": 0.0, "tau": 1.0, "z": jnp.zeros(len(data["y"]))}


def derived(x):
    """Return the effect in each school. This non-centered parameterization avoids a funnel."""
    return {"theta": x["mu"] + x["tau"] * x["z"]}


def log_density(x, data):
    log_prior = norm.logpdf(x["mu"], 0, 5) + cauchy.logpdf(x["tau"], 0, 5) + norm.logpdf(x["z"]).sum()
    return log_prior + norm.logpdf(data["y"], derived(x)["theta"], data["sigma"]).sum()
