"""Trace and check a user's metric before any sampling, and factorize a constant one once."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.kernels.manifold.factors import Factor, factorize
from srmc.kernels.manifold.geometry import PreparedMetric
from srmc.runtime.compilation import compile_cached
from srmc.tracing.index_check import check_indices
from srmc.tracing.traced_function import HashableJaxpr, TracedFunction
from srmc.types import PyTree

if TYPE_CHECKING:
    from srmc.targets import Target

MAX_SOFTABS_DIMENSION = 500  # Each solver iteration diagonalizes a Hessian. Empirical.
ASYMMETRY_EXPONENT = 0.25  # The relative asymmetry may be the machine epsilon to this power. Empirical.


def prepare_metric(metric: Callable[..., ArrayLike] | ArrayLike | None, target: "Target") -> PreparedMetric:
    position = target.initial_position.astype(target.dtype)
    dimension = target.schema.dimension
    if metric is None:
        if dimension > MAX_SOFTABS_DIMENSION:
            raise InputError(
                f"The SoftAbs metric is limited to {MAX_SOFTABS_DIMENSION} dimensions, got {dimension:,}. "
                "Pass a diagonal or banded `metric=`, or use the default kernel."
            )
        return PreparedMetric(uses_forward_mode=_needs_forward_mode(target.log_density.graph))
    if not callable(metric):
        raise InputError(f"metric must be None, a function `metric(x)` or an array of numbers, got {metric!r}.")

    @wraps(metric)
    def compute_entries(*arguments: PyTree) -> jax.Array:
        result = metric(*arguments)
        try:
            return jnp.array(result, float, ndmin=int(dimension == 1))
        except (TypeError, ValueError):
            raise InputError(f"The metric must return one array for all parameters, got {result!r}.") from None

    function = target.trace_user_function("metric", compute_entries)
    _check_shape(function.graph.jaxpr.outvars[0].aval.shape, target)
    check_indices("the metric", function, position)
    factor, asymmetry, log_volume = compile_cached(_factorize_with_checks, (), function, position)(function, position)
    if asymmetry > np.finfo(target.dtype).eps ** ASYMMETRY_EXPONENT:
        raise InputError("The metric is not symmetric. A square array must contain both triangles of the matrix.")
    if not np.isfinite(log_volume):
        raise InputError(
            f"The metric is not finite and positive definite at {target.describe(position)}. It approximates the "
            "negative Hessian of the log density: check its sign, and add the prior's precision to a Fisher "
            "information."
        )
    if not _uses_position(function.graph):
        return PreparedMetric(constant=factor)
    return PreparedMetric(function, uses_forward_mode=_needs_forward_mode(function.graph))


def _check_shape(shape: tuple[int, ...], target: "Target") -> None:
    dimension = target.schema.dimension
    if shape[-1:] != (dimension,) or len(shape) not in (1, 2) or not 0 < shape[0] <= dimension:
        raise InputError(
            f"The metric has shape {shape}, but the target has {dimension} unconstrained coordinates, in the order "
            f"{', '.join(target.schema.unconstrained_layout.shapes)}. "
            f"Pass a matrix ({dimension}, {dimension}), a diagonal ({dimension},) or bands (k, {dimension})."
        )


def _factorize_with_checks(function: TracedFunction, position: jax.Array) -> tuple[Factor, jax.Array, jax.Array]:
    entries = function(position)
    asymmetry = jnp.zeros(())
    if entries.shape == (len(entries),) * 2:
        scales = jnp.sqrt(jnp.diagonal(entries))
        asymmetry = jnp.max(jnp.abs(entries - entries.T) / scales / scales[:, None])
    factor = factorize(entries)
    return factor, asymmetry, factor.compute_log_volume()


def _uses_position(graph: HashableJaxpr) -> bool:
    dependent_ids = {id(graph.jaxpr.invars[-1])}
    for equation in graph.jaxpr.eqns:
        if not dependent_ids.isdisjoint(map(id, equation.invars)):
            dependent_ids.update(map(id, equation.outvars))
    return id(graph.jaxpr.outvars[0]) in dependent_ids


def _needs_forward_mode(graph: HashableJaxpr) -> bool:
    """A `custom_vjp` function has no forward-mode derivative, and a `while` loop has no reverse-mode one."""
    return not graph.uses_primitive("custom_vjp_call") and graph.uses_primitive("while")
