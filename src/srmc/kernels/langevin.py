"""Langevin kernels. Each takes one leapfrog step from a fully or partly resampled momentum."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels.base import (
    Density,
    Info,
    Kernel,
    Point,
    State,
    TrajectoryTuning,
    compute_acceptance_probability,
    draw_normal_and_uniform,
    metropolis,
    tree_where,
)
from srmc.kernels.integrators import IntegratorState, LeapfrogStep, take_leapfrog_step
from srmc.types import Scalar
from srmc.validation import require_in_range

MAX_TUNED_ENERGY_ERROR = 10.0  # Of an unadjusted step. Empirical: a stable one has about 0.01.
OPTIMAL_MALA_ACCEPTANCE = 0.574  # Roberts and Rosenthal 1998.
# Initial step sizes for a one-dimensional standard normal. Empirical.
ULA_STEP_SCALE, UNDERDAMPED_STEP_SCALE = 0.07, 0.35


def _propose_step(
    point: Point, momentum: jax.Array, step_size: Scalar, density: Density
) -> tuple[IntegratorState, jax.Array]:
    """Return the end of one leapfrog step and its log Metropolis-Hastings ratio."""
    start = IntegratorState.from_point(point, momentum, density)
    end = take_leapfrog_step(start, LeapfrogStep.from_size(step_size), density)
    return end, start.compute_energy(density) - end.compute_energy(density)


def _is_stable(kernel: Kernel, log_ratio: jax.Array) -> jax.Array:
    """An unadjusted chain would not recover from an unstable step. With a fixed step size it is left as published."""
    return jnp.isfinite(log_ratio) & ((log_ratio > -MAX_TUNED_ENERGY_ERROR) | (kernel.step_size is not None))


@dataclass(frozen=True, kw_only=True)
class MALA(Kernel):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996). `step_size` is the proposal's sd."""

    target_accept: float = OPTIMAL_MALA_ACCEPTANCE

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        momentum, (uniform,) = draw_normal_and_uniform(key, state.point.position, 1)
        end, log_ratio = _propose_step(state.point, momentum, state.step_size, density)
        return metropolis(uniform, state, end.point, log_ratio)


@dataclass(frozen=True, kw_only=True)
class ULA(Kernel):
    """The unadjusted Langevin algorithm: x += h·gradient + sqrt(2h)·noise, with h the step size.

    It is biased. Warm-up tunes h so that a Metropolis test would accept with probability `target_accept`.
    """

    target_accept: float = 0.995
    is_adjusted: ClassVar[bool] = False

    def get_initial_step_size(self, dimension: int) -> float:
        return ULA_STEP_SCALE * dimension ** (-1 / 3)

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        momentum, _ = draw_normal_and_uniform(key, state.point.position, 0)
        end, log_ratio = _propose_step(state.point, momentum, jnp.sqrt(2 * state.step_size), density)
        point = tree_where(_is_stable(self, log_ratio), end.point, state.point)
        return state._replace(point=point), Info(compute_acceptance_probability(log_ratio), end.point)


@dataclass(frozen=True, kw_only=True)
class UnderdampedLangevin(Kernel):
    """Unadjusted Langevin dynamics with momentum, by the OBABO splitting. It is biased and tuned like `ULA`.

    Args:
        friction: The decay rate of the momentum. By default, the reciprocal of the target's largest sd.
    """

    target_accept: float = 0.995
    friction: float | None = None
    is_adjusted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.friction is not None:
            require_in_range("friction", self.friction)

    def get_initial_step_size(self, dimension: int) -> float:
        return UNDERDAMPED_STEP_SCALE * dimension ** (-1 / 6)

    def init(self, point: Point) -> State:
        return super().init(point)._replace(tuning=TrajectoryTuning(), memory=np.zeros(point.position.shape))

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        noise, _ = draw_normal_and_uniform(key, state.point.position, 0)
        friction = self.friction or 1 / (state.tuning or TrajectoryTuning()).max_posterior_sd
        persistence = jnp.exp(-state.step_size * friction)
        momentum = persistence * state.memory + jnp.sqrt(1 - persistence**2) * noise
        end, log_ratio = _propose_step(state.point, momentum, state.step_size, density)
        is_stable = _is_stable(self, log_ratio)
        point, momentum = tree_where(is_stable, (end.point, end.momentum), (state.point, -momentum))
        return state._replace(point=point, memory=momentum), Info(compute_acceptance_probability(log_ratio), end.point)
