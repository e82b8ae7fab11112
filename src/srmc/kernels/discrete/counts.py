"""Gibbs sampling of an integer of any range, within a window of equally spaced values.

A random spacing partitions the positive integers into windows, so a draw from the current one leaves the target
invariant. The central windows span the tuned center, which gives nearly independent draws. Zero belongs to each of
those with an equal share of its weight, so a zero-inflated count crosses to its other mode in one step. The constants
are empirical.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels.base import Info, Point, State
from srmc.kernels.discrete.base import DiscreteDensity, DiscreteKernel, draw_one_hot, draw_uniforms, is_nan_or_posinf
from srmc.targets.conditionals import FullConditionals, derive_terms
from srmc.types import Array, Scalar

if TYPE_CHECKING:
    from srmc.targets import Target

WINDOW_SIZE = 8
SPACING_TAIL_INDEX = 3.0  # Of the Pareto factor of each spacing. An occasional wide window shortens excursions.
TARGET_SQUARED_JUMP, MAX_JUMP_EXCESS = 4.0, 2.0  # In squared spacings, and relative to the target.
MIN_SPACING, MAX_MOMENT_RATE, MIN_SD = 0.7, 0.5, 0.5
MAX_FEATURE_Z_SCORE = 3.0  # A linear tilt would make an exponential tail improper, so the feature saturates there.
FEATURE_SD = 0.5  # That of a fair binary variable, for which the gain of repellence is chosen.


class CountState(NamedTuple):
    """Each field has an entry for each variable."""

    spacing: Array
    center: Array  # The mean of the positive values.
    mean: Array
    variance: Array
    window_mean: Array  # Of the last window, without zero.
    squared_jump: Array  # Expected within the last window, in squared spacings.


class _VariableUpdate(NamedTuple):
    value: jax.Array
    feature_drift: jax.Array
    feature_innovation: jax.Array
    window_mean: jax.Array
    squared_jump: jax.Array
    has_invalid_state: jax.Array


@dataclass(frozen=True, kw_only=True)
class CountGibbs(DiscreteKernel):
    """The position is one row of values from 0 to `max_value`. Repellence acts on a bounded feature of each."""

    max_value: int
    is_gibbs: ClassVar[bool] = True

    def get_conditionals(self, target: "Target", name: str) -> FullConditionals | None:
        return derive_terms(target, name)

    def init(self, point: Point) -> State:
        values, ones = point.position[0], np.ones(point.position.shape[1])
        return super().init(point)._replace(memory=CountState(ones, values, values, ones, values, ones))

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        memory, weight = state.memory, jnp.minimum(rate, MAX_MOMENT_RATE)
        excess = jnp.minimum(memory.squared_jump / TARGET_SQUARED_JUMP - 1, MAX_JUMP_EXCESS)
        deviation = state.point.position[0] - memory.mean
        memory = memory._replace(
            spacing=jnp.clip(memory.spacing * jnp.exp(rate / 2 * excess), MIN_SPACING, self.max_value / WINDOW_SIZE),
            center=memory.center + weight * (memory.window_mean - memory.center),
            mean=memory.mean + weight * deviation,
            variance=memory.variance + weight * ((1 - weight) * deviation**2 - memory.variance),
        )
        return state._replace(memory=memory)

    def step(self, key: jax.Array, state: State, density: DiscreteDensity) -> tuple[State, Info]:  # type: ignore[override]
        values, memory = state.point.position[0], state.memory
        *window_uniforms, uniforms = draw_uniforms(key, 3 * len(values), values.dtype).reshape(3, -1)
        candidates, log_shares = self._draw_candidates(values, memory, *window_uniforms)
        sds = jnp.maximum(jnp.sqrt(memory.variance), MIN_SD) * MAX_FEATURE_Z_SCORE

        def compute_features(counts: jax.Array) -> jax.Array:
            return FEATURE_SD * MAX_FEATURE_Z_SCORE * jnp.tanh((counts - memory.mean) / sds)

        features, fields = compute_features(candidates), jnp.broadcast_to(density.field, (1, len(values)))[0]
        changes = features - compute_features(values)
        # From zero, the jump is measured from the center, so that tuning still finds the positive values' mode.
        origins = jnp.where(values > 0, values, memory.center)

        def draw_update(log_densities: jax.Array, variables: jax.Array | slice) -> _VariableUpdate:
            window, origin, change = candidates[1:, variables], origins[variables], changes[:, variables]
            is_invalid = is_nan_or_posinf(log_densities)
            logits = jnp.where(is_invalid, -jnp.inf, log_densities + log_shares[:, variables])
            drift = jnp.sum(jax.nn.softmax(logits, 0) * change, 0)
            # Given the value, the field is normal with the mean gain · feature / 2, and the variance gain / 2.
            tilts = (fields[variables] + density.gain * drift) * change - density.gain * features[:, variables] ** 2 / 4
            is_drawn = draw_one_hot(jax.nn.softmax(logits + tilts, 0), uniforms[variables]) > 0
            value, drawn_change = (jnp.where(is_drawn, each, 0).sum(0) for each in (candidates[:, variables], change))
            weighted_jumps = jnp.nan_to_num(jax.nn.softmax(logits[1:], 0)) * (window - origin)
            return _VariableUpdate(
                value,
                drift,
                drawn_change - drift,
                origin + weighted_jumps.sum(0),
                jnp.sum(weighted_jumps * (window - origin), 0) / memory.spacing[variables] ** 2,
                is_invalid[1:].any(0) | (is_invalid[0] & (window[0] == 1)),  # A distant zero may be undefined.
            )

        def update_variable(values: jax.Array, index: jax.Array) -> tuple[jax.Array, _VariableUpdate]:
            positions = jnp.where(jnp.arange(len(values)) == index, candidates[:, index, None], values)
            update = draw_update(jax.vmap(density.log_density)(positions[:, None]), index)
            return values.at[index].set(update.value), update

        if density.logits is None:
            updates = jax.lax.scan(update_variable, values, jnp.arange(len(values)))[1]
        else:
            updates = draw_update(jax.lax.map(density.logits, candidates[:, None])[:, 0], slice(None))
        evaluation_count = len(candidates) * (len(values) if density.logits is None else 1)
        point = density.build_point(updates.value[None], updates.feature_drift[None])
        is_invalid, innovation = updates.has_invalid_state.any(), updates.feature_innovation[None]
        memory = memory._replace(window_mean=updates.window_mean, squared_jump=updates.squared_jump)
        info = Info(1.0, point, evaluation_count, is_invalid, innovation=innovation)
        return state._replace(point=point, memory=memory), info

    def _draw_candidates(
        self, values: jax.Array, memory: CountState, spacing_uniforms: jax.Array, offset_uniforms: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return zero and a window for each variable, with the log of the share of each one's weight."""
        spacings = jnp.round(memory.spacing * spacing_uniforms ** (-1 / SPACING_TAIL_INDEX))
        span = WINDOW_SIZE * spacings
        central_start = jnp.ceil(jnp.maximum(memory.center - span / 2, 1))
        offsets = jnp.where(
            values > 0, values - central_start, jnp.minimum(offset_uniforms * spacings // 1, spacings - 1)
        )
        windows = (
            central_start + offsets // span * span + offsets % spacings + jnp.arange(WINDOW_SIZE)[:, None] * spacings
        )
        is_inside = (windows > 0) & (windows <= self.max_value)
        zero_share = jnp.where(offsets // span == 0, -jnp.log(spacings), -jnp.inf)
        return (
            jnp.vstack([jnp.zeros_like(values), jnp.where(is_inside, windows, values)]),
            jnp.vstack([zero_share, jnp.where(is_inside, 0, -jnp.inf)]),
        )
