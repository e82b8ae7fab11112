"""Hamiltonian dynamics with unit mass, shared by HMC, NUTS and the Langevin kernels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.kernels.base import Density, Point
from srmc.types import Scalar


class IntegratorState(NamedTuple):
    point: Point
    momentum: jax.Array
    gradient: jax.Array

    @classmethod
    def from_point(cls, point: Point, momentum: jax.Array, density: Density) -> "IntegratorState":
        return cls(point, momentum if density.mask is None else momentum * density.mask, density.force(point))

    def compute_energy(self, density: Density) -> jax.Array:
        return compute_kinetic_energy(self.momentum) - density.value(self.point)


def compute_kinetic_energy(momentum: jax.Array) -> jax.Array:
    return 0.5 * jnp.sum(momentum**2)


class LeapfrogStep(NamedTuple):
    """The factors of the gradient in each update of the momentum, and of the momentum in that of the position."""

    kick: Scalar
    drift: Scalar

    @classmethod
    def from_size(cls, step_size: Scalar) -> "LeapfrogStep":
        return cls(step_size / 2, step_size)

    @classmethod
    def from_angle(cls, step_size: Scalar, density: Density) -> "LeapfrogStep":
        """Exact for a normal target with unit covariance, whose flow is a rotation. `step_size` must be below π."""
        sds = density.get_relative_sds()
        return cls(sds * jnp.tan(step_size / 2), sds * jnp.sin(step_size))


def take_leapfrog_step(state: IntegratorState, step: LeapfrogStep, density: Density) -> IntegratorState:
    momentum = state.momentum + step.kick * state.gradient
    point = density.at(state.point.position + step.drift * momentum)
    gradient = density.force(point)
    return IntegratorState(point, momentum + step.kick * gradient, gradient)
