"""Two implicit, volume-preserving integrators. Each is solved forward to move, and in reverse to check a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.kernels.base import Point
from srmc.kernels.manifold.fixed_point import find_root
from srmc.kernels.manifold.geometry import Geometry, LocalMetric
from srmc.types import Scalar


class ImplicitStep(NamedTuple):
    """The implicit part of one step."""

    half_momentum: jax.Array  # At half the step.
    start_velocity: jax.Array  # The position moves by the mean of this and the next.
    end_velocity: jax.Array
    momentum_before_kick: jax.Array  # Before the final explicit half step.
    is_solved: jax.Array


class IntegratorNode(NamedTuple):
    """The point at which one step ends and the next starts."""

    geometry: Geometry
    point: Point
    local_metric: LocalMetric
    proposal_gradient: jax.Array


class Leapfrog(IntegratorNode):
    """The generalized leapfrog. Only the metric is evaluated within its solvers, and a constant one needs no solver."""

    def compute_kick(self, momentum: jax.Array) -> jax.Array:
        return self.proposal_gradient - self.local_metric.compute_kinetic_energy_gradient(momentum)

    def solve_step(
        self,
        momentum: jax.Array,
        step_size: Scalar,
        last_step: ImplicitStep,
        is_reverse_check: jax.Array | bool,
        is_enabled: jax.Array | bool,
    ) -> ImplicitStep:
        factor = self.local_metric.factor

        def update_momentum(half_momentum: jax.Array) -> jax.Array:
            return momentum + step_size / 2 * self.compute_kick(half_momentum)

        def update_velocity(end_velocity: jax.Array) -> jax.Array:
            end = self.point.position + step_size / 2 * (start_velocity + end_velocity)
            return self.geometry.compute_factor(end, is_reused=False).solve(half_momentum)

        if self.geometry.is_constant:
            half_momentum = update_momentum(momentum)
            start_velocity = factor.solve(half_momentum)
            return ImplicitStep(half_momentum, start_velocity, start_velocity, half_momentum, jnp.bool(True))
        half_momentum, has_momentum = find_root(
            update_momentum, momentum, factor.solve, last_step.half_momentum, is_reverse_check, is_enabled
        )
        start_velocity = factor.solve(jnp.where(has_momentum, half_momentum, momentum))
        end_velocity, has_velocity = find_root(
            update_velocity, start_velocity, factor.multiply, last_step.start_velocity, is_reverse_check, has_momentum
        )
        return ImplicitStep(
            half_momentum,
            start_velocity,
            jnp.where(has_velocity, end_velocity, start_velocity),
            half_momentum,
            has_velocity,
        )


class Midpoint(IntegratorNode):
    """The implicit midpoint rule (Brofos and Lederman 2021), which conserves energy better and fails less often.

    It preserves volume only for a gradient field, so it integrates the score. The remainder of the proposal gradient
    is applied in explicit half steps.
    """

    def compute_kick(self, momentum: jax.Array) -> jax.Array:
        return self.proposal_gradient - _zero_nonfinite(self.point.score)

    def solve_step(
        self,
        momentum: jax.Array,
        step_size: Scalar,
        last_step: ImplicitStep,
        is_reverse_check: jax.Array | bool,
        is_enabled: jax.Array | bool,
    ) -> ImplicitStep:
        factor = self.local_metric.factor
        kicked = momentum + step_size / 2 * self.compute_kick(momentum)

        def take_half_step(local_metric: LocalMetric, score: jax.Array, half_momentum: jax.Array) -> jax.Array:
            gradient = _zero_nonfinite(score) - local_metric.compute_kinetic_energy_gradient(half_momentum)
            half_momentum = kicked + step_size / 2 * gradient
            return jnp.concatenate([half_momentum, local_metric.factor.solve(half_momentum)])

        def update(iterate: jax.Array) -> jax.Array:
            half_momentum, velocity = jnp.split(iterate, 2)
            midpoint = self.point.position + step_size / 2 * velocity
            local_metric = self.geometry.compute_local_metric(midpoint)
            return take_half_step(local_metric, self.geometry.density.at(midpoint).score, half_momentum)

        def apply_weight(difference: jax.Array) -> jax.Array:
            half_momentum, velocity = jnp.split(difference, 2)
            return jnp.concatenate([factor.solve(half_momentum), factor.multiply(velocity)])

        initial = take_half_step(self.local_metric, self.point.score, kicked)
        known_root = jnp.concatenate([last_step.half_momentum, last_step.end_velocity])
        root, is_solved = find_root(update, initial, apply_weight, known_root, is_reverse_check, is_enabled)
        half_momentum, velocity = jnp.split(root, 2)
        velocity = jnp.where(is_solved, velocity, factor.solve(momentum))
        return ImplicitStep(half_momentum, velocity, velocity, 2 * half_momentum - kicked, is_solved)


def _zero_nonfinite(score: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(score), score, 0)


SCHEMES: dict[str, type[Midpoint | Leapfrog]] = {"midpoint": Midpoint, "leapfrog": Leapfrog}
