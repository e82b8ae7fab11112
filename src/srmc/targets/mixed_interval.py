"""The support of a vector whose elements have different kinds of bounds, as a list of priors may."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.supports import Interval, Shape, Support
from srmc.types import PyTree


@dataclass(frozen=True, eq=False)
class MixedInterval(Support):
    """Both bounds have the value's shape, and any of their elements may be infinite."""

    low: np.ndarray
    high: np.ndarray

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        if shape != self.low.shape:
            raise InputError(f"The prior has shape {self.low.shape}, but its parameter has shape {shape}.")
        return shape

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        log_jacobian = sum(part.constrain(unconstrained.ravel()[indices])[1] for indices, part in self._split())
        return self._map_parts(lambda part, x: part.constrain(x)[0], jnp.asarray(unconstrained)), log_jacobian

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        return self._map_parts(Interval.unconstrain, value)

    def clip_to_interior(self, value: jax.Array) -> jax.Array:
        return self._map_parts(Interval.clip_to_interior, value)

    def _split(self) -> Iterator[tuple[np.ndarray, Interval]]:
        low, high = self.low.ravel(), self.high.ravel()
        for has_low, has_high in product((False, True), repeat=2):
            if len(indices := np.flatnonzero((np.isfinite(low) == has_low) & (np.isfinite(high) == has_high))):
                yield indices, Interval(low[indices] if has_low else None, high[indices] if has_high else None)

    def _map_parts(self, function: Callable[[Interval, PyTree], PyTree], array: PyTree) -> PyTree:
        indices, parts = zip(*self._split(), strict=True)
        results = [function(part, array.ravel()[each]) for each, part in zip(indices, parts, strict=True)]
        return array.__array_namespace__().concat(results)[np.argsort(np.concatenate(indices))].reshape(array.shape)
