"""The support of a parameter, and a smooth map onto it from unconstrained coordinates."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.types import Array, Scalar
from srmc.validation import require_integer

if TYPE_CHECKING:
    from numpyro.distributions.constraints import Constraint
    from numpyro.distributions.transforms import Transform

Shape = tuple[int, ...]
MAX_CATEGORY_COUNT = 10_000  # Per discrete variable, whose one-hot array has a row for each. Empirical.
MAX_COUNT = 2**52  # The levels of an unbounded integer. In float64, the sum of two is exact.
MAX_INTEGER_BOUND = 10**14  # In magnitude. It is far below `MAX_COUNT`, which therefore truncates no range.
LOG_RADIUS_SD = 0.25  # Of the point in the plane that represents an angle. Empirical.


class Support(ABC):
    """A set of values. `constrain` is traced, `contains` runs on NumPy arrays, and `unconstrain` takes both."""

    @property
    def has_log_coordinates(self) -> bool:
        """Whether each unconstrained coordinate is the log of the distance to a bound, when near it."""
        return False

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        """Return the shape of the unconstrained coordinates of a value of this shape."""
        return shape

    @abstractmethod
    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """Return the value, and the log Jacobian that the change of variables adds to the log density."""

    @abstractmethod
    def unconstrain(self, value: np.ndarray) -> np.ndarray: ...

    def sample_unconstrained(self, value: jax.Array, key: jax.Array) -> jax.Array:
        """Return the coordinates of a traced `value`. If they are not unique, draw them conditionally on it."""
        return jnp.asarray(self.unconstrain(value))  # type: ignore[arg-type]

    def clip_to_interior(self, value: jax.Array) -> jax.Array:
        """Move a value that rounding has put on a bound to the nearest representable interior point."""
        return value

    def contains(self, value: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return bool(np.isfinite(self.unconstrain(value)).all())


# A fixed support, or a function that returns one from the values of the preceding parameters.
SupportSpec: TypeAlias = Support | Callable[[dict[str, Array]], object]


@dataclass(frozen=True)
class Interval(Support):
    """Numbers strictly between two bounds. Each bound is an array that broadcasts to the value, or None."""

    low: Scalar | None = None
    high: Scalar | None = None

    @property
    def has_log_coordinates(self) -> bool:
        return self.low is not None or self.high is not None

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        _check_bound_shapes(shape, self.low, self.high)
        return shape

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        if self.low is not None and self.high is not None:
            width = self.high - self.low
            value = self.low + width * jax.nn.sigmoid(unconstrained)
            return jnp.asarray(value), jnp.sum(jnp.log(width) + unconstrained - 2 * jax.nn.softplus(unconstrained))
        if self.low is not None:
            return jnp.asarray(self.low + jnp.exp(unconstrained)), unconstrained.sum()
        if self.high is not None:
            return jnp.asarray(self.high - jnp.exp(unconstrained)), unconstrained.sum()
        return unconstrained, 0.0

    def clip_to_interior(self, value: jax.Array) -> jax.Array:
        for bound, sign in (self.low, 1), (self.high, -1):
            if bound is not None:
                bound = jnp.asarray(bound, value.dtype)
                constant_bound = jax.lax.stop_gradient(bound)
                ulp = jnp.abs(jnp.nextafter(constant_bound, sign * jnp.inf) - constant_bound)
                # XLA flushes subnormal numbers to zero.
                gap = jnp.maximum(ulp, jnp.finfo(value.dtype).tiny)
                value = jnp.where(sign * value <= sign * bound, bound + sign * gap, value)
        return value

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        if self.low is None and self.high is None:
            return value
        xp = value.__array_namespace__()
        if self.high is None:
            return xp.log(value - xp.asarray(self.low))
        log_distance_to_high = xp.log(xp.asarray(self.high) - value)
        if self.low is None:
            return log_distance_to_high
        return xp.log(value - xp.asarray(self.low)) - log_distance_to_high

    def __repr__(self) -> str:
        return f"interval({'-inf' if self.low is None else self.low}, {'inf' if self.high is None else self.high})"


@dataclass(frozen=True)
class Periodic(Support):
    """An angle, sampled as a point near the unit circle: a proper density on the plane, with no discontinuity."""

    low: Scalar
    high: Scalar

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        _check_bound_shapes(shape, self.low, self.high)
        return (*shape, 2)

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        period_fraction = jnp.arctan2(unconstrained[..., 1], unconstrained[..., 0]) / (2 * math.pi) + 0.5
        log_radius = 0.5 * jnp.log(jnp.sum(unconstrained**2, -1))
        period = self.high - self.low
        radial_log_density = -0.5 * (log_radius / LOG_RADIUS_SD) ** 2 - 2 * log_radius
        value = self.low + period * period_fraction
        log_normalizer = jnp.log(period / (LOG_RADIUS_SD * (2 * math.pi) ** 1.5))
        return jnp.asarray(value), jnp.sum(radial_log_density + log_normalizer)

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        xp = value.__array_namespace__()
        angle = 2 * math.pi * (xp.asarray((value - self.low) / (self.high - self.low)) - 0.5)
        return xp.stack([xp.cos(angle), xp.sin(angle)], -1)

    def sample_unconstrained(self, value: jax.Array, key: jax.Array) -> jax.Array:
        radius = jnp.exp(LOG_RADIUS_SD * jax.random.normal(key, value.shape, value.dtype))
        unit_vector = super().sample_unconstrained(value, key)
        is_inside = (value >= self.low) & (value <= self.high)
        return unit_vector * jnp.where(is_inside, radius, jnp.nan)[..., None]


@dataclass(frozen=True)
class Constrained(Support):
    """A NumPyro constraint, or the name of one, which defers the import of NumPyro.

    The simplex has NumPyro's unconstrained coordinates, but a map in log space, which is accurate for tiny elements.
    """

    constraint: "str | Constraint"

    @property
    def has_log_coordinates(self) -> bool:
        return self == simplex

    def _get_constraint(self) -> "Constraint":
        from numpyro.distributions import constraints

        return getattr(constraints, self.constraint) if isinstance(self.constraint, str) else self.constraint

    def _get_bijection(self) -> "Transform":
        from numpyro.distributions.transforms import biject_to

        try:
            return biject_to(self._get_constraint())
        except NotImplementedError:
            raise InputError(f"{self} is not a continuous support: NumPyro has no bijection onto it.") from None

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        min_axis_count = self._get_constraint().event_dim
        if len(shape) < min_axis_count:
            raise InputError(f"{self} needs at least {min_axis_count} axes, but the shape is {shape}.")
        return tuple(self._get_bijection().inverse_shape(shape))

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        if self == simplex:
            log_value = compute_log_simplex(unconstrained)
            return jnp.exp(log_value), log_value.sum()
        bijection = self._get_bijection()
        value = bijection(unconstrained)
        return value, jnp.sum(bijection.log_abs_det_jacobian(unconstrained, value))

    def clip_to_interior(self, value: jax.Array) -> jax.Array:
        return jnp.maximum(value, jnp.finfo(value.dtype).tiny) if self == simplex else value

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        xp = value.__array_namespace__()
        if self == simplex:
            remainder = xp.cumsum(value[..., :0:-1], axis=-1)[..., ::-1]
            return xp.log(value[..., :-1]) - xp.log(remainder) + np.log(np.arange(value.shape[-1] - 1, 0, -1))
        return xp.asarray(self._get_bijection().inv(jnp.asarray(value)))

    def contains(self, value: np.ndarray) -> bool:
        return bool(np.all(self._get_constraint().check(value))) and super().contains(value)

    def __repr__(self) -> str:
        return str(self.constraint)


@dataclass(frozen=True)
class Discrete(Support):
    """Consecutive integers from `low`.

    Their coordinates are a one-hot array (row, variable). It has a row per level, or one row for binary variables.
    Counts, whose range is too wide for that, have one row that holds their levels.
    """

    level_count: int
    form: str  # What the log density receives: "bits", "one_hot", or "integers" and "counts". It is stored in files.
    low: int = 0

    @property
    def is_count(self) -> bool:
        return self.form == "counts"

    @property
    def row_count(self) -> int:
        return 1 if self.form in ("bits", "counts") else self.level_count

    @property
    def is_relaxed(self) -> bool:
        """Whether the log density receives real numbers, so that it may have a gradient."""
        return self.form in ("bits", "one_hot")

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        return self.row_count, math.prod(shape)

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """The value has the variables on its first axis."""
        if self.form == "one_hot":
            return unconstrained.T, 0.0
        if self.form == "bits":
            return unconstrained[0], 0.0
        return self.to_integers(unconstrained), 0.0

    def to_integers(self, one_hot: jax.Array) -> jax.Array:
        levels = one_hot[0] if self.row_count == 1 else jnp.arange(self.row_count, dtype=one_hot.dtype) @ one_hot
        return levels.astype(int) + self.low

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        return self.to_one_hot(value.ravel() - self.low)

    def to_one_hot(self, levels: Array) -> Any:
        """Encode zero-based `levels` (..., variable) as an array (..., row, variable) of the same type."""
        if self.is_count:
            return levels[..., None, :].astype(float)
        row_levels = np.arange(self.level_count)[-self.row_count :, None]
        return (levels[..., None, :] == row_levels).astype(float)

    def contains(self, value: np.ndarray) -> bool:
        return bool(np.all((value == np.round(value)) & (value >= self.low) & (value < self.low + self.level_count)))

    def __repr__(self) -> str:
        upper_bound = f" to {self.low + self.level_count - 1}" if self.level_count < MAX_COUNT else ""
        return f"the integers from {self.low}{upper_bound}"


binary = Discrete(2, "bits")
real = Interval()
positive = Interval(low=0.0)
simplex = Constrained("simplex")
ordered = Constrained("ordered_vector")


def compute_log_simplex(unconstrained: jax.Array) -> jax.Array:
    """Return the log of each element, by stick breaking along the last axis. Zeros give equal elements."""
    logits = unconstrained - jnp.log(jnp.arange(unconstrained.shape[-1], 0, -1, dtype=unconstrained.dtype))
    zero = jnp.zeros((*unconstrained.shape[:-1], 1), unconstrained.dtype)
    log_remainders = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-logits), -1)], -1)
    return log_remainders + jnp.concatenate([jax.nn.log_sigmoid(logits), zero], -1)


def interval(low: ArrayLike, high: ArrayLike) -> Support:
    """Numbers between `low` and `high`. A bound may be an array, or infinite."""
    low, high = _validate_bounds("interval", low, high)
    return Interval(_get_finite_bound(low), _get_finite_bound(high))


def periodic(low: ArrayLike, high: ArrayLike) -> Support:
    """Angles: numbers between `low` and `high`, which are the same point."""
    low, high = _validate_bounds("periodic", low, high)
    if _get_finite_bound(low) is None or _get_finite_bound(high) is None:
        raise InputError(f"periodic needs finite bounds, got {low} and {high}.")
    return Periodic(low, high)


def categorical(k: int, one_hot: bool = False) -> Support:
    """The integers from 0 to k - 1. With `one_hot`, the log density receives each as a one-hot last axis of size k."""
    require_integer("The number of categories", k, minimum=2)
    if k > MAX_CATEGORY_COUNT:
        raise InputError(f"The number of categories must be at most {MAX_CATEGORY_COUNT:,}, got {k:,}.")
    return Discrete(int(k), "one_hot" if one_hot else "integers")


def integer(low: int, high: int | None = None) -> Support:
    """The integers from `low` to `high`, both included. Without `high` they are unbounded, as a count is."""
    for name, bound in {"low": low, "high": low if high is None else high}.items():
        require_integer(name, bound, minimum=-MAX_INTEGER_BOUND)
    if high is not None and high <= low:
        raise InputError(f"integer needs low < high, got {low} and {high}.")
    support = build_integer_support(low, np.inf if high is None else high)
    return Discrete(2, "integers") if support == binary else support


def build_integer_support(low: ArrayLike, high: ArrayLike) -> Discrete:
    """Return one integer range that covers every element's bounds. The log density must enforce the narrower ones."""
    min_value, max_value = int(np.min(low)), float(np.max(high))
    if abs(min_value) > MAX_INTEGER_BOUND or MAX_INTEGER_BOUND < max_value < np.inf:
        raise InputError(f"low and high must be within ±{MAX_INTEGER_BOUND:.0e}, got {min_value} and {max_value:.0f}.")
    level_count = int(min(max_value - min_value + 1, MAX_COUNT))
    if (min_value, level_count) == (0, 2):
        return binary
    return Discrete(max(level_count, 2), "counts" if level_count > MAX_CATEGORY_COUNT else "integers", min_value)


