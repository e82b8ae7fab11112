"""Hamiltonian Monte Carlo (Neal 2011) with a jittered trajectory length. The constants are empirical."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from srmc.kernels.base import (
    DIVERGENT_ENERGY_ERROR,
    Density,
    Info,
    Kernel,
    Point,
    State,
    TrajectoryTuning,
    draw_normal_and_uniform,
    metropolis,
    tree_where,
)
from srmc.kernels.integrators import IntegratorState, LeapfrogStep
from srmc.kernels.refinement import refine_trajectory, simulate_trajectory
from srmc.types import Scalar
from srmc.validation import require_integer

# One step size in four is uniform between the tuned one and the smaller of this fraction of it and this value.
SHORT_STEP_PROBABILITY, MIN_STEP_FACTOR, MIN_SHORT_STEP_SIZE = 0.25, 0.25, 0.12
MAX_ANGLE = 2.0  # Of one step, in radians.
# The half-width of a trajectory's relative length falls between these as the step size grows between the next two.
MAX_LENGTH_JITTER, MIN_LENGTH_JITTER = 0.5, 0.15
ROUGH_STEP_SIZE, NORMAL_STEP_SIZE = 0.3, 0.8
LONG_TRAJECTORY_PROBABILITY, LONG_TRAJECTORY_FACTOR, MAX_NONNORMAL_STEP_SIZE = 0.1, 3, 1.0
JITTER_PERIOD_COUNT = 64  # The lower bits of one uniform variate make another.


@dataclass(frozen=True, kw_only=True)
class HMC(Kernel):
    """By default a trajectory lasts about a quarter period of the target's widest direction.

    Args:
        steps: Fixes the number of leapfrog steps instead, with no jitter.
    """

    target_accept: float = 0.9
    steps: int | None = None
    uses_leapfrog: ClassVar[bool] = True
    supports_padding: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None:
            require_integer("steps", self.steps)

    @property
    def _is_tuned(self) -> bool:
        return self.steps is None and self.step_size is None

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        state = super().tune(state, info, rate, target_accept)
        return state._replace(step_size=jnp.minimum(state.step_size, MAX_ANGLE)) if self._is_tuned else state

    def init(self, point: Point) -> State:
        return super().init(point)._replace(tuning=TrajectoryTuning())

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        """Simulate `tuning.momentum_refresh_count` short trajectories, and then a full one, and repeat that.

        The energy changes only when the momentum is resampled. Warm-up requests the short trajectories if that limits
        mixing, as it does for the scale of many latent variables.
        """
        tuning = state.tuning or TrajectoryTuning()
        if tuning.momentum_refresh_count is None:
            return self._simulate_trajectory(key, state, tuning, density)
        period = 1 + jnp.asarray(tuning.momentum_refresh_count, jnp.int32)
        trajectory_count = period * jnp.asarray(1 if tuning.repeat_count is None else tuning.repeat_count, jnp.int32)

        def add_trajectory(index: jax.Array, carry: tuple[State, Info]) -> tuple[State, Info]:
            current, total = carry
            is_last = jax.lax.rem(index + 1, period) == 0
            scaled = tuning._replace(max_posterior_sd=jnp.where(is_last, tuning.max_posterior_sd, 1))
            current, info = self._simulate_trajectory(jax.random.fold_in(key, index), current, scaled, density)
            lowest = jnp.asarray(total.proposal_acceptance)
            is_worst = jnp.logical_not(total.divergent) & (info.divergent | (info.acceptance <= lowest))
            return current, Info(
                total.acceptance + info.acceptance / trajectory_count,
                tree_where(is_worst, info.proposal, total.proposal),
                total.gradients + info.gradients,
                total.divergent | info.divergent,
                info.energy,
                proposal_acceptance=jnp.minimum(lowest, info.acceptance),
            )

        zero = jnp.zeros_like(state.point.log_density)
        initial_total = Info(zero, state.point, jnp.int32(0), jnp.bool(False), zero, proposal_acceptance=zero + 1)
        return jax.lax.fori_loop(0, trajectory_count, add_trajectory, (state, initial_total))

    def _simulate_trajectory(
        self, key: jax.Array, state: State, tuning: TrajectoryTuning, density: Density
    ) -> tuple[State, Info]:
        momentum, (uniform, length_jitter, step_jitter) = draw_normal_and_uniform(key, state.point.position, 3)
        if density.jitter is not None:
            length_jitter, step_jitter = density.jitter
        step_size, planned_count = self._plan_trajectory(state.step_size, tuning, length_jitter, step_jitter)
        start = IntegratorState.from_point(state.point, momentum, density)
        if tuning.max_refinement_count is None:
            step = LeapfrogStep.from_angle(step_size, density) if self._is_tuned else LeapfrogStep.from_size(step_size)
            trajectory = simulate_trajectory(start, step, planned_count, density)
        else:
            trajectory = refine_trajectory(start, step_size, planned_count, density, tuning.max_refinement_count)
        energy = start.compute_energy(density)
        log_ratio = jnp.where(trajectory.is_complete, energy - trajectory.end.compute_energy(density), -jnp.inf)
        state, info = metropolis(
            uniform, state, trajectory.end.point, jnp.where(trajectory.is_reversible, log_ratio, -jnp.inf)
        )
        # The step size is tuned to the first attempt.
        acceptance, is_divergent = (
            jnp.where(trajectory.is_refined, 0, info.acceptance),
            ~(log_ratio > -DIVERGENT_ENERGY_ERROR),
        )
        # An overflow that a shorter step avoids is no hard boundary.
        first = trajectory.first_end
        is_finite = jnp.isfinite(first.log_density) & jnp.isfinite(first.score).all()
        proposal = tree_where(is_finite & ~is_divergent, first, info.proposal)
        return state, Info(acceptance, proposal, trajectory.gradient_count, is_divergent, energy)

    def _plan_trajectory(
        self, step_size: Scalar, tuning: TrajectoryTuning, length_jitter: jax.Array, step_jitter: jax.Array
    ) -> tuple[Scalar, Scalar]:
        """Return the step size and the number of leapfrog steps."""
        if self.steps is not None:
            return step_size, self.steps
        if self._is_tuned:
            duration = _draw_duration(step_size, tuning.max_posterior_sd, length_jitter)
            step_size = _draw_step_size(jnp.minimum(step_size, MAX_ANGLE), step_jitter)
        else:
            duration = jnp.maximum(math.pi / 2 * tuning.max_posterior_sd, step_size) * (0.5 + length_jitter)
        max_step_count = jnp.ceil(tuning.max_leapfrog_steps * (1 + length_jitter) / 2)
        step_count = jnp.minimum(jnp.ceil(duration / step_size), max_step_count)
        return jnp.minimum(step_size, duration / step_count) if self._is_tuned else step_size, step_count


def _draw_duration(step_size: Scalar, max_sd: Scalar, uniform: jax.Array) -> Scalar:
    """A random length avoids resonance. A long tuned step and a unit `max_sd` show that there is only one frequency."""
    normality = jnp.clip((step_size - ROUGH_STEP_SIZE) / (NORMAL_STEP_SIZE - ROUGH_STEP_SIZE), 0, 1)
    half_width = MAX_LENGTH_JITTER + normality * (MIN_LENGTH_JITTER - MAX_LENGTH_JITTER)
    half_width = jnp.minimum(half_width + max_sd - 1, MAX_LENGTH_JITTER)
    # The chain diffuses through a flat tail, which an occasional long trajectory crosses far faster.
    is_long = jax.lax.rem(uniform * JITTER_PERIOD_COUNT, jnp.ones_like(uniform)) < LONG_TRAJECTORY_PROBABILITY
    factor = jnp.where(is_long & (step_size < MAX_NONNORMAL_STEP_SIZE), LONG_TRAJECTORY_FACTOR, 1)
    return math.pi / 2 * max_sd * factor * (1 + half_width * (2 * uniform - 1))


def _draw_step_size(longest: Scalar, uniform: jax.Array) -> jax.Array:
    """An occasional short step can enter regions of high curvature."""
    shortest = jnp.minimum(MIN_STEP_FACTOR * longest, MIN_SHORT_STEP_SIZE)
    return shortest + (longest - shortest) * jnp.minimum(uniform / SHORT_STEP_PROBABILITY, 1)
