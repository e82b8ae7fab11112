"""Targets with a known ground truth: products of identical one-dimensional factors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import srmc


@dataclass
class ProductTarget:
    log_factor: Callable
    dimension: int

    def sample(self, **options):
        return srmc.sample(lambda x: self.log_factor(x).sum(), np.ones(self.dimension), progress=False, **options)

    @cached_property
    def truth(self) -> dict:
        """The statistics by the midpoint rule, on a grid that is fine near 0, has an edge at 0, and has long tails."""
        edges = np.sinh(np.linspace(-10, 10, 2_000_001))
        x = (edges[1:] + edges[:-1]) / 2
        with jax.enable_x64(True):
            log_density = np.maximum(np.asarray(jax.jit(self.log_factor)(x)), -1e4)
        mass = np.exp(log_density) * np.diff(edges)
        mass /= mass.sum()
        mean = mass @ x
        mean_log_density = mass @ log_density
        q5, q95 = np.interp([0.05, 0.95], np.cumsum(mass), edges[1:])
        marginal = {"mean": mean, "sd": np.sqrt(mass @ (x - mean) ** 2), "q5": q5, "q95": q95}
        log_density_sd = np.sqrt(self.dimension * mass @ (log_density - mean_log_density) ** 2)
        truth = {name: np.full(self.dimension, value) for name, value in marginal.items()}
        return truth | {"log_density": (self.dimension * mean_log_density, log_density_sd)}


def _log_gamma_log_density(x):
    return 2 * x - jnp.exp(x)


TARGETS = {
    "wall": ProductTarget(lambda x: jnp.where(x > 0, -0.5 * x**2, -jnp.inf), 1),
    "discontinuity": ProductTarget(lambda x: -0.5 * x**2 + jnp.where(x > 0, 1.0, 0.0), 2),
    "student": ProductTarget(lambda x: -3 * jnp.log1p(x**2 / 5), 4),
    "gumbel": ProductTarget(lambda x: -x - jnp.exp(-x), 8),
    "skew-normal": ProductTarget(lambda x: norm.logpdf(x) + norm.logcdf(4 * x), 3),
    "normal-1000": ProductTarget(norm.logpdf, 1000),
    "log-gamma-1000": ProductTarget(_log_gamma_log_density, 1000),
}
