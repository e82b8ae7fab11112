"""A regression with an intercept for each clinic, on simulated data.

srmc sample examples/doses.py --data examples/doses.csv
"""

import jax.numpy as jnp
from jax.scipy.stats import norm

import srmc

support = {"spread": srmc.positive, "noise": srmc.positive}
dims = {"intercept": "clinic"}  # Its rows get the labels of that column.


def init(data):
    return {"slope": 0.0, "mean": 0.0, "spread": 1.0, "noise": 1.0, "intercept": jnp.zeros(len(data["clinic"].labels))}


def log_density(x, data):
    log_prior = norm.logpdf(x["slope"], 0, 5) + norm.logpdf(x["mean"], 0, 10) - x["spread"] - x["noise"]
    log_prior += norm.logpdf(x["intercept"], x["mean"], x["spread"]).sum()
    expected = x["intercept"][data["clinic"]] + x["slope"] * data["dose"]
    return log_prior + norm.logpdf(data["response"], expected, x["noise"]).sum()