def as_support(support: Any) -> Support | None:
    """Return a `Support` unchanged, convert a NumPyro constraint, and return None for anything else."""
    constraints = sys.modules.get("numpyro.distributions.constraints")
    if constraints and isinstance(support, constraints.Constraint):
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        # NumPyro's maps onto these have the same coordinates as `Interval`, but clip the value far from the bound.
        scalar_types = constraints.interval, constraints.greater_than, constraints.less_than
        if type(support) in (*scalar_types, type(constraints.unit_interval), type(constraints.positive)):
            return interval(getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf))
        names = (name for name in constraints.__all__ if getattr(constraints, name) is support)
        return Constrained(next(names, support))
    return support if isinstance(support, Support) else None


def _is_traced(bound: object) -> bool:
    return isinstance(bound, jax.core.Tracer)


def _to_bound_array(bound: ArrayLike) -> Array:
    if isinstance(bound, jax.core.Tracer):
        return bound
    # A 0-d array becomes a NumPy scalar. JAX would cache it in the dtype of its first trace, and reuse it in others.
    return np.asarray(bound, float)[()]


def _validate_bounds(function_name: str, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    """Return the bounds as arrays. Raise `InputError` unless low < high, where both are concrete."""
    with suppress(TypeError, ValueError):
        low_array, high_array = _to_bound_array(low), _to_bound_array(high)
        if _is_traced(low) or _is_traced(high) or np.all(low_array < high_array):
            return low_array, high_array
    raise InputError(f"{function_name} needs numbers with low < high, got {low!s} and {high!s}.")


def _get_finite_bound(bound: Array) -> Array | None:
    """Return None for an infinite bound."""
    if _is_traced(bound) or np.isfinite(bound).all():
        return bound
    if np.isfinite(bound).any():
        raise InputError(f"The bound {bound} is only partly finite. Split the parameter in two.")
    return None


def _check_bound_shapes(shape: Shape, *bounds: Scalar | None) -> None:
    for bound_shape in (np.shape(bound) for bound in bounds if bound is not None):
        size_pairs = zip(bound_shape[::-1], shape[::-1], strict=False)
        if len(bound_shape) > len(shape) or any(bound_size not in (1, size) for bound_size, size in size_pairs):
            raise InputError(f"A bound of shape {bound_shape} does not broadcast to a parameter of shape {shape}.")
