"""Slice sampling (Neal 2003) of each coordinate in turn, in the quantile space of a Cauchy distribution.

There the real line is a bounded bracket, so there is no stepping out and no width to tune. On a whitened target, most
first proposals are accepted. This is the quantile slice sampler of Heiner et al.
(arXiv:2407.12608).
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from srmc.errors import InputError
from srmc.kernels.base import Density, Info, Kernel, Point, State, tree_where
from srmc.types import Scalar

CAUCHY_SCALE = 0.8  # In whitened units. Empirical.
MAX_TRIAL_COUNT = 100  # By then the bracket is narrower than the rounding error, and the coordinate stays unchanged.


class _Bracket(NamedTuple):
    """The state of the shrinkage procedure. The bounds are angles: arctan(coordinate / CAUCHY_SCALE)."""

    low: jax.Array
    high: jax.Array
    proposal: Point
    invalid_point: Point  # The last proposal whose log density was NaN or +inf, if there was one.
    is_accepted: jax.Array
    trial_count: jax.Array


@dataclass(frozen=True, kw_only=True)
class Slice(Kernel):
    """A step updates every coordinate once, for about two density evaluations each. It needs no gradient.

    A log density of -inf is a valid boundary for this kernel.
    """

    uses_gradient: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.step_size is not None:
            raise InputError(f"Slice has no step size, got step_size={self.step_size!r}.")

    def get_initial_step_size(self, dimension: int) -> float:
        return CAUCHY_SCALE

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        return state

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        def update(index: jax.Array, carry: tuple[Point, Point, jax.Array]) -> tuple[Point, Point, jax.Array]:
            current, invalid_point, trial_count = carry
            bracket = _shrink_bracket(jax.random.fold_in(key, index), index, current, invalid_point, density)
            current = tree_where(bracket.is_accepted, bracket.proposal, current)
            return current, bracket.invalid_point, trial_count + bracket.trial_count

        dimension = len(state.point.position)
        initial = state.point, state.point, jnp.int32(0)
        point, invalid_point, trial_count = jax.lax.fori_loop(0, dimension, update, initial)
        acceptance = jnp.asarray(dimension / trial_count, point.position.dtype)
        return state._replace(point=point), Info(acceptance, invalid_point, trial_count)


def _shrink_bracket(
    key: jax.Array, index: jax.Array, current: Point, invalid_point: Point, density: Density
) -> _Bracket:
    """Propose values of coordinate `index` until one lies in the slice."""

    def draw_uniform(counter: jax.Array | int) -> jax.Array:
        return jax.random.uniform(jax.random.fold_in(key, counter), (), current.position.dtype)

    def compute_angle_log_density(point: Point) -> jax.Array:
        return density.value(point) + 2 * jnp.log(jnp.hypot(1, point.position[index] / CAUCHY_SCALE))

    def should_continue(bracket: _Bracket) -> jax.Array:
        return ~bracket.is_accepted & (bracket.trial_count < MAX_TRIAL_COUNT)

    def propose_angle(bracket: _Bracket) -> _Bracket:
        angle = bracket.low + (bracket.high - bracket.low) * draw_uniform(bracket.trial_count + 1)
        proposal = density.at(current.position.at[index].set(CAUCHY_SCALE * jnp.tan(angle)))
        is_valid = proposal.log_density < jnp.inf
        is_below = angle < current_angle
        return _Bracket(
            jnp.where(is_below, angle, bracket.low),
            jnp.where(is_below, bracket.high, angle),
            proposal,
            tree_where(is_valid, bracket.invalid_point, proposal),
            is_valid & (compute_angle_log_density(proposal) >= slice_level),
            bracket.trial_count + 1,
        )

    current_angle = jnp.arctan(current.position[index] / CAUCHY_SCALE)
    slice_level = compute_angle_log_density(current) + jnp.log1p(-draw_uniform(0))
    max_angle = jnp.asarray(math.pi / 2, current_angle.dtype)
    initial = _Bracket(-max_angle, max_angle, current, invalid_point, jnp.bool(False), jnp.int32(0))
    return jax.lax.while_loop(should_continue, propose_angle, initial)
