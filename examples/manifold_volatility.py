"""Stochastic volatility: 2,000 latent variables and three parameters under one tridiagonal metric.

    python examples/manifold_volatility.py [--data DIRECTORY]

DIRECTORY contains StochVolData1.mat. The model is that of Girolami and Calderhead (2011), who alternate between the
latent variables and the parameters. Here the two blocks of their metric are joined, and all are updated together.
"""

import jax.numpy as jnp
import numpy as np
from scipy.io import loadmat

import srmc

TRUE_PARAMETERS = {"beta": 0.65, "sigma": 0.15, "phi": 0.98}
SUPPORT = {"beta": srmc.positive, "sigma": srmc.positive, "phi": srmc.interval(-1, 1)}


def log_density(parameters, data):
    beta, sigma, phi, x = parameters["beta"], parameters["sigma"], parameters["phi"], parameters["x"]
    # The priors: p(beta) ∝ 1/beta, sigma² is scaled inverse χ²(10, 0.05), and (phi + 1)/2 is Beta(20, 1.5).
    log_prior = -jnp.log(beta) - 11 * jnp.log(sigma) - 0.25 / sigma**2 + 19 * jnp.log1p(phi) + 0.5 * jnp.log1p(-phi)
    innovation_sum_of_squares = x[0] ** 2 * (1 - phi**2) + jnp.sum((x[1:] - phi * x[:-1]) ** 2)
    log_latent_prior = jnp.log1p(-(phi**2)) / 2 - len(x) * jnp.log(sigma) - innovation_sum_of_squares / (2 * sigma**2)
    squared_residuals = (data["y"] / beta) ** 2 * jnp.exp(-x)
    return log_prior + log_latent_prior - len(x) * jnp.log(beta) - jnp.sum(x + squared_residuals) / 2


def metric(parameters):
    """Return the diagonal and the subdiagonal, in the coordinates log beta, log sigma, logit((phi + 1)/2) and x."""
    sigma, phi = parameters["sigma"], parameters["phi"]
    latent_count = len(parameters["x"])
    phi_entry = (2 * phi**2 + (latent_count - 1 + 21.5) * (1 - phi**2)) / 4
    parameter_entries = jnp.array([2 * latent_count, 2 * latent_count + 1 / sigma**2, phi_entry])
    interior_mask = jnp.ones(latent_count).at[jnp.array([0, -1])].set(0)
    latent_entries = 0.5 + (1 + phi**2 * interior_mask) / sigma**2
    diagonal = jnp.concatenate([parameter_entries, latent_entries])
    subdiagonal = jnp.concatenate([jnp.array([0, phi, 0]), jnp.full(latent_count, -phi / sigma**2)])
    return jnp.stack([diagonal, subdiagonal])


def load_series(data_directory):
    """Return the observations and the true latent variables. Both are simulated if `data_directory` is None."""
    if data_directory:
        arrays = loadmat(data_directory / "StochVolData1.mat")
        return arrays["y"].ravel(), arrays["Truex"].ravel()
    rng = np.random.default_rng(0)
    beta, sigma, phi = TRUE_PARAMETERS.values()
    latents = sigma * rng.standard_normal(2000)
    latents[0] /= np.sqrt(1 - phi**2)
    for index in range(1, len(latents)):
        latents[index] += phi * latents[index - 1]
    return beta * np.exp(latents / 2) * rng.standard_normal(len(latents)), latents


def build_model(data_directory=None):
    observations, _ = load_series(data_directory)
    init = {"beta": observations.std(), "sigma": 0.3, "phi": 0.9, "x": np.zeros(len(observations))}
    return srmc.Model(log_density, init, {"y": observations}, SUPPORT)


def main():
    import manifold_common as common

    options = common.parse_options(__doc__, default_draw_count=300)
    kernels = {
        "ManifoldMALA, simplified": srmc.ManifoldMALA(metric, simplified=True),
        "RiemannHMC": srmc.RiemannHMC(metric),
    }
    fits = common.compare_kernels(build_model(options.data), kernels, options.draws, warmup=150)
    print(fits["RiemannHMC"].summary().loc[list(TRUE_PARAMETERS)])

    figure, (latent_axes, trace_axes) = common.create_panels(2)
    _, true_latents = load_series(options.data)
    common.plot_credible_band(latent_axes, np.arange(len(true_latents)), fits["RiemannHMC"].draws["x"], "posterior")
    latent_axes.plot(true_latents, "k", lw=0.3, label="truth")
    latent_axes.set(xlabel="time", ylabel="log volatility")
    latent_axes.legend(fontsize="small")
    common.plot_traces(trace_axes, fits, lambda draws: draws["sigma"], "sigma")
    figure.savefig(options.figure)


if __name__ == "__main__":
    main()
