"""A normal approximation to each known mode, and exact moves between them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels.discrete.base import draw_one_hot, logits_to_probabilities
from srmc.types import Array

MAX_MODE_COUNT = 24  # Empirical. A jump evaluates the density once for each mode.
PADDED_MODE_COUNTS = (4, 8, MAX_MODE_COUNT)  # Each of these sizes is compiled separately.
ELLIPSOID_Z_SCORE = 3  # In sds of the chi-squared distribution of a normal's squared distance.


class LaplaceApproximation(NamedTuple):
    """N(center, covariance_root · covariance_root') in unconstrained space. A stack of them has a leading axis."""

    center: Array
    covariance_root: Array
    inverse_root: Array
    log_volume: Array  # The log determinant of `covariance_root`.
    log_mass: Array

    def compute_squared_distances(self, positions: np.ndarray) -> np.ndarray:
        """Return squared Mahalanobis distances from the center."""
        return np.square((positions - self.center) @ self.inverse_root.T).sum(-1)

    def contains(self, positions: np.ndarray) -> np.ndarray:
        """Whether each position is in the ellipsoid that has nearly all of the mode's mass."""
        dimension = len(self.center)
        return self.compute_squared_distances(positions) < dimension + ELLIPSOID_Z_SCORE * math.sqrt(2 * dimension)


def stack_modes(modes: list[LaplaceApproximation]) -> LaplaceApproximation | None:
    """Stack the modes with the most mass, normalize their masses, and pad the stack with modes of zero mass."""
    if not modes:
        return None
    modes = sorted(modes, key=lambda mode: -float(mode.log_mass))[:MAX_MODE_COUNT]
    log_total = np.logaddexp.reduce([mode.log_mass for mode in modes])
    modes = [mode._replace(log_mass=mode.log_mass - log_total) for mode in modes]
    padded_count = next(count for count in PADDED_MODE_COUNTS if count >= len(modes))
    padding = [modes[0]._replace(log_mass=np.array(-np.inf))] * (padded_count - len(modes))
    return LaplaceApproximation(*map(np.array, zip(*modes, *padding, strict=True)))


def compute_component_log_densities(modes: LaplaceApproximation, position: jax.Array) -> jax.Array:
    """Return the log of each term of the mixture's density."""
    z = jnp.einsum("kij,kj->ki", modes.inverse_root, position - modes.center)
    return modes.log_mass - modes.log_volume - (jnp.sum(z**2, 1) + len(position) * math.log(2 * math.pi)) / 2


def draw_from_mixture(key: jax.Array, modes: LaplaceApproximation) -> jax.Array:
    mode_key, offset_key = jax.random.split(key)
    index = jax.random.categorical(mode_key, modes.log_mass)
    normal = jax.random.normal(offset_key, modes.center.shape[1:], modes.center.dtype)
    return modes.center[index] + modes.covariance_root[index] @ normal


def jump_between_modes(
    key: jax.Array, modes: LaplaceApproximation, position: jax.Array, log_density: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Resample the mode given the whitened offset from it. Return the new position, and the innovation of the label.

    This is a Gibbs step on the mode's label, so it is exact for any approximations.
    """

    def compute_log_responsibilities(image: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(compute_component_log_densities(modes, image))

    uniforms = jax.random.uniform(key, (2,), position.dtype)
    responsibilities = logits_to_probabilities(compute_component_log_densities(modes, position))
    current_index = draw_one_hot(responsibilities, uniforms[0]).argmax()
    offset = modes.inverse_root[current_index] @ (position - modes.center[current_index])
    images = jnp.asarray(modes.center + modes.covariance_root @ offset).at[current_index].set(position)
    log_responsibilities = jnp.diagonal(jax.vmap(compute_log_responsibilities)(images))
    logits = jax.vmap(log_density)(images) + log_responsibilities + modes.log_volume
    probabilities = logits_to_probabilities(jnp.where(jnp.isfinite(logits), logits, -jnp.inf))
    selected = draw_one_hot(probabilities, uniforms[1])
    is_valid = jnp.isfinite(probabilities).all()
    return jnp.where(is_valid, images[selected.argmax()], position), jnp.where(is_valid, selected - probabilities, 0)
