"""The joint move of binary indicators and their coefficients, as variable selection needs.

A coefficient keeps its standardized value while its indicator is drawn, so it moves to where the other level has mass.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from srmc.types import Array

# In sds. Beyond it a coefficient is shifted but not scaled, so that a poor fit cannot confine it. Empirical.
LINEAR_RADIUS = 2.5


class CoefficientLevels(NamedTuple):
    """Where the coefficients would be for each level of their indicators."""

    start: Array
    values: jax.Array  # (level, variable)
    log_slopes: jax.Array  # Of the value at level 1, in that at level 0.

    def select_position(self, position: jax.Array, one_hot: jax.Array) -> jax.Array:
        values = jnp.where(one_hot[0], self.values[1], self.values[0])
        return jax.lax.dynamic_update_slice(position, values, (self.start,))

    def compute_log_determinant(self, one_hot: jax.Array) -> jax.Array:
        return jnp.sum(one_hot[0] * self.log_slopes)


class Coupling(NamedTuple):
    """A normal fit to each coefficient, given each level of its indicator. Arrays are (level, variable)."""

    start: Array  # The index of the first coefficient among the continuous coordinates.
    means: Array
    sds: Array
    probabilities: Array  # (variable,): of using it in a sweep. The other sweeps keep a poor fit from freezing a chain.

    def draw_subset(self, key: jax.Array) -> Self:
        """Return the coupling of one sweep, in which some coefficients do not move."""
        is_used = jax.random.uniform(key, self.probabilities.shape) < self.probabilities
        return self._replace(means=jnp.where(is_used, self.means, 0), sds=jnp.where(is_used, self.sds, 1))

    def compute_levels(self, position: jax.Array, one_hot: jax.Array) -> CoefficientLevels:
        return self.move_values(jax.lax.dynamic_slice(position, (self.start,), one_hot.shape[1:]), one_hot)

    def move_values(self, values: Array, one_hot: Array) -> CoefficientLevels:
        xp = values.__array_namespace__()
        is_current = xp.arange(2)[:, None] == one_hot
        mean, sd = (xp.sum(is_current * array, 0) for array in (self.means, self.sds))
        standardized = (values - mean) / sd
        clipped = xp.clip(standardized, -LINEAR_RADIUS, LINEAR_RADIUS)
        moved = values + (self.means - mean) + (self.sds - sd) * clipped
        log_slopes = xp.where(standardized == clipped, xp.log(self.sds[1] / self.sds[0]), 0)
        return CoefficientLevels(self.start, moved, log_slopes)
