"""Arrays of intervals. A result contains both the exact and the rounded value, for any operands in the intervals.

XLA cannot change the rounding mode, so each endpoint is moved outward by more than its rounding error. The widening is
relative: it preserves signs and zeros, and treats underflow and overflow as the density itself computes them.
A NaN endpoint is unknown. An ULP is a unit in the last place.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

BASIC_ULPS = 2  # For +, × and ÷, which IEEE 754 rounds to within half an ULP, and for the widening's own rounding.
FUNCTION_ULPS = 32  # For XLA's elementary functions, which are accurate to a few. Empirical.

# An array or a Python scalar, of a float, integer or Boolean dtype. Each rule supports a different subset of these,
# which a static union cannot express. Python scalars keep JAX's weak typing.
Endpoint: TypeAlias = Any
EndpointFunction = Callable[[Endpoint], Endpoint]


class Interval(NamedTuple):
    low: Endpoint
    high: Endpoint

    @classmethod
    def from_point(cls, value: Endpoint) -> "Interval":
        return cls(value, value)

    def map(self, increasing_function: EndpointFunction) -> "Interval":
        return Interval(increasing_function(self.low), increasing_function(self.high))

    @property
    def is_point(self) -> bool:
        """Whether the endpoints are known to be equal at trace time."""
        return self.low is self.high

    @property
    def magnitude(self) -> Endpoint:
        return jnp.maximum(-self.low, self.high)

    @property
    def contains_zero(self) -> Endpoint:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def contains_infinity(self) -> Endpoint:
        return jnp.isinf(self.low) | jnp.isinf(self.high)

    @property
    def has_interior_zero(self) -> Endpoint:
        return (self.low < 0) & (self.high > 0)


ZERO, ONE, MINUS_ONE = Interval.from_point(0.0), Interval.from_point(1.0), Interval.from_point(-1.0)
REAL_LINE = Interval(-np.inf, np.inf)


def round_outward(x: Interval, ulps: float = BASIC_ULPS, absolute_error: Endpoint | None = None) -> Interval:
    """Widen `x` by a relative error of `ulps`, and then by `absolute_error`."""
    dtype = jnp.result_type(x.low)
    if not jnp.issubdtype(dtype, jnp.floating):
        return x
    relative_error = ulps * float(jnp.finfo(dtype).eps)
    low = x.low * jnp.where(x.low > 0, 1 - relative_error, 1 + relative_error)
    high = x.high * jnp.where(x.high > 0, 1 + relative_error, 1 - relative_error)
    return Interval(low, high) if absolute_error is None else Interval(low - absolute_error, high + absolute_error)


def replace_nan_endpoints(x: Interval) -> Interval:
    """Make unknown endpoints infinite."""
    return Interval(jnp.where(jnp.isnan(x.low), -np.inf, x.low), jnp.where(jnp.isnan(x.high), np.inf, x.high))


def compute_hull(*values: Endpoint) -> Interval:
    return Interval(reduce(jnp.minimum, values), reduce(jnp.maximum, values))


def apply_increasing(
    function: EndpointFunction, x: Interval, ulps: float = FUNCTION_ULPS, absolute_error: Endpoint | None = None
) -> Interval:
    return round_outward(x.map(function), ulps, absolute_error)


def apply_decreasing(function: EndpointFunction, x: Interval, ulps: float = FUNCTION_ULPS) -> Interval:
    return apply_increasing(function, Interval(x.high, x.low), ulps)


def multiply_by_constant(factor: float, x: Interval) -> Interval:
    """`factor` is nonzero, and may itself have a rounding error."""
    return apply_increasing(lambda endpoint: abs(factor) * endpoint, x if factor > 0 else negative(x), 2 * BASIC_ULPS)


def sum_over_axes(x: Interval, axes: Sequence[int]) -> Interval:
    """In any order, the error of a sum of n terms is below n·ε·Σ|term|, so each term is widened by that fraction."""
    term_count = math.prod(jnp.shape(x.low)[axis] for axis in axes)
    return round_outward(x, term_count + 1).map(lambda endpoint: jnp.sum(endpoint, tuple(axes), endpoint.dtype))


# The interval extensions of NumPy's functions have NumPy's names.


def where(condition: Endpoint, x: Interval, y: Interval) -> Interval:
    return Interval(jnp.where(condition, x.low, y.low), jnp.where(condition, x.high, y.high))


def clip(x: Interval, low: float, high: float) -> Interval:
    return x.map(lambda endpoint: jnp.clip(endpoint, low, high))


def negative(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def absolute(x: Interval) -> Interval:
    return Interval(jnp.maximum(jnp.maximum(x.low, -x.high), 0), x.magnitude)


def add(x: Interval, y: Interval) -> Interval:
    return round_outward(Interval(x.low + y.low, x.high + y.high))


def subtract(x: Interval, y: Interval) -> Interval:
    return add(x, negative(y))


def multiply(x: Interval, y: Interval) -> Interval:
    if x is y:
        return power(x, 2)
    products = (_multiply_endpoints(a, b) for a in _get_unique_endpoints(x) for b in _get_unique_endpoints(y))
    return round_outward(compute_hull(*products))


def reciprocal(x: Interval) -> Interval:
    low = jnp.where(x.has_interior_zero | (x.high == 0), -np.inf, jnp.divide(1, x.high))
    high = jnp.where(x.has_interior_zero | (x.low == 0), np.inf, jnp.divide(1, x.low))
    return round_outward(Interval(low, high))


def power(x: Interval, exponent: int) -> Interval:
    if exponent < 0:
        return reciprocal(power(x, -exponent))
    return apply_increasing(lambda endpoint: endpoint**exponent, x if exponent % 2 else absolute(x), exponent)


def _multiply_endpoints(a: Endpoint, b: Endpoint) -> Endpoint:
    """An infinite endpoint represents arbitrarily large finite numbers, so its product with zero is zero."""
    return jnp.where(jnp.isnan(a * b) & ((a == 0) | (b == 0)), 0, a * b)


def _get_unique_endpoints(x: Interval) -> Sequence[Endpoint]:
    return x[:1] if x.is_point else x
