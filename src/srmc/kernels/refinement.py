"""A trajectory with a local step size: where the integrator is unstable, it is repeated with shorter steps.

The proposal is that of the first stable attempt. It is valid only if the earlier attempts from its end are unstable
too, so that the reverse move would choose the same step size. The constants are empirical.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.kernels.base import DIVERGENT_ENERGY_ERROR, MAX_LEAPFROG_STEPS, Density, Point, tree_where
from srmc.kernels.integrators import IntegratorState, LeapfrogStep, compute_kinetic_energy, take_leapfrog_step
from srmc.types import Scalar

MAX_STABLE_ENERGY_RANGE = 8.0  # Along a trajectory, so that it is the same in both directions.
REFINEMENT_FACTOR = 3  # Of the number of steps, from one attempt to the next.


class Trajectory(NamedTuple):
    end: IntegratorState
    first_end: Point  # Of the first attempt. If that was unstable, it may lie in a narrow mode.
    gradient_count: jax.Array
    is_complete: jax.Array  # If not, it diverged or met a non-finite density.
    is_reversible: jax.Array | bool = True
    is_refined: jax.Array | bool = False


class _Search(NamedTuple):
    trajectory: Trajectory
    level: jax.Array
    checked_level_count: jax.Array  # The level of the proposal during the reverse attempts, and 0 before them.
    is_done: jax.Array


def simulate_trajectory(
    start: IntegratorState, step: LeapfrogStep, step_count: Scalar, density: Density, max_range: Scalar | None = None
) -> Trajectory:
    """Stop at a divergence, before any overflow, so that a non-finite log density implies a hard boundary."""

    def compute_energy(state: IntegratorState) -> jax.Array:
        return compute_kinetic_energy(state.momentum) - density.rough_value(state.point)

    def is_stable(lowest: jax.Array, highest: jax.Array) -> jax.Array:
        has_diverged = ~(highest <= initial_energy + DIVERGENT_ENERGY_ERROR)
        return ~has_diverged if max_range is None else ~has_diverged & (highest - lowest <= max_range)

    def take_step(carry: tuple[IntegratorState, jax.Array, jax.Array, jax.Array]) -> tuple:
        state, count, lowest, highest = carry
        state = take_leapfrog_step(state, step, density)
        energy = compute_energy(state)
        return state, count + 1, jnp.minimum(lowest, energy), jnp.maximum(highest, energy)

    initial_energy = compute_energy(start)
    end, count, *energies = jax.lax.while_loop(
        lambda carry: (carry[1] < step_count) & is_stable(*carry[2:]),
        take_step,
        (start, jnp.int32(0), initial_energy, initial_energy),
    )
    return Trajectory(end, end.point, count, is_stable(*energies))


def refine_trajectory(
    start: IntegratorState, step_size: Scalar, step_count: Scalar, density: Density, max_level: Scalar
) -> Trajectory:
    """One loop makes the attempts in both directions, so that the density is compiled once."""
    max_level = jnp.minimum(
        max_level, jnp.floor(jnp.log(MAX_LEAPFROG_STEPS / step_count) / math.log(REFINEMENT_FACTOR))
    )

    def make_attempt(search: _Search) -> _Search:
        trajectory, level, is_reverse = search.trajectory, search.level, search.checked_level_count > 0
        origin = tree_where(is_reverse, trajectory.end._replace(momentum=-trajectory.end.momentum), start)
        factor = (REFINEMENT_FACTOR**level).astype(origin.momentum.dtype)
        max_range = jnp.where(level < max_level, MAX_STABLE_ENERGY_RANGE, jnp.inf)
        attempt = simulate_trajectory(
            origin, LeapfrogStep.from_angle(step_size / factor, density), step_count * factor, density, max_range
        )
        should_refine = ~attempt.is_complete & (level < max_level)
        should_reverse = ~is_reverse & attempt.is_complete & (level > 0)
        result = Trajectory(
            tree_where(is_reverse, trajectory.end, attempt.end),
            tree_where(trajectory.gradient_count > 0, trajectory.first_end, attempt.first_end),
            trajectory.gradient_count + attempt.gradient_count,
            is_reverse | attempt.is_complete,
            ~is_reverse | should_refine,
            is_reverse | (level > 0),
        )
        is_done = ~should_reverse & (~should_refine | (level + 1 == search.checked_level_count))
        checked_level_count = jnp.where(should_reverse, level, search.checked_level_count)
        return _Search(result, jnp.where(should_reverse, 0, level + 1), checked_level_count, is_done)

    zero, false = jnp.int32(0), jnp.bool(False)
    initial = _Search(Trajectory(start, start.point, zero, false, false, false), zero, zero, false)
    return jax.lax.while_loop(lambda search: ~search.is_done, make_attempt, initial).trajectory
