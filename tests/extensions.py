"""A transform and an adaptive kernel that use only the public interfaces. Stored fixtures depend on this code."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import srmc
from srmc.adaptation import WindowResult
from srmc.kernels import metropolis

DEGREES_OF_FREEDOM = 8


def funnel(x):
    """Neal's funnel, normalized: x[0] ~ N(0, 3²), and the other coordinates have the sd exp(x[0] / 2)."""
    return jax.scipy.stats.norm.logpdf(x[0], 0, 3) + jax.scipy.stats.norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()


class ScaleByFirst(srmc.Transform):
    """x[i] = w[i] · exp(slope · w[0]) for i > 0. A slope of 1/2 makes the funnel normal."""

    def __init__(self, slope):
        self.slope = slope

    def forward(self, w):
        log_scale = self.slope * w[0]
        return w.at[1:].multiply(jnp.exp(log_scale)), (len(w) - 1) * log_scale

    def inverse(self, x):
        return x.at[1:].multiply(jnp.exp(-self.slope * x[0]))


class Proposal(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray


@jax.tree_util.register_dataclass
@dataclass
class Progress:
    window_count: int


class IndependenceSampler(srmc.Kernel):
    """Proposes from a Student t distribution that is fitted to the draws of all chains."""

    def init(self, point):
        return (
            super().init(point)._replace(tuning=Proposal(np.zeros(point.position.shape), np.ones(point.position.shape)))
        )

    def step(self, key, state, density):
        proposal_key, accept_key = jax.random.split(key)
        mean, sd = state.tuning

        def compute_log_weight(point):
            return density.value(point) - jax.scipy.stats.t.logpdf(point.position, DEGREES_OF_FREEDOM, mean, sd).sum()

        normals = jax.random.normal(proposal_key, (1 + DEGREES_OF_FREEDOM, len(mean)), mean.dtype)
        proposal = density.at(mean + sd * normals[0] / jnp.sqrt(jnp.mean(normals[1:] ** 2, 0)))
        log_ratio = compute_log_weight(proposal) - compute_log_weight(state.point)
        return metropolis(jax.random.uniform(accept_key), state, proposal, log_ratio)

    def create_adaptation(self):
        return ProposalAdaptation()


class ProposalAdaptation(srmc.Adaptation):
    """Fits the transform in the first windows, and the proposal in all of them."""

    TRANSFORM_WINDOW_COUNT = 5

    def init(self, sampler):
        return Progress(0), sampler

    def update(self, state, sampler, window):
        progress = Progress(state.window_count + 1)
        if state.window_count >= self.TRANSFORM_WINDOW_COUNT:
            proposal = Proposal(window.positions.mean((0, 1)), window.positions.std((0, 1)))
            return WindowResult(progress, sampler.with_shared_states(tuning=proposal))
        x = window.unconstrained_positions.reshape(window.records.draw_count, -1)
        slope = np.polyfit(x[:, 0], np.log(np.abs(x[:, 1:])).mean(1), 1)[0]
        return WindowResult(progress, sampler, has_converged=False, transform=ScaleByFirst(float(np.clip(slope, 0, 1))))
