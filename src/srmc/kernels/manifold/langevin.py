"""Manifold MALA (Girolami and Calderhead 2011), with the drift of Xifara et al. (2014)."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.errors import InputError
from srmc.kernels.base import Density, Info, Point, State, draw_normal_and_uniform, metropolis
from srmc.kernels.langevin import OPTIMAL_MALA_ACCEPTANCE
from srmc.kernels.manifold.base import ManifoldKernel
from srmc.kernels.manifold.factors import Factor
from srmc.kernels.manifold.geometry import Geometry
from srmc.types import Scalar


class Proposal(NamedTuple):
    """N(mean, step_size² G⁻¹)."""

    mean: jax.Array
    factor: Factor
    step_size: Scalar

    def draw(self, normal: jax.Array) -> jax.Array:
        return self.mean + self.step_size * self.factor.solve(self.factor.transform_normal(normal))

    def compute_log_density(self, position: jax.Array) -> jax.Array:
        residual = (position - self.mean) / self.step_size
        return self.factor.compute_log_volume() - residual @ self.factor.multiply(residual) / 2


@dataclass(frozen=True)
class ManifoldMALA(ManifoldKernel):
    """Langevin proposals shaped by a metric G(x), with covariance step_size² G⁻¹.

    Args:
        metric: `metric(x)` or `metric(x, data)`, or a constant array: G in the flat unconstrained coordinates, as a
            matrix (d, d), a diagonal (d,) or lower bands (k, d). By default SoftAbs of the negative Hessian.
        simplified: Omits the drift term that needs d derivatives of G. The kernel remains exact.
        alpha: Fixes the sharpness of SoftAbs, which is otherwise tuned.
    """

    _: KW_ONLY
    target_accept: float = OPTIMAL_MALA_ACCEPTANCE
    simplified: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.simplified, bool):
            raise InputError(f"simplified must be True or False, got {self.simplified!r}.")

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        normal, (uniform, floor_uniform) = draw_normal_and_uniform(key, state.point.position, 2)
        state, geometry = self.select_geometry(floor_uniform, state, density)
        forward = self.build_proposal(state.point, self.get_step_size(state), geometry)
        point = density.at(forward.draw(normal))
        reverse = self.build_proposal(point, self.get_step_size(state), geometry)
        log_reverse = density.value(point) + reverse.compute_log_density(state.point.position)
        log_forward = density.value(state.point) + forward.compute_log_density(point.position)
        state, info = metropolis(uniform, state, point, log_reverse - log_forward)
        # The chain cannot enter a region where the metric is not positive definite, so that is reported.
        is_divergent = jnp.isfinite(point.log_density) & jnp.isnan(reverse.factor.compute_log_volume())
        return state, info._replace(divergent=is_divergent)

    def build_proposal(self, point: Point, step_size: Scalar, geometry: Geometry) -> Proposal:
        divergence: Scalar = 0
        if self.simplified:
            factor = geometry.compute_factor(point.position, is_reused=False)
        else:
            factor, divergence = geometry.compute_divergence(point.position)
        drift = factor.solve(geometry.density.force(point)) + jnp.where(jnp.isfinite(divergence), divergence, 0)
        return Proposal(point.position + step_size**2 / 2 * drift, factor, step_size)
