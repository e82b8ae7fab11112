"""Stochastic volatility as in Girolami and Calderhead (2011), with the 2,000 latents centered and sampled jointly."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, norm

import srmc

init = {"beta": 1.0, "sigma": 1.0, "phi": 0.0, "x": np.zeros(2000)}
support = {"beta": srmc.positive, "sigma": srmc.positive, "phi": srmc.interval(-1, 1)}


def log_density(x, data):
    sigma, phi, latent = x["sigma"], x["phi"], x["x"]
    prior = -jnp.log(x["beta"]) + beta.logpdf((phi + 1) / 2, 20, 1.5)
    prior += -11 * jnp.log(sigma) - 0.25 / sigma**2  # sigma² is scaled-inverse-χ²(10, 0.05)
    prior += norm.logpdf(latent[0], 0, sigma / jnp.sqrt(1 - phi**2))
    prior += norm.logpdf(latent[1:], phi * latent[:-1], sigma).sum()
    return prior + norm.logpdf(data["y"], 0, x["beta"] * jnp.exp(latent / 2)).sum()


def load(data_directory):
    from scipy.io import loadmat

    return {"y": loadmat(Path(data_directory) / "StochVolData1.mat")["y"].ravel().astype(float)}
