"""The density that the default rule gives a kernel: the target, weighted by its first-order Stein features."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from srmc.estimators.stein_features import compute_first_features
from srmc.kernels import Density, Point
from srmc.types import Array

MIN_GRADIENT_FACTOR, MAX_GRADIENT_FACTOR = 0.5, 1.5  # By which the tilt may scale the proposal gradient. Empirical.
MAX_EXPONENT = 40.0  # The product of two exponentials then fits in float32.


@dataclass(frozen=True)
class TiltedDensity(Density):
    """The target, tilted by fixed coefficients."""

    coefficients: Array
    center: Array
    precision: Array
    curvature: Array | float = 1.0  # See `_compute_tilt`.

    def value(self, point: Point) -> jax.Array:
        return point.log_density + self._compute_tilt(point.position, super().force(point))

    def rough_value(self, point: Point) -> jax.Array:
        factors, shifts = self._approximate_tilt()
        offsets = point.position - self.center
        return point.log_density + jnp.sum(self.precision * offsets * (shifts + (1 - factors) * offsets / 2))

    def force(self, point: Point) -> jax.Array:
        factors, shifts = self._approximate_tilt()
        return super().force(point) * factors + self.precision * shifts

    def get_relative_sds(self) -> jax.Array:
        return jax.lax.rsqrt(self._approximate_tilt()[0])

    def _approximate_tilt(self) -> tuple[jax.Array, Array]:
        """The best quadratic approximation on a normal target, which is free: it scales and shifts each score."""
        location, scale = self.coefficients[:2]
        factors = 1 - 2 * scale + self.curvature * (4 * scale**2 + self.precision * location**2)
        return jnp.clip(factors, MIN_GRADIENT_FACTOR, MAX_GRADIENT_FACTOR), location

    def _compute_tilt(self, position: Array, score: Array) -> jax.Array:
        """The log of the weight Π(1 - tanh t), where t is each feature times its coefficient.

        The coefficients fluctuate around zero. Each factor is 1 plus an odd function of one, so it averages to 1 at
        every position, whereas exp(-t) averages to more in the tails. It is also below 2, so the density stays proper.
        It falls exponentially on the other side, which frees a chain that is stuck in a tail.
        A chain that lags behind the coefficients needs less of that correction, which is a `curvature` below 1.
        """
        features = compute_first_features(position - self.center, score)
        location, scale = (
            1 + jnp.exp(jnp.minimum(2 * self.curvature * coefficient * feature, MAX_EXPONENT))
            for coefficient, feature in zip(self.coefficients[:2], features, strict=True)
        )
        return -jnp.sum(jnp.log(location * scale / 4) / self.curvature)


class NormalTiltedDensity(TiltedDensity):
    """Tilted as if the score were a normal target's, so that the tilt does not depend on any discrete parameter."""

    def value(self, point: Point) -> jax.Array:
        return point.log_density + self._compute_normal_tilt(point.position)

    def force(self, point: Point) -> jax.Array:
        return Density.force(self, point) + jax.grad(self._compute_normal_tilt)(point.position)

    def _compute_normal_tilt(self, position: Array) -> jax.Array:
        return self._compute_tilt(position, self.precision * (self.center - position))
