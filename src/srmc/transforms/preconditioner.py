"""The fitted affine map: kernels move in z, where w = center + scale · S z and S is symmetric.

So every kernel is preconditioned without knowing it, and the Stein features of z are nearly uncorrelated.
"""

from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

MAX_DENSE_DIMENSION = 128  # Empirical: beyond it, the dense product costs more than a cheap gradient.
MAX_RANK = 32  # Of a low-rank map. It fixes the shape of its arrays, so that a new rank compiles nothing.

Vectors = TypeVar("Vectors", np.ndarray, jax.Array)


class DenseMap(NamedTuple):
    matrix: np.ndarray
    inverse: np.ndarray

    def apply(self, vectors: Vectors, invert: bool = False) -> Vectors:
        return vectors @ (self.inverse if invert else self.matrix)

    def compute_row_norms(self) -> np.ndarray:
        return np.linalg.norm(self.matrix, axis=1)

    def compute_log_determinant(self) -> float:
        return np.linalg.slogdet(self.matrix)[1]


class LowRankMap(NamedTuple):
    """The identity, scaled along the first `rank` of some orthonormal directions."""

    directions: np.ndarray
    scales: np.ndarray
    rank: np.int32

    def apply(self, vectors: Vectors, invert: bool = False) -> Vectors:
        if not len(self.scales):
            return vectors
        change = (1 / self.scales if invert else self.scales) - 1
        if isinstance(vectors, np.ndarray):
            active = self.directions[: self.rank]
            return vectors + (vectors @ active.T * change[: self.rank]) @ active if self.rank else vectors

        # A loop costs only the rank in use, and a new rank compiles nothing.
        def scale_direction(index: jax.Array, vector: jax.Array) -> jax.Array:
            return vector + change[index] * jnp.dot(self.directions[index], vector) * self.directions[index]

        return jax.lax.fori_loop(0, self.rank, scale_direction, vectors)

    def compute_row_norms(self) -> np.ndarray:
        return np.sqrt(1 + (self.scales**2 - 1) @ self.directions**2)

    def compute_log_determinant(self) -> float:
        return np.log(self.scales[: self.rank]).sum()


class Preconditioner(NamedTuple):
    """Its methods take one traced vector, or NumPy arrays with the coordinates on the last axis."""

    center: np.ndarray
    scale: np.ndarray
    linear_map: DenseMap | LowRankMap

    @classmethod
    def create_identity(cls, dimension: int) -> Self:
        """A preconditioner that is never fitted, and so costs nothing."""
        linear_map = LowRankMap(np.zeros((0, dimension)), np.ones(0), np.int32(0))
        return cls(np.zeros(dimension), np.ones(dimension), linear_map)

    @classmethod
    def from_low_rank(cls, center: np.ndarray, scale: np.ndarray, directions: np.ndarray, scales: np.ndarray) -> Self:
        """The result is dense up to `MAX_DENSE_DIMENSION`, so that all fits in one dimension have one structure."""
        padding = MAX_RANK - len(scales)
        directions = np.pad(directions, ((0, padding), (0, 0)))
        linear_map = LowRankMap(directions, np.r_[scales, np.ones(padding)], np.int32(len(scales)))
        if len(center) > MAX_DENSE_DIMENSION:
            return cls(center, scale, linear_map)
        identity = np.eye(len(center))
        return cls(center, scale, DenseMap(linear_map.apply(identity), linear_map.apply(identity, invert=True)))

    @classmethod
    def from_diagonal(cls, center: np.ndarray, scale: np.ndarray) -> Self:
        return cls.from_low_rank(center, scale, np.zeros((0, len(center))), np.ones(0))

    @property
    def dimension(self) -> int:
        return self.center.shape[-1]

    def compute_marginal_sds(self) -> np.ndarray:
        """The sd of each coordinate of w if z is standard normal."""
        return self.scale * self.linear_map.compute_row_norms()

    def compute_log_determinant(self) -> float:
        """Of `unwhiten`."""
        return np.log(self.scale).sum() + self.linear_map.compute_log_determinant()

    def unwhiten(self, z: Vectors) -> Vectors:
        return self.center + self.scale * self.linear_map.apply(z)

    def whiten(self, position: Vectors) -> Vectors:
        return self.linear_map.apply((position - self.center) / self.scale, invert=True)

    def unwhiten_score(self, whitened_score: Vectors) -> Vectors:
        return self.linear_map.apply(whitened_score, invert=True) / self.scale

    def whiten_score(self, score: Vectors) -> Vectors:
        return self.linear_map.apply(self.scale * score)
