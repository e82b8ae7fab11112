"""The metric as a function of position, and the derivatives of it that the kernels need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.errors import InputError
from srmc.kernels.base import Density, Point
from srmc.kernels.manifold.factors import Factor, SoftAbs, factorize
from srmc.types import Scalar

DIRECTION_BATCH_SIZE = 32  # Directional derivatives computed together, which bounds the memory. Empirical.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PreparedMetric:
    """The `Density.prepared` of a manifold kernel. Without a function or a constant, the metric is SoftAbs."""

    function: Callable[[jax.Array], jax.Array] | None = None  # Maps the flat position to the entries of G.
    constant: Factor | None = None
    uses_forward_mode: bool = jax.tree.static(default=False)  # Whether to compute the whole Jacobian of the entries.


class LocalMetric(NamedTuple):
    """The metric at one position, linearized once for all momenta."""

    factor: Factor
    # Maps a momentum q to the gradient of ½ log det G + ½ q'G⁻¹q with respect to the position.
    compute_kinetic_energy_gradient: Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Geometry:
    density: Density
    floor: Scalar = 1.0  # Of the eigenvalues of SoftAbs.

    @property
    def prepared(self) -> PreparedMetric:
        return self.density.prepared or PreparedMetric()

    @property
    def is_constant(self) -> bool:
        return self.prepared.constant is not None

    def compute_proposal_gradient(self, point: Point) -> jax.Array:
        if self.prepared.function or self.is_constant:
            return self.density.force(point)
        # The exact gradient is cheap relative to a Hessian, and any other gives a large energy error.
        with self._wrap_differentiation_errors():
            gradient = jax.grad(lambda position: self.density.value(self.density.at(position)))(point.position)
        return jnp.where(jnp.isfinite(gradient), gradient, 0)

    def compute_factor(self, position: jax.Array, is_reused: bool = True) -> Factor:
        if self.prepared.constant is not None:
            return self.prepared.constant
        return self._factorize(self._compute_entries(position), is_reused)

    def compute_local_metric(self, position: jax.Array) -> LocalMetric:
        if self.prepared.constant is not None:
            return LocalMetric(self.prepared.constant, jnp.zeros_like)
        entries, pull_back = self._linearize_entries(position)
        factor = self._factorize(entries)
        log_volume_gradient = factor.compute_log_volume_gradient()

        def compute_kinetic_energy_gradient(momentum: jax.Array) -> jax.Array:
            velocity = factor.solve(momentum)
            (quadratic_gradient,) = jax.linear_transpose(
                lambda tangent: factor.multiply_differential(tangent, velocity), entries
            )(velocity)
            return pull_back(log_volume_gradient - quadratic_gradient / 2)

        return LocalMetric(factor, compute_kinetic_energy_gradient)

    def compute_divergence(self, position: jax.Array) -> tuple[Factor, jax.Array]:
        """Return the factor, and the vector with entries Σⱼ ∂ⱼ(G⁻¹)ᵢⱼ."""
        if self.prepared.constant is not None:
            return self.prepared.constant, jnp.zeros_like(position)
        factor = self.compute_factor(position)
        axes = jnp.arange(position.size)

        def compute_term(axis: jax.Array) -> jax.Array:
            direction = (axes == axis).astype(position.dtype)
            _, tangent = jax.jvp(self._compute_entries, (position,), (direction,))
            return factor.multiply_differential(tangent, factor.solve(direction))

        def add_terms(total: jax.Array, batch: jax.Array) -> tuple[jax.Array, None]:
            return total + jax.vmap(compute_term)(batch).sum(0), None

        # An out-of-range axis gives the zero direction, so it can pad the last batch.
        batch_count = -(-position.size // DIRECTION_BATCH_SIZE)
        batches = jnp.arange(batch_count * -(-position.size // batch_count)).reshape(batch_count, -1)
        with self._wrap_differentiation_errors():
            return factor, -factor.solve(jax.lax.scan(add_terms, jnp.zeros_like(position), batches)[0])

    def _compute_entries(self, position: jax.Array) -> jax.Array:
        if self.prepared.function:
            return self.prepared.function(self.density.get_flat_position(position))
        with self._wrap_differentiation_errors():
            return -jax.jacfwd(lambda position: self.density.at(position).score)(position)

    def _factorize(self, entries: jax.Array, is_reused: bool = True) -> Factor:
        return factorize(entries, is_reused) if self.prepared.function else SoftAbs.from_hessian(entries, self.floor)

    def _linearize_entries(self, position: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """Return the entries of the metric, and their vector-Jacobian product."""
        with self._wrap_differentiation_errors():
            if not self.prepared.uses_forward_mode:
                entries, pull_back = jax.vjp(self._compute_entries, position)
                return entries, lambda gradient: pull_back(gradient)[0]
            push_forward = jax.vmap(
                lambda direction: jax.jvp(self._compute_entries, (position,), (direction,)), out_axes=(None, 0)
            )
            entries, jacobian = push_forward(jnp.eye(position.size, dtype=position.dtype))
        return entries, lambda gradient: jacobian.reshape(position.size, -1) @ gradient.ravel()

    @contextmanager
    def _wrap_differentiation_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (TypeError, ValueError, NotImplementedError) as error:
            subject = "the metric" if self.prepared.function else "the log density's gradient, which SoftAbs requires"
            raise InputError(
                f"JAX cannot differentiate {subject}: {error}\n"
                "`srmc.ManifoldMALA(metric=..., simplified=True)` needs no such derivative. "
                "For an equation solved by Diffrax, pass it `adjoint=diffrax.ForwardMode()`."
            ) from error
