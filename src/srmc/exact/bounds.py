"""Upper bounds of a log density on hyperrectangles: from intervals, a Lipschitz constant or the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from srmc.errors import InputError
from srmc.exact.batching import evaluate_rows
from srmc.exact.bound_check import exceeds_bound
from srmc.exact.density import BatchedDensity
from srmc.exact.errors import BrokenBound
from srmc.exact.intervals import compute_upper_bound
from srmc.runtime.dtypes import use_dtype
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.tracing.user_functions import accepts_argument_count, call_user_function
from srmc.validation import require_in_range

BoundFunction = Callable[..., ArrayLike]  # `bound(low, high)` or `bound(low, high, data)`.
ARGUMENT_COUNT_WITHOUT_DATA, ARGUMENT_COUNT_WITH_DATA = 2, 3


class Bound(NamedTuple):
    # Maps `low` and `high` (cell, d) to the upper bounds (cell,) and the split scores (cell, d), if there are any.
    # A split score is an axis's contribution to the gap between the bound and the log density.
    evaluate: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]
    suggested_fix: str  # For the message of `BrokenBound`.


@dataclass(frozen=True)
class Lipschitz:
    constant: float


def lipschitz(constant: float) -> Lipschitz:
    """Return the bound for a log density that changes by at most `constant` per unit of Euclidean distance."""
    if isinstance(constant, np.ndarray | jax.Array) and constant.ndim == 0:
        constant = constant.item()
    if constant != 0:
        require_in_range("The Lipschitz constant", constant)
    return Lipschitz(float(constant))


def build_bound(
    bound: BoundFunction | Lipschitz | None, density: BatchedDensity, low: np.ndarray, high: np.ndarray
) -> Bound:
    if bound is None:
        return _build_interval_bound(density)
    if not isinstance(bound, Lipschitz):
        return _build_user_bound(bound, density, len(low))
    if not np.isfinite(high - low).all():
        raise InputError("A Lipschitz bound needs a bounded domain. Pass finite `low` and `high`, or omit `bound`.")
    return _build_lipschitz_bound(bound.constant, density)


def _build_interval_bound(density: BatchedDensity) -> Bound:
    def evaluate_bound(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = evaluate_rows(_compute_interval_row, density.target.log_density, np.hstack([low, high]))
        return rows[:, 0], rows[:, 1:]

    suggested_fix = "The bound is from interval arithmetic, so the log density may have a large rounding error there."
    return Bound(evaluate_bound, suggested_fix)


def _compute_interval_row(log_density: TracedFunction, corners: jax.Array) -> jax.Array:
    low, high = corners.reshape(2, -1)
    return jnp.hstack(compute_upper_bound(log_density, low, high))


def _build_lipschitz_bound(constant: float, density: BatchedDensity) -> Bound:
    suggested_fix = "Increase the Lipschitz constant, or omit `bound` to use interval arithmetic."

    def evaluate_bound(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centers = low / 2 + high / 2
        log_densities = density(centers)
        _check_lipschitz_constant(constant, centers, log_densities, suggested_fix)
        widths = high - low
        return log_densities + constant * np.linalg.norm(widths, axis=1) / 2, widths

    return Bound(evaluate_bound, suggested_fix)


def _check_lipschitz_constant(
    constant: float, points: np.ndarray, log_densities: np.ndarray, suggested_fix: str
) -> None:
    """Test consecutive points, since a constant that is too small can exclude a mode from all trials."""
    if np.isinf(log_densities).any():
        point = points[np.argmin(log_densities)]
        raise BrokenBound(
            f"The bound is violated at x = {point.tolist()}: the log density is -inf, so it has no Lipschitz "
            "constant. Narrow `low` and `high`, or omit `bound`.",
            point,
        )
    differences = np.abs(np.diff(log_densities))
    distances = np.linalg.norm(np.diff(points, axis=0), axis=1)
    is_violated = exceeds_bound(differences, constant * distances, np.abs(log_densities[1:]) + differences)
    if is_violated.any():
        index = np.argmax(is_violated)
        raise BrokenBound(
            f"The bound is violated at x = {points[index].tolist()}: the difference quotient of the log density to "
            f"{points[index + 1].tolist()} is {differences[index] / distances[index]:.6g}, above {constant:g}. "
            f"{suggested_fix}",
            points[index],
        )


def _build_user_bound(function: BoundFunction, density: BatchedDensity, dimension: int) -> Bound:
    data = density.target.data

    def accepts_arguments(count: int) -> bool:
        return callable(function) and accepts_argument_count(function, count)

    takes_data = data.tree_structure is not None and accepts_arguments(ARGUMENT_COUNT_WITH_DATA)
    if not (takes_data or accepts_arguments(ARGUMENT_COUNT_WITHOUT_DATA)):
        raise InputError(
            f"bound must be None, srmc.exact.lipschitz(L) or a function `bound(low, high)`, got {function!r}."
        )

    def call_bound(data_arrays: list[jax.Array], corners: jax.Array) -> jax.Array:
        low, high = corners.reshape(2, -1)
        data_arguments = [data.rebuild(data_arrays)] if takes_data else []
        result = call_user_function("The bound", function, low, high, *data_arguments)
        if not isinstance(result, jax.Array | np.ndarray | np.number | int | float) or jnp.size(result) != 1:
            raise InputError(f"bound must return a scalar, got {result!r}.")
        return jnp.asarray(result, float).reshape(())

    with use_dtype("float64"):
        corners_type = jax.ShapeDtypeStruct((2 * dimension,), float)
        traced = trace_function(call_bound, density.target.log_density.data, corners_type)

    def evaluate_bound(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, None]:
        upper_bounds = evaluate_rows(TracedFunction.__call__, traced, np.hstack([low, high]))
        if np.isnan(upper_bounds).any():
            index = np.argmax(np.isnan(upper_bounds))
            raise InputError(
                f"The bound is NaN for low = {low[index].tolist()} and high = {high[index].tolist()}. "
                "It must be a number, or inf where no bound is known."
            )
        return upper_bounds, None

    return Bound(evaluate_bound, "`bound(low, high)` must be at least the log density at every x from low to high.")
