"""Integration of a trajectory, with a check that every implicit step is reversible."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.kernels.base import DIVERGENT_ENERGY_ERROR, Point
from srmc.kernels.manifold.geometry import Geometry
from srmc.kernels.manifold.schemes import SCHEMES, ImplicitStep, Leapfrog
from srmc.types import Scalar


class TrajectoryState(NamedTuple):
    point: Point
    momentum: jax.Array
    energy: jax.Array
    initial_energy: jax.Array
    initial_velocity: jax.Array
    step_count: jax.Array
    is_valid: jax.Array  # Whether every step and its reverse were solved.
    is_divergent: jax.Array


class _LoopState(NamedTuple):
    trajectory: TrajectoryState
    last_step: ImplicitStep
    point: Point  # The end of `last_step`.
    should_continue: jax.Array


def integrate_trajectory(
    scheme: str, geometry: Geometry, start: Point, normal: jax.Array, step_size: Scalar, planned_count: Scalar
) -> TrajectoryState:
    """Take up to `planned_count` steps, from the momentum that the standard normal vector `normal` maps to.

    Each iteration linearizes the metric at one position, and uses that three times: to finish the previous step, to
    check its reverse, and to start the next. An unsolved step ends where an explicit step would. It is rejected, but
    its end point shows whether a hard boundary or the metric caused the failure.
    """
    density = geometry.density
    node_type = Leapfrog if geometry.is_constant else SCHEMES[scheme]

    def visit_node(carry: _LoopState) -> _LoopState:
        trajectory, last_step, point, _ = carry
        step_count = trajectory.step_count + 1
        is_first = step_count == 0
        local_metric = geometry.compute_local_metric(point.position)
        factor = local_metric.factor
        node = node_type(geometry, point, local_metric, geometry.compute_proposal_gradient(point))
        final_momentum = last_step.momentum_before_kick + step_size / 2 * node.compute_kick(last_step.half_momentum)
        momentum = jnp.where(is_first, factor.transform_normal(normal), final_momentum)
        velocity = factor.solve(momentum)
        log_volume = factor.compute_log_volume()
        energy = momentum @ velocity / 2 + log_volume - density.value(point)
        initial_energy = jnp.where(is_first, energy, trajectory.initial_energy)
        # Stop at a divergence, before any overflow, so that a non-finite log density implies a hard boundary.
        is_stable = energy - initial_energy < DIVERGENT_ENERGY_ERROR
        is_valid = last_step.is_solved & is_stable

        def solve_direction(is_valid: jax.Array, is_reverse_check: jax.Array) -> tuple[jax.Array, ImplicitStep]:
            signed_step_size = jnp.where(is_reverse_check, -step_size, step_size)
            is_enabled = is_valid & jnp.where(is_reverse_check, ~is_first, step_count < planned_count)
            step = node.solve_step(momentum, signed_step_size, last_step, is_reverse_check, is_enabled)
            return is_valid & (step.is_solved | ~is_reverse_check | is_first), step

        if geometry.is_constant:
            next_step = node.solve_step(momentum, step_size, last_step, False, True)
        else:
            # A loop over the two directions compiles the solvers once.
            is_valid, steps = jax.lax.scan(solve_direction, is_valid, jnp.array([True, False]))
            next_step = jax.tree.map(lambda pair: pair[1], steps)

        is_divergent = jnp.isnan(log_volume) | (last_step.is_solved & ~is_stable)
        initial_velocity = jnp.where(is_first, velocity, trajectory.initial_velocity)
        trajectory = TrajectoryState(
            point, momentum, energy, initial_energy, initial_velocity, step_count, is_valid, is_divergent
        )
        should_continue = is_valid & (step_count < planned_count)
        position = point.position + step_size / 2 * (next_step.start_velocity + next_step.end_velocity)
        next_point = jax.lax.cond(should_continue, density.at, lambda _: point, position)
        return _LoopState(trajectory, next_step, next_point, should_continue)

    zeros, zero, true = jnp.zeros_like(normal), jnp.zeros((), normal.dtype), jnp.bool(True)
    trajectory = TrajectoryState(start, zeros, zero, zero, zeros, jnp.int32(-1), true, ~true)
    initial = _LoopState(trajectory, ImplicitStep(zeros, zeros, zeros, zeros, true), start, true)
    return jax.lax.while_loop(lambda carry: carry.should_continue, visit_node, initial).trajectory
