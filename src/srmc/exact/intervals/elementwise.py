"""Interval rules for elementwise operations.

A rule takes the operands' intervals. It returns the result's interval, then the slope with respect to each operand: an
interval that contains every difference quotient. Across a discontinuity or a pole, the slope is the real line.
The error allowances are empirical, and `tests/exact/test_intervals.py` checks them.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jax.typing import DTypeLike

from srmc.exact.intervals.arithmetic import (
    FUNCTION_ULPS,
    MINUS_ONE,
    ONE,
    REAL_LINE,
    ZERO,
    Endpoint,
    EndpointFunction,
    Interval,
    absolute,
    add,
    apply_decreasing,
    apply_increasing,
    clip,
    compute_hull,
    multiply,
    multiply_by_constant,
    negative,
    power,
    reciprocal,
    round_outward,
    subtract,
    where,
)
from srmc.exact.intervals.enclosure import UnsupportedOperationError

Rule = Callable[..., tuple[Interval, ...]]

# Special functions are approximations, and lose relative accuracy near their zeros. The absolute error is for float64.
SPECIAL_ULPS, SPECIAL_ABSOLUTE_ERROR = 4096, 1e-12
PHASE_ULPS, PHASE_ABSOLUTE_ERROR = 8, 1e-15  # Of an angle in periods.
LOG_NDTR_ULPS, LOG_NDTR_ABSOLUTE_ERROR = 1e6, 1e-15  # JAX's series for the lower tail is accurate to 11 digits.
# Below the threshold, in sds, the inverse Mills ratio is replaced by its asymptote -x, which is accurate to 6 digits.
MILLS_ASYMPTOTE_THRESHOLD, MILLS_ULPS = -1e3, 1e10
LGAMMA_ARGMIN = 1.4616321449683623  # The positive root of the digamma function.


def _enclose_exp(x: Interval) -> Interval:
    return apply_increasing(jnp.exp, x)


def _enclose_logistic(x: Interval) -> Interval:
    return clip(apply_increasing(lax.logistic, x), 0, 1)


def _enclose_indicator(is_certain: Endpoint, is_possible: Endpoint) -> Interval:
    return Interval(jnp.where(is_certain, 1.0, 0.0), jnp.where(is_possible, 1.0, 0.0))


def _build_unary_rule(
    enclose: Callable[[Interval], Interval], derivative: Callable[[Interval, Interval], Interval]
) -> Rule:
    """Return the rule of a continuous unary function, whose `derivative` takes the operand x and the result y."""

    def apply_rule(x: Interval, **_: object) -> tuple[Interval, ...]:
        y = enclose(x)
        return y, derivative(x, y)

    return apply_rule


def _build_step_rule(enclose: Callable[..., Interval]) -> Rule:
    """Return the rule of a piecewise-constant function."""

    def apply_rule(*operands: Interval, **parameters: object) -> tuple[Interval, ...]:
        y = enclose(*operands, **parameters)
        slope = where(y.low == y.high, ZERO, REAL_LINE)
        return y, *[slope] * len(operands)

    return apply_rule


def _apply_division_rule(x: Interval, y: Interval, **_: object) -> tuple[Interval, ...]:
    if not jnp.issubdtype(jnp.result_type(x.low), jnp.floating):
        raise UnsupportedOperationError("div of integers")
    inverse = reciprocal(y)
    quotient = multiply(x, inverse)
    return quotient, inverse, where(y.has_interior_zero, REAL_LINE, negative(multiply(quotient, inverse)))


def _apply_integer_power_rule(x: Interval, *, y: int) -> tuple[Interval, ...]:
    slope = multiply_by_constant(y, power(x, y - 1)) if y else ZERO
    return power(x, y), where(x.has_interior_zero, REAL_LINE, slope) if y < 0 else slope


def _enclose_real_power(x: Interval, y: Interval) -> Interval:
    """For x ≥ 0 the extrema are at the corners. For x < 0 the power is defined only at integer exponents."""
    y = y.map(lambda endpoint: jnp.asarray(endpoint, jnp.result_type(x.low)))
    is_odd = _is_single_integer(y) & (y.low % 2 == 1)
    contains_no_integer = jnp.floor(y.high) < y.low
    base = where(is_odd, x, where(contains_no_integer & (x.low > -np.inf), clip(x, 0, np.inf), absolute(x)))
    base = base.map(lambda endpoint: jnp.where(endpoint == 0, 0, endpoint))  # At -0, a pole would have the wrong sign.
    low, high = round_outward(compute_hull(*(a**b for a in base for b in y)), FUNCTION_ULPS)
    low = jnp.where((x.low < 0) & ~_is_single_integer(y) & ~contains_no_integer, -high, low)
    return where((y.low < 0) & (base.low < 0) & (base.high >= 0), REAL_LINE, Interval(low, high))


def _is_single_integer(y: Interval) -> Endpoint:
    return (y.low == y.high) & (y.low == jnp.floor(y.low))


def _apply_power_rule(x: Interval, y: Interval) -> tuple[Interval, ...]:
    result = _enclose_real_power(x, y)
    decremented_exponent = where(_is_single_integer(y), y.map(lambda endpoint: endpoint - 1.0), subtract(y, ONE))
    base_slope = where(
        (y.low < 0) & x.has_interior_zero, REAL_LINE, multiply(y, _enclose_real_power(x, decremented_exponent))
    )
    exponent_slope = multiply(result, apply_increasing(jnp.log, x))
    return result, base_slope, exponent_slope


def _contains_phase(x: Interval, phase: float, period: float) -> Endpoint:
    """Return whether x may contain phase + k·period for an integer k."""
    periods = round_outward(x.map(lambda endpoint: (endpoint - phase) / period), PHASE_ULPS, PHASE_ABSOLUTE_ERROR)
    return jnp.floor(periods.high) >= periods.low


def _enclose_sinusoid(function: EndpointFunction, argmax: float, x: Interval) -> Interval:
    endpoints = clip(round_outward(compute_hull(function(x.low), function(x.high)), FUNCTION_ULPS), -1, 1)
    contains_minimum = _contains_phase(x, argmax + np.pi, 2 * np.pi)
    contains_maximum = _contains_phase(x, argmax, 2 * np.pi)
    return Interval(jnp.where(contains_minimum, -1, endpoints.low), jnp.where(contains_maximum, 1, endpoints.high))


_enclose_sin, _enclose_cos = partial(_enclose_sinusoid, jnp.sin, np.pi / 2), partial(_enclose_sinusoid, jnp.cos, 0.0)


def _apply_tan_rule(x: Interval, **_: object) -> tuple[Interval, ...]:
    contains_pole = _contains_phase(x, np.pi / 2, np.pi)
    y = apply_increasing(jnp.tan, x)
    return where(contains_pole, REAL_LINE, y), where(contains_pole, REAL_LINE, add(ONE, power(y, 2)))


def _apply_special(
    function: EndpointFunction, x: Interval, absolute_error: float | None = SPECIAL_ABSOLUTE_ERROR
) -> Interval:
    return apply_increasing(function, x, SPECIAL_ULPS, absolute_error and _scale_absolute_error(absolute_error, x))


def _scale_absolute_error(absolute_error: float, x: Interval) -> float:
    """Convert an absolute error in float64 to the dtype of x."""
    return absolute_error * float(jnp.finfo(jnp.result_type(x.low)).eps / np.finfo(float).eps)


def _enclose_digamma(x: Interval) -> Interval:
    return _apply_special(lambda endpoint: jnp.where(endpoint > 0, lax.digamma(endpoint), -np.inf), x)


def _apply_lgamma_rule(x: Interval, **_: object) -> tuple[Interval, ...]:
    minimum = lax.lgamma(jnp.clip(LGAMMA_ARGMIN, x.low, x.high))
    maximum = jnp.maximum(lax.lgamma(x.low), lax.lgamma(x.high))
    y = round_outward(Interval(minimum, maximum), SPECIAL_ULPS, _scale_absolute_error(SPECIAL_ABSOLUTE_ERROR, x))
    return where(x.low < 0, REAL_LINE, y), where(x.low < 0, REAL_LINE, _enclose_digamma(x))


def _enclose_erf_slope(x: Interval) -> Interval:
    return multiply_by_constant(2 / math.sqrt(math.pi), _enclose_exp(negative(power(x, 2))))


def _enclose_ndtr(x: Interval) -> Interval:
    return clip(_apply_special(special.ndtr, x, absolute_error=None), 0, 1)


def _apply_log_ndtr_rule(x: Interval, **_: object) -> tuple[Interval, ...]:
    def compute_inverse_mills_ratio(endpoint: Endpoint) -> Endpoint:
        ratio = jnp.exp(-(endpoint**2) / 2 - special.log_ndtr(endpoint)) / math.sqrt(2 * math.pi)
        return jnp.where(endpoint < MILLS_ASYMPTOTE_THRESHOLD, -endpoint, ratio)

    y = apply_increasing(special.log_ndtr, x, LOG_NDTR_ULPS, LOG_NDTR_ABSOLUTE_ERROR)
    return y, apply_decreasing(compute_inverse_mills_ratio, x, MILLS_ULPS)


def _apply_logaddexp_rule(x: Interval, y: Interval, **_: object) -> tuple[Interval, ...]:
    endpoints = Interval(*map(jnp.logaddexp, x, y))
    result = round_outward(endpoints, FUNCTION_ULPS, FUNCTION_ULPS * jnp.finfo(endpoints.low.dtype).eps)
    return result, _enclose_logistic(subtract(x, y)), _enclose_logistic(subtract(y, x))


def _is_less(x: Interval, y: Interval) -> Interval:
    return Interval(x.high < y.low, x.low < y.high)


def _is_equal(x: Interval, y: Interval) -> Interval:
    if x is y:  # `x == x` is a test for NaN, which the interpreter handles through `may_be_nan`.
        return Interval.from_point(jnp.ones(jnp.shape(x.low), bool))
    return Interval((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def _logical_not(x: Interval) -> Interval:
    return Interval(~x.high, ~x.low)


def _is_finite(x: Interval) -> Interval:
    return Interval((x.low > -np.inf) & (x.high < np.inf), jnp.ones(jnp.shape(x.low), bool))


def _build_logical_rule(name: str, enclose: Callable[..., Interval]) -> Rule:
    def enclose_booleans(*operands: Interval) -> Interval:
        if jnp.result_type(operands[0].low).kind != "b":
            raise UnsupportedOperationError(f"{name} of integers")
        return enclose(*operands)

    return _build_step_rule(enclose_booleans)


def _apply_extremum_rule(
    function: Callable[[Endpoint, Endpoint], Endpoint], x: Interval, y: Interval
) -> tuple[Interval, ...]:
    max_slopes = _enclose_indicator(*_is_less(y, x)), _enclose_indicator(*_logical_not(_is_less(y, x)))
    return Interval(*map(function, x, y)), *(max_slopes if function is lax.max else max_slopes[::-1])


def _apply_select_rule(case_index: Interval, *cases: Interval) -> tuple[Interval, ...]:
    is_determined = case_index.low == case_index.high
    case_masks = [(case_index.low <= index) & (index <= case_index.high) for index in range(len(cases))]
    result = Interval(*(lax.select_n(case_index.low, *endpoints) for endpoints in zip(*cases, strict=True)))
    for is_possible, case in zip(case_masks, cases, strict=True):
        # NaN cases are ignored, since a trial that evaluates to NaN raises `InputError`.
        union = Interval(jnp.fmin(result.low, case.low), jnp.fmax(result.high, case.high))
        result = where(is_possible, union, result)
    case_slopes = [_enclose_indicator(is_determined & is_possible, is_possible) for is_possible in case_masks]
    return result, where(is_determined, ZERO, REAL_LINE), *case_slopes


def widen_for_wraparound(result: Interval, unwrapped: Interval) -> Interval:
    """Widen an integer result to the range of its dtype wherever the values in `unwrapped` may not fit in it."""
    limits = np.iinfo(result.low.dtype)
    is_in_range = (unwrapped.low > limits.min) & (unwrapped.high < limits.max)
    return where(is_in_range, result, Interval(*np.array([limits.min, limits.max], limits.dtype)))


def _apply_conversion_rule(x: Interval, *, new_dtype: DTypeLike, **_: object) -> tuple[Interval, ...]:
    source_dtype, target_dtype = jnp.result_type(x.low), np.dtype(new_dtype)
    if not (
        target_dtype.kind == "f"
        or (source_dtype.kind in "bi" and target_dtype.kind == "i")
        or source_dtype == target_dtype
    ):
        raise UnsupportedOperationError(f"convert_element_type from {source_dtype} to {target_dtype}")
    y = x.map(lambda endpoint: lax.convert_element_type(endpoint, target_dtype))
    if source_dtype.kind == target_dtype.kind == "i" and not np.can_cast(source_dtype, target_dtype):
        y = widen_for_wraparound(y, x)
    # A narrowing conversion is a step function.
    return y, ONE if np.can_cast(source_dtype, target_dtype) else REAL_LINE


def _enclose_sqrt(x: Interval) -> Interval:
    return apply_increasing(jnp.sqrt, clip(x, 0, np.inf))


def _enclose_cosh(x: Interval) -> Interval:
    return _apply_special(jnp.cosh, absolute(x), absolute_error=None)


def _enclose_abs_slope(x: Interval) -> Interval:
    return Interval(jnp.where(x.low < 0, -1.0, 1.0), jnp.where(x.high > 0, 1.0, -1.0))


def _enclose_asin_slope(x: Interval) -> Interval:
    return reciprocal(_enclose_sqrt(subtract(ONE, power(x, 2))))


COMPARISONS: dict[str, Callable[..., Interval]] = {
    "lt": _is_less,
    "gt": lambda x, y: _is_less(y, x),
    "le": lambda x, y: _logical_not(_is_less(y, x)),
    "ge": lambda x, y: _logical_not(_is_less(x, y)),
    "eq": _is_equal,
    "ne": lambda x, y: _logical_not(_is_equal(x, y)),
    "is_finite": _is_finite,
}

WRAPAROUND_PRIMITIVES = {"add", "sub", "neg", "abs", "mul", "square", "integer_pow"}  # These can overflow an integer.

# Outside its domain, a primitive returns NaN. The interpreter clips the operand to the domain.
DOMAINS = {
    **dict.fromkeys(["log", "log2", "sqrt", "rsqrt"], (0.0, np.inf)),
    **dict.fromkeys(["asin", "acos", "atanh"], (-1.0, 1.0)),
    "log1p": (-1.0, np.inf),
    "acosh": (1.0, np.inf),
}


def may_return_nan(name: str, x: Interval, *other_operands: Interval) -> Endpoint:
    """Return whether the primitive can produce NaN in any element from operands that are not NaN."""
    if name in DOMAINS:
        return jnp.any((x.low < DOMAINS[name][0]) | (x.high > DOMAINS[name][1]))
    return name in NAN_CONDITIONS and jnp.any(NAN_CONDITIONS[name](x, *other_operands))


def _has_opposite_infinities(x: Interval, y: Interval) -> Endpoint:
    return ((x.high == np.inf) & (y.low == -np.inf)) | ((x.low == -np.inf) & (y.high == np.inf))


NAN_CONDITIONS: dict[str, Callable[..., Endpoint]] = {
    **dict.fromkeys(["add", "add_any"], _has_opposite_infinities),
    **dict.fromkeys(["sin", "cos", "tan"], lambda x: x.contains_infinity),
    "sub": lambda x, y: _has_opposite_infinities(x, Interval(-1.0 * y.high, -1.0 * y.low)),
    "mul": lambda x, y: (
        x is not y and (x.contains_zero & y.contains_infinity) | (x.contains_infinity & y.contains_zero)
    ),
    "div": lambda x, y: (x.contains_zero & y.contains_zero) | (x.contains_infinity & y.contains_infinity),
    "pow": lambda x, y: (x.low < 0) & ~_is_single_integer(y),
    "lgamma": lambda x: x.low == -np.inf,
}

RULES: dict[str, Rule] = {
    "add": lambda x, y, **_: (add(x, y), ONE, ONE),
    "add_any": lambda x, y: (add(x, y), ONE, ONE),
    "sub": lambda x, y, **_: (subtract(x, y), ONE, MINUS_ONE),
    "neg": lambda x: (negative(x), MINUS_ONE),
    "mul": lambda x, y, **_: (multiply(x, y), y, x),
    "div": _apply_division_rule,
    "square": partial(_apply_integer_power_rule, y=2),
    "integer_pow": _apply_integer_power_rule,
    "pow": _apply_power_rule,
    "abs": _build_unary_rule(absolute, lambda x, y: _enclose_abs_slope(x)),
    "max": partial(_apply_extremum_rule, lax.max),
    "min": partial(_apply_extremum_rule, lax.min),
    "exp": _build_unary_rule(_enclose_exp, lambda x, y: y),
    "exp2": _build_unary_rule(
        partial(_apply_special, jnp.exp2, absolute_error=None), lambda x, y: multiply_by_constant(math.log(2), y)
    ),
    "expm1": _build_unary_rule(partial(apply_increasing, jnp.expm1), lambda x, y: _enclose_exp(x)),
    "log": _build_unary_rule(partial(apply_increasing, jnp.log), lambda x, y: reciprocal(x)),
    "log2": _build_unary_rule(
        partial(apply_increasing, jnp.log2), lambda x, y: multiply_by_constant(1 / math.log(2), reciprocal(x))
    ),
    "log1p": _build_unary_rule(partial(apply_increasing, jnp.log1p), lambda x, y: reciprocal(add(ONE, x))),
    "sqrt": _build_unary_rule(_enclose_sqrt, lambda x, y: multiply_by_constant(0.5, reciprocal(y))),
    "rsqrt": _build_unary_rule(
        lambda x: reciprocal(_enclose_sqrt(x)), lambda x, y: multiply_by_constant(-0.5, power(y, 3))
    ),
    "cbrt": _build_unary_rule(
        partial(_apply_special, jnp.cbrt, absolute_error=None), lambda x, y: multiply_by_constant(1 / 3, power(y, -2))
    ),
    "logistic": _build_unary_rule(_enclose_logistic, lambda x, y: multiply(y, _enclose_logistic(negative(x)))),
    "logaddexp": _apply_logaddexp_rule,
    "sin": _build_unary_rule(_enclose_sin, lambda x, y: _enclose_cos(x)),
    "cos": _build_unary_rule(_enclose_cos, lambda x, y: negative(_enclose_sin(x))),
    "tan": _apply_tan_rule,
    "asin": _build_unary_rule(partial(apply_increasing, jnp.arcsin), lambda x, y: _enclose_asin_slope(x)),
    "acos": _build_unary_rule(partial(apply_decreasing, jnp.arccos), lambda x, y: negative(_enclose_asin_slope(x))),
    "atan": _build_unary_rule(partial(apply_increasing, jnp.arctan), lambda x, y: reciprocal(add(ONE, power(x, 2)))),
    "sinh": _build_unary_rule(partial(_apply_special, jnp.sinh, absolute_error=None), lambda x, y: _enclose_cosh(x)),
    "cosh": _build_unary_rule(_enclose_cosh, lambda x, y: _apply_special(jnp.sinh, x, absolute_error=None)),
    "tanh": _build_unary_rule(
        lambda x: clip(apply_increasing(jnp.tanh, x), -1, 1), lambda x, y: power(_enclose_cosh(x), -2)
    ),
    "asinh": _build_unary_rule(
        partial(apply_increasing, jnp.arcsinh), lambda x, y: reciprocal(_enclose_sqrt(add(ONE, power(x, 2))))
    ),
    "acosh": _build_unary_rule(
        partial(_apply_special, jnp.arccosh), lambda x, y: reciprocal(_enclose_sqrt(subtract(power(x, 2), ONE)))
    ),
    "atanh": _build_unary_rule(partial(apply_increasing, jnp.arctanh), lambda x, y: power(_enclose_asin_slope(x), 2)),
    "erf": _build_unary_rule(partial(_apply_special, lax.erf, absolute_error=None), lambda x, y: _enclose_erf_slope(x)),
    "erfc": _build_unary_rule(
        partial(apply_decreasing, lax.erfc, ulps=SPECIAL_ULPS), lambda x, y: negative(_enclose_erf_slope(x))
    ),
    "ndtr": _build_unary_rule(
        _enclose_ndtr, lambda x, y: multiply_by_constant(8**-0.5, _enclose_erf_slope(multiply_by_constant(0.5**0.5, x)))
    ),
    "log_ndtr": _apply_log_ndtr_rule,
    "lgamma": _apply_lgamma_rule,
    "floor": _build_step_rule(lambda x: x.map(jnp.floor)),
    "ceil": _build_step_rule(lambda x: x.map(jnp.ceil)),
    "sign": _build_step_rule(lambda x: x.map(jnp.sign)),
    "round": _build_step_rule(lambda x, rounding_method: x.map(lambda endpoint: lax.round(endpoint, rounding_method))),
    **{name: _build_step_rule(value) for name, value in COMPARISONS.items()},
    "and": _build_logical_rule("and", lambda x, y: Interval(x.low & y.low, x.high & y.high)),
    "or": _build_logical_rule("or", lambda x, y: Interval(x.low | y.low, x.high | y.high)),
    "not": _build_logical_rule("not", _logical_not),
    "select_n": _apply_select_rule,
    "convert_element_type": _apply_conversion_rule,
}
