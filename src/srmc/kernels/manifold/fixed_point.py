"""A solver for x = update(x) whose result the reversed step can verify cheaply.

A root counts as found if the iteration reaches a coarse tolerance within a few updates. The forward step then refines
it. The reversed step knows the root, and stops at the coarse tolerance, so both apply the same test. The constants are
empirical.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# These tolerances are norms in the metric, in which the target's local sd is about 1.
COARSE_TOLERANCE = 1e-2  # Of the residual.
REVERSIBILITY_TOLERANCE = 3e-2  # Of the distance from the coarse solution to the root.
FINE_TOLERANCE, MIN_FINE_TOLERANCE_ULPS = 1e-5, 1e4  # Of the residual of a refined root.
MAX_COARSE_UPDATE_COUNT, MAX_UPDATE_COUNT = 20, 50
MIN_SQUARED_SINE = 1e-4  # Of the angle between two residual differences. Below it they are treated as collinear.

VectorMap = Callable[[jax.Array], jax.Array]


class _Iteration(NamedTuple):
    update_count: jax.Array
    iterate: jax.Array
    # The last two updates, each with rows for the image, the residual and the weighted residual.
    last: jax.Array
    second_last: jax.Array
    squared_residual: jax.Array
    coarse_root: jax.Array  # The iterate that first met `COARSE_TOLERANCE`.
    has_coarse_root: jax.Array


def find_root(
    update: VectorMap,
    start: jax.Array,
    apply_weight: VectorMap,
    known_root: jax.Array,
    is_reverse_check: jax.Array | bool,
    is_enabled: jax.Array | bool,
) -> tuple[jax.Array, jax.Array]:
    """Return the root and whether it was found. The norm of x is √(x·apply_weight(x)).

    If `is_reverse_check`, the root must be `known_root`. Unless `is_enabled`, no update runs and no root is found.
    """
    fine_tolerance = max(FINE_TOLERANCE, MIN_FINE_TOLERANCE_ULPS * float(jnp.finfo(start.dtype).eps))
    squared_tolerance = jnp.where(is_reverse_check, COARSE_TOLERANCE, fine_tolerance) ** 2

    def should_continue(state: _Iteration) -> jax.Array:
        max_count = jnp.where(state.has_coarse_root, MAX_UPDATE_COUNT, MAX_COARSE_UPDATE_COUNT)
        return is_enabled & (state.squared_residual > squared_tolerance) & (state.update_count < max_count)

    def apply_update(state: _Iteration) -> _Iteration:
        image = update(state.iterate)
        residual = image - state.iterate
        newest = jnp.stack([image, residual, apply_weight(residual)])
        last = jnp.where(state.update_count > 0, state.last, newest)
        second_last = jnp.where(state.update_count > 0, state.second_last, newest)
        iterate, squared_residual = _extrapolate(newest, last, second_last)
        coarse_root = jnp.where(state.has_coarse_root, state.coarse_root, iterate)
        has_coarse_root = state.has_coarse_root | (squared_residual <= COARSE_TOLERANCE**2)
        return _Iteration(state.update_count + 1, iterate, newest, last, squared_residual, coarse_root, has_coarse_root)

    zeros = jnp.zeros((3, start.size), start.dtype)
    initial = _Iteration(jnp.int32(0), start, zeros, zeros, jnp.asarray(jnp.inf, start.dtype), start, jnp.bool(False))
    final = jax.lax.while_loop(should_continue, apply_update, initial)
    root = jnp.where(is_reverse_check, known_root, final.iterate)
    error = final.coarse_root - root
    is_reversible = jnp.sum(error * apply_weight(error)) <= REVERSIBILITY_TOLERANCE**2
    return root, (final.squared_residual <= squared_tolerance) & is_reversible


def _extrapolate(newest: jax.Array, last: jax.Array, second_last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Anderson acceleration: return the combination of three images with the least residual, and the newest residual².

    The coefficients solve the normal equations [[a, b], [b, c]] · [first, second] = [p, q].
    """
    terms = jnp.stack([newest, newest - last, last - second_last])
    (squared_residual, p, q), (_, a, b), (_, _, c) = jnp.sum(terms[:, None, 1] * terms[None, :, 2], -1)
    determinant = a * c - b * b
    second = jnp.where(determinant > MIN_SQUARED_SINE * a * c, (a * q - b * p) / determinant, 0)
    first = jnp.where(a > 0, (p - b * second) / a, 0)
    return terms[0, 0] - first * terms[1, 0] - second * terms[2, 0], squared_residual
