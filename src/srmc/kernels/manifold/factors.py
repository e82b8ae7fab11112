"""The metric G at one position, with a factorization for each structure.

Each factor is built from one array: the entries of G, or a Hessian. A metric that is not positive definite gives NaNs.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from srmc.types import Scalar


class Factor(Protocol):
    def multiply(self, vector: jax.Array) -> jax.Array:
        """G·vector."""

    def solve(self, vector: jax.Array) -> jax.Array:
        """G⁻¹·vector."""

    def transform_normal(self, normal: jax.Array) -> jax.Array:
        """Map a standard normal vector to a draw from N(0, G)."""

    def compute_log_volume(self) -> jax.Array:
        """½ log det G."""

    def compute_log_volume_gradient(self) -> jax.Array:
        """The gradient of ½ log det G with respect to the array that the factor was built from."""

    def multiply_differential(self, tangent: jax.Array, vector: jax.Array) -> jax.Array:
        """dG·vector, when that array changes by `tangent`."""


def factorize(entries: jax.Array, is_reused: bool = True) -> Factor:
    """Choose by shape: (d,) is a diagonal, (d, d) a matrix, and fewer rows are bands."""
    if entries.ndim == 1:
        return Diagonal(entries)
    return Dense.from_entries(entries, is_reused) if len(entries) == entries.shape[1] else Banded.from_entries(entries)


class Diagonal(NamedTuple):
    entries: jax.Array

    def multiply(self, vector: jax.Array) -> jax.Array:
        return self.entries * vector

    def solve(self, vector: jax.Array) -> jax.Array:
        return vector / self.entries

    def transform_normal(self, normal: jax.Array) -> jax.Array:
        return jnp.sqrt(self.entries) * normal

    def compute_log_volume(self) -> jax.Array:
        return jnp.log(self.entries).sum() / 2

    def compute_log_volume_gradient(self) -> jax.Array:
        return 0.5 / self.entries

    def multiply_differential(self, tangent: jax.Array, vector: jax.Array) -> jax.Array:
        return tangent * vector


class Dense(NamedTuple):
    root: jax.Array  # The lower Cholesky factor.
    inverse: jax.Array | None  # None if the factor is used for only one solve.

    @classmethod
    def from_entries(cls, matrix: jax.Array, is_reused: bool) -> "Dense":
        factor = cls(jnp.linalg.cholesky(matrix), None)
        return cls(factor.root, factor.solve(jnp.eye(len(matrix), dtype=matrix.dtype))) if is_reused else factor

    def multiply(self, vector: jax.Array) -> jax.Array:
        return self.root @ (vector @ self.root)

    def solve(self, vector: jax.Array) -> jax.Array:
        if self.inverse is not None:
            return self.inverse @ vector
        intermediate = jax.lax.linalg.triangular_solve(self.root, vector, left_side=True, lower=True)
        return jax.lax.linalg.triangular_solve(self.root, intermediate, left_side=True, lower=True, transpose_a=True)

    def transform_normal(self, normal: jax.Array) -> jax.Array:
        return self.root @ normal

    def compute_log_volume(self) -> jax.Array:
        return jnp.log(jnp.diagonal(self.root)).sum()

    def compute_log_volume_gradient(self) -> jax.Array:
        assert self.inverse is not None
        return self.inverse / 2

    def multiply_differential(self, tangent: jax.Array, vector: jax.Array) -> jax.Array:
        return (tangent @ vector + vector @ tangent) / 2


class Banded(NamedTuple):
    """bands[k, i] is G[i + k, i], as in LAPACK's lower form. Work and memory are linear in the dimension."""

    bands: jax.Array
    columns: jax.Array  # (d, band), of the Cholesky factor, from the diagonal down.

    @classmethod
    def from_entries(cls, bands: jax.Array) -> "Banded":
        width, dimension = bands.shape

        def eliminate_column(pending: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
            column = column - pending[0]
            column = column * jax.lax.rsqrt(column[0])
            return jnp.pad(pending[1:, 1:] + jnp.outer(column[1:], column[1:]), (0, 1)), column

        padded_columns = jnp.where(jnp.arange(dimension)[:, None] + jnp.arange(width) < dimension, bands.T, 0)
        return cls(bands, jax.lax.scan(eliminate_column, jnp.zeros((width, width), bands.dtype), padded_columns)[1])

    def multiply(self, vector: jax.Array) -> jax.Array:
        return self.multiply_differential(self.bands, vector)

    def solve(self, vector: jax.Array) -> jax.Array:
        def substitute_forward(pending: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            column, entry = row
            solution = (entry - pending[0]) / column[0]
            return jnp.pad((pending + solution * column)[1:], (0, 1)), solution

        def substitute_backward(solved: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            column, entry = row
            solution = (entry - jnp.sum(column[1:] * solved[:-1])) / column[0]
            return jnp.concatenate([solution[None], solved[:-1]]), solution

        zeros = jnp.zeros_like(self.columns[0])
        intermediate = jax.lax.scan(substitute_forward, zeros, (self.columns, vector))[1]
        return jax.lax.scan(substitute_backward, zeros, (self.columns, intermediate), reverse=True)[1]

    def transform_normal(self, normal: jax.Array) -> jax.Array:
        return _multiply_lower_bands(self.columns.T, normal)

    def compute_log_volume(self) -> jax.Array:
        return jnp.log(self.columns[:, 0]).sum()

    def compute_log_volume_gradient(self) -> jax.Array:
        return jax.grad(lambda bands: Banded.from_entries(bands).compute_log_volume())(self.bands)

    def multiply_differential(self, tangent: jax.Array, vector: jax.Array) -> jax.Array:
        upper = sum(jnp.pad(tangent[k, :-k] * vector[k:], (0, k)) for k in range(1, len(tangent)))
        return _multiply_lower_bands(tangent, vector) + upper


def _multiply_lower_bands(bands: jax.Array, vector: jax.Array) -> jax.Array:
    return sum((jnp.pad((bands[k] * vector)[:-k], (k, 0)) for k in range(1, len(bands))), bands[0] * vector)


class SoftAbs(NamedTuple):
    """A Hessian with each eigenvalue w replaced by w·coth(w / floor) (Betancourt 2013, whose α is 1 / floor).

    The derivative is explicit, because that of `eigh` fails at repeated eigenvalues.
    """

    vectors: jax.Array  # The eigenvectors of G, as columns.
    values: jax.Array  # The eigenvalues of G.
    divided_differences: jax.Array  # Of those with respect to the Hessian's eigenvalues, for each pair.

    @classmethod
    def from_hessian(cls, hessian: jax.Array, floor: Scalar) -> "SoftAbs":
        hessian_eigenvalues, vectors = jnp.linalg.eigh(hessian)
        t = hessian_eigenvalues / floor
        tolerance = float(jnp.finfo(t.dtype).eps) ** (1 / 3)  # Balances rounding and truncation error.
        coth = 1 / jnp.tanh(t)
        is_small = jnp.abs(t) < tolerance**0.5
        softened = jnp.where(is_small, 1 + t**2 / 3 - t**4 / 45, t * coth)
        derivative = jnp.where(is_small, 2 * t / 3 - 4 * t**3 / 45, coth - t * (coth**2 - 1))
        gaps = t[:, None] - t
        is_tie = jnp.abs(gaps) < tolerance * jnp.maximum(softened[:, None], softened)
        divided_differences = jnp.where(
            is_tie, (derivative[:, None] + derivative) / 2, (softened[:, None] - softened) / gaps
        )
        return cls(vectors, jnp.multiply(floor, softened), divided_differences)

    def multiply(self, vector: jax.Array) -> jax.Array:
        return self.vectors @ (vector @ self.vectors * self.values)

    def solve(self, vector: jax.Array) -> jax.Array:
        return self.vectors @ (vector @ self.vectors / self.values)

    def transform_normal(self, normal: jax.Array) -> jax.Array:
        return self.vectors @ (jnp.sqrt(self.values) * normal)

    def compute_log_volume(self) -> jax.Array:
        return jnp.log(self.values).sum() / 2

    def compute_log_volume_gradient(self) -> jax.Array:
        return self.vectors * (jnp.diagonal(self.divided_differences) / self.values / 2) @ self.vectors.T

    def multiply_differential(self, tangent: jax.Array, vector: jax.Array) -> jax.Array:
        rotated = self.vectors.T @ tangent @ self.vectors
        return self.vectors @ (self.divided_differences * rotated @ (vector @ self.vectors))
