"""The log density near a bound at which it diverges as a power of the distance, such as Beta(0.1, 0.1).

Much of the mass is nearer to the bound than floating point can represent: 1.3% of that example is within 1e-16 of 1.
There the log density is evaluated at a representable anchor, and extrapolated linearly in the log of the distance,
which is exact for a power law. Only targets in which `find_singular_bounds` finds such a bound contain this code.

The depth of a coordinate is minus the log of its distance to the bound, up to a constant.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.parameters import ConstrainFunction, Parameters, constrain_parameter
from srmc.targets.supports import Support, compute_log_simplex, simplex

# Second derivatives of the order of 1 / distance² must not overflow, even after the model rescales the value.
MAX_ANCHOR_DEPTH_FRACTION = 0.4  # Of the depth of the smallest normal number. They overflow at about 0.5.
MAX_ANCHOR_DEPTH = 140.0  # A distance of about 1e-61. Empirical.


class DepthLimits(NamedTuple):
    """Arrays (2, coordinate), for the negative and the positive direction. They are inf where no bound is singular."""

    anchor: np.ndarray  # The depth beyond which the log density is extrapolated.
    rounding: np.ndarray  # The depth beyond which rounding needs a correction. At most `anchor`.


def get_max_anchor_depth(dtype: np.dtype) -> float:
    return min(-MAX_ANCHOR_DEPTH_FRACTION * math.log(np.finfo(dtype).tiny), MAX_ANCHOR_DEPTH)


def extrapolate_log_density(
    log_density: Callable[[jax.Array, ConstrainFunction], jax.Array],
    parameters: Parameters,
    limits: DepthLimits,
    position: jax.Array,
) -> jax.Array:
    """Evaluate `log_density(position, constrain_function)`, extrapolated beyond `limits`."""
    layout = parameters.unconstrained_layout
    min_log_value = -get_max_anchor_depth(position.dtype)
    zero = jnp.zeros((), position.dtype)
    # Converted before they are split, the limits are arguments of the compiled program and not literals in it.
    anchor_depths = layout.split(jnp.asarray(limits.anchor.astype(position.dtype)))
    rounding_depths = layout.split(jnp.asarray(limits.rounding.astype(position.dtype)))
    singular_names = [name for name, depths in layout.split(limits.anchor).items() if np.isfinite(depths).any()]
    # The elements of a simplex underflow as products of its coordinates, so its limit is on the log of each element.
    simplex_names = [name for name in singular_names if parameters.supports[name] == simplex]

    def compute_excess(name: str, unconstrained: jax.Array, depths: dict[str, jax.Array]) -> jax.Array:
        """Return the signed distance by which the parameter `name` is beyond `depths`."""
        if name in simplex_names:
            return jnp.minimum(compute_log_simplex(unconstrained) - min_log_value, 0)
        return unconstrained - jnp.clip(unconstrained, -depths[name][0], depths[name][1])

    def compute_max_excess(depths: dict[str, jax.Array]) -> jax.Array:
        coordinates = parameters.flat_layout.split(position)
        maxima = [jnp.abs(compute_excess(name, coordinates[name], depths)).max() for name in singular_names]
        return jnp.stack(maxima).max()

    def evaluate_along_line(
        fraction: jax.Array, position: jax.Array = position, corrects_rounding: bool = True
    ) -> jax.Array:
        """Return the log density at `fraction` of the way from the anchors to `position`."""

        def constrain_along_line(
            name: str, support: Support, unconstrained: jax.Array
        ) -> tuple[jax.Array, jax.Array | float]:
            if name not in singular_names:
                return support.constrain(unconstrained)
            if name in simplex_names:
                log_value = jnp.maximum(compute_log_simplex(unconstrained), min_log_value)
                log_value += fraction * compute_excess(name, unconstrained, anchor_depths)
                return jnp.exp(log_value), log_value.sum()
            anchor = jnp.clip(unconstrained, -anchor_depths[name][0], anchor_depths[name][1])
            if corrects_rounding:
                # Move the anchor to the coordinate of its rounded value. The clip keeps XLA from canceling the bound.
                value = support.clip_to_interior(support.constrain(anchor)[0])
                rounded = support.unconstrain(value)  # type: ignore[arg-type]
                is_rounded = compute_excess(name, unconstrained, rounding_depths) != 0
                anchor += jax.lax.stop_gradient(jnp.where(is_rounded, rounded - anchor, 0))
            return support.constrain(anchor + fraction * (unconstrained - anchor))

        return log_density(position, constrain_along_line)

    def extrapolate_tangent(position: jax.Array = position) -> jax.Array:
        return jnp.add(*jax.value_and_grad(evaluate_along_line)(zero, position))

    def extrapolate_secant() -> jax.Array:
        # The second point is at most one unit of depth before the anchors.
        scale = jnp.maximum(compute_max_excess(anchor_depths), 1)
        at_anchor = evaluate_along_line(zero, corrects_rounding=False)
        before_anchor = evaluate_along_line(-1 / scale, corrects_rounding=False)
        return at_anchor + scale * (at_anchor - before_anchor)

    def extrapolate_without_hessian() -> jax.Array:
        # The secant differs from the tangent only by rounding noise, which matters in the value but not the gradient.
        secant = extrapolate_secant()
        return extrapolate_tangent(jax.lax.stop_gradient(position)) + (secant - jax.lax.stop_gradient(secant))

    extrapolate: Callable[[], jax.Array]
    if _can_trace(jax.grad(jax.grad(evaluate_along_line)), zero):
        extrapolate, threshold_depths = extrapolate_tangent, rounding_depths
    elif _can_trace(jax.grad(evaluate_along_line), zero):
        extrapolate, threshold_depths = extrapolate_without_hessian, rounding_depths
    else:
        extrapolate, threshold_depths = extrapolate_secant, anchor_depths
    is_beyond_limits = compute_max_excess(threshold_depths) > 0
    return jax.lax.cond(is_beyond_limits, extrapolate, lambda: log_density(position, constrain_parameter))


def _can_trace(derivative: Callable[[jax.Array], jax.Array], argument: jax.Array) -> bool:
    try:
        jax.eval_shape(derivative, argument)
    except (InputError, NotImplementedError, TypeError, ValueError):
        return False
    return True
