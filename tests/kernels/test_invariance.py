"""Start from exact draws of a fixed tilted density, apply a kernel, and test that the distribution is unchanged."""

from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import jit
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE

import srmc
from srmc.kernels import Density, metropolis
from srmc.kernels.base import TrajectoryTuning
from srmc.repellence.published import ScoreTiltedDensity
from srmc.repellence.tilt import TiltedDensity

pytestmark = pytest.mark.usefixtures("use_float64")

DRAW_COUNT, STEP_COUNT = 20_000, 4
HALF_WIDTH, CELL_COUNT, BIN_COUNT = 5.0, 800, 20  # Of a square that contains the mass. The counts are per side.
TILT_COEFFICIENTS, CENTER, PRECISION = np.array([[0.5, -0.4], [0.2, -0.15]]), np.array([0.3, 0.1]), np.array([1.5, 1.0])
THETA, ALPHA = np.array([0.6, -0.4]), 0.5


def value_and_score(x):
    """A skewed, correlated target. Coordinates are on the last axis."""
    difference = x[..., ::-1] - x
    return (x / 2 - x**4 / 4 - difference**2 / 4).sum(-1), 0.5 - x**3 + difference


def build_tilted_density(rule):
    if rule == "default":
        return TiltedDensity(value_and_score, TILT_COEFFICIENTS, CENTER, PRECISION)
    return ScoreTiltedDensity(value_and_score, THETA, ALPHA, srmc.Repellence.published(ALPHA, force=rule))


@cache
def compute_quadrature(is_default):
    """Return the cells' centers and probabilities, from the formulas of the tilts and not from the library's code."""
    axis = (np.arange(CELL_COUNT) + 0.5) * 2 * HALF_WIDTH / CELL_COUNT - HALF_WIDTH
    x = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)
    value, score = value_and_score(x)
    if is_default:
        terms = TILT_COEFFICIENTS[:, None] * [score, 1 + (x - CENTER) * score]
        tilt = -np.log1p(-np.tanh(terms) * (1 - 1e-16)).sum((0, 2))
    else:
        tilt = ALPHA * score @ THETA
    weights = np.exp(value - tilt)
    return x, weights / weights.sum()


def compute_p_value(kernel, rule, rng, refresh_count=None, step_size=0.5, refinement_count=None):
    centers, weights = compute_quadrature(rule == "default")
    starts = rng.choice(centers, DRAW_COUNT, p=weights) + rng.uniform(-1, 1, (DRAW_COUNT, 2)) * HALF_WIDTH / CELL_COUNT
    density = build_tilted_density(rule)

    def run_chain(arguments):
        keys, start = arguments
        state = kernel.init(density.at(start))._replace(
            step_size=jnp.asarray(step_size),
            tuning=TrajectoryTuning(momentum_refresh_count=refresh_count, max_refinement_count=refinement_count),
        )
        return jax.lax.scan(lambda state, key: kernel.step(key, state, density), state, keys)[0].point

    keys = jax.random.split(jax.random.key(rng.integers(2**31)), (DRAW_COUNT, STEP_COUNT))
    end = jax.device_get(jit(lambda rows: jax.lax.map(run_chain, rows))((keys, starts)))
    assert np.mean(end.position != starts) > 0.8, "the identity kernel is also invariant"
    np.testing.assert_allclose(np.c_[end[1:]], np.c_[value_and_score(end.position)], atol=1e-9, err_msg="cached a tilt")

    observed = np.histogram2d(*end.position.T, BIN_COUNT, [(-HALF_WIDTH, HALF_WIDTH)] * 2)[0]
    expected = DRAW_COUNT * weights.reshape(BIN_COUNT, -1, BIN_COUNT, CELL_COUNT // BIN_COUNT).sum((1, 3))
    is_frequent = expected > 30
    observed, expected = (
        np.r_[count[is_frequent], DRAW_COUNT - count[is_frequent].sum()] for count in (observed, expected)
    )
    return stats.chisquare(observed, expected).pvalue


@pytest.mark.parametrize(
    ("kernel", "refresh_count", "rule"),
    [
        (srmc.NUTS(), None, "default"),
        (srmc.HMC(), None, "exact"),
        (srmc.HMC(), 2.0, "default"),
        (srmc.MALA(), None, "default"),
        (srmc.MALA(), None, "exact"),
        (srmc.RandomWalk(), None, "default"),
        (srmc.RandomWalk(), None, "exact"),
        (srmc.Slice(), None, "default"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, srmc.Kernel) else None,
)
def test_the_tilted_density_is_invariant(kernel, refresh_count, rule, rng):
    assert compute_p_value(kernel, rule, rng, refresh_count) > FALSE_POSITIVE_RATE


def test_a_local_step_size_preserves_invariance(rng):
    """This is the default kernel. At this step size many trajectories are unstable."""
    assert compute_p_value(srmc.HMC(), "default", rng, 1.0, step_size=0.95, refinement_count=2.0) > FALSE_POSITIVE_RATE


@pytest.mark.parametrize(("kernel", "rule"), [(srmc.MALA(), "shifted"), (srmc.HMC(steps=3), "difference")])
def test_an_inexact_proposal_gradient_preserves_invariance(kernel, rule, rng):
    assert compute_p_value(kernel, rule, rng) > FALSE_POSITIVE_RATE


@dataclass(frozen=True, kw_only=True)
class StaleRandomWalk(srmc.Kernel):
    """Compares the proposal's tilted value with the cached, untilted one."""

    def step(self, key, state, density):
        proposal_key, acceptance_key = jax.random.split(key)
        proposal = density.at(state.point.position + state.step_size * jax.random.normal(proposal_key, (2,)))
        log_ratio = density.value(proposal) - state.point.log_density
        return metropolis(jax.random.uniform(acceptance_key), state, proposal, log_ratio)


class UntiltedMALA(srmc.MALA):
    def step(self, key, state, density):
        return super().step(key, state, Density(density.value_and_score))


@pytest.mark.parametrize(
    ("kernel", "rule"), [(StaleRandomWalk(), "default"), (UntiltedMALA(), "exact")], ids=["stale value", "no tilt"]
)
def test_the_invariance_test_rejects_an_incorrect_kernel(kernel, rule, rng):
    assert compute_p_value(kernel, rule, rng) < FALSE_POSITIVE_RATE
