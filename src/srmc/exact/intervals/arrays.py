"""Interval rules for operations that rearrange, reduce or contract the elements of arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from srmc.exact.intervals.arithmetic import (
    FUNCTION_ULPS,
    REAL_LINE,
    ZERO,
    EndpointFunction,
    Interval,
    add,
    multiply,
    replace_nan_endpoints,
    round_outward,
    sum_over_axes,
    where,
)
from srmc.exact.intervals.atoms import get_dtype, get_shape
from srmc.exact.intervals.enclosure import Enclosure, UnsupportedOperationError
from srmc.tracing.jaxprs import bind_equation

SOFTMAX_ULPS = 4096  # The relative error of a softmax weight. Empirical.
SOLVE_ERROR_FACTOR = 4  # A safety factor on the first-order error bound of a triangular solve. Empirical.

# Each element of these primitives' results is a copy of one element or a sum of several.
INDEX_OPERANDS = {
    **dict.fromkeys(["gather", "scatter", "scatter-add"], slice(1, 2)),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}
SUM_PRIMITIVES = {"cumsum", "scatter-add"}
COPY_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "pad", "tile"),
    *("concatenate", "split", "stack", "unstack", "copy", "stop_gradient"),
}

ValueAndSlope = tuple[Interval, Interval]


def _may_cancel_infinities(*terms: Enclosure) -> jax.Array:
    """Return whether a sum of elements of these arrays may be inf - inf."""
    endpoints = jnp.concatenate([jnp.ravel(endpoint) for term in terms for endpoint in term.value])
    return jnp.any(endpoints == np.inf) & jnp.any(endpoints == -np.inf)


def _enclose_rearrangement(equation: JaxprEqn, *operands: Enclosure) -> list[Enclosure]:
    name = equation.primitive.name
    index_positions = range(len(operands))[INDEX_OPERANDS.get(name, slice(0))]
    if any(operands[position].slope for position in index_positions):
        raise UnsupportedOperationError(f"{name} at an index that depends on x")
    max_term_count = sum(jnp.size(x.value.low) for x in operands) if name in SUM_PRIMITIVES else 0

    def apply_to_endpoints(intervals: list[Interval]) -> list[Interval]:
        arguments = [round_outward(x, max_term_count) if max_term_count else x for x in intervals]
        for position in index_positions:
            arguments[position] = operands[position].value
        lows = bind_equation(equation, *(x.low for x in arguments))
        highs = bind_equation(equation, *(x.high for x in arguments))
        return list(map(Interval, lows, highs))

    values = apply_to_endpoints([x.value for x in operands])
    slopes = apply_to_endpoints([x.get_slope() for x in operands])
    if name == "gather" and equation.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        # An out-of-bounds element is a constant, so its slope is zero and not the fill value.
        is_filled = bind_equation(equation, jnp.zeros_like(operands[0].value.low), operands[1].value.low)[0] != 0
        slopes = [where(is_filled, ZERO, slopes[0])]
    may_be_nan = name in SUM_PRIMITIVES and _may_cancel_infinities(*operands)
    return [Enclosure.from_result(*result, operands, may_be_nan) for result in zip(values, slopes, strict=True)]


def _enclose_sum(equation: JaxprEqn, x: Enclosure) -> list[Enclosure]:
    axes = equation.params["axes"]
    value, slope = sum_over_axes(x.value, axes), sum_over_axes(x.get_slope(), axes)
    return [Enclosure.from_result(value, slope, [x], _may_cancel_infinities(x))]


def _enclose_product(equation: JaxprEqn, x: Enclosure) -> list[Enclosure]:
    axes, shape = equation.params["axes"], get_shape(equation.outvars[0])

    def stack_factors(endpoint: jax.Array) -> jax.Array:
        return jnp.moveaxis(endpoint, axes, range(len(axes))).reshape(-1, *shape)

    def apply_product_rule(product: ValueAndSlope, factor: ValueAndSlope) -> tuple[ValueAndSlope, None]:
        (value, slope), (factor_value, factor_slope) = product, factor
        slope = add(multiply(value, factor_slope), multiply(slope, factor_value))
        return (multiply(value, factor_value), replace_nan_endpoints(slope)), None

    identity = Interval.from_point(jnp.ones(shape, x.value.low.dtype)), Interval.from_point(jnp.zeros(shape))
    factors = x.value.map(stack_factors), x.get_slope().map(stack_factors)
    (value, slope), _ = lax.scan(apply_product_rule, identity, factors)
    # A partial product can overflow or underflow, depending on the order of the factors.
    may_overflow = jnp.isinf(jnp.maximum(x.value.magnitude, 1).astype(float).prod(axes)).any()
    return [Enclosure.from_result(value, slope, [x], may_overflow)]


def _enclose_extremum(equation: JaxprEqn, x: Enclosure) -> list[Enclosure]:
    """The slope of a maximum or minimum is in the hull of the slopes of the elements that may attain it."""
    axes = equation.params["axes"]
    y = x.value.map(lambda endpoint: bind_equation(equation, endpoint)[0])
    is_candidate = (x.value.high >= jnp.expand_dims(y.low, axes)) & (x.value.low <= jnp.expand_dims(y.high, axes))
    low, high = where(is_candidate, x.get_slope(), Interval(np.inf, -np.inf))
    return [Enclosure.from_result(y, Interval(low.min(axes), high.max(axes)), [x])]


def enclose_logsumexp(x: Enclosure, axes: Sequence[int], shape: tuple[int, ...]) -> Enclosure:
    term_count = math.prod(x.value.low.shape[axis] for axis in axes)
    epsilon = jnp.finfo(x.value.low.dtype).eps
    log_sums = x.value.map(lambda endpoint: jax.nn.logsumexp(endpoint, tuple(axes), keepdims=True))
    y = round_outward(log_sums, FUNCTION_ULPS, (FUNCTION_ULPS + term_count) * epsilon)

    def compute_softmax_bound(term: jax.Array, opposite: jax.Array, log_sum: jax.Array, sign: int) -> jax.Array:
        """Return a term's weight when all other terms are at their `opposite` endpoints, which sum to `log_sum`."""
        rounding_error = sign * FUNCTION_ULPS * epsilon * (term_count + jnp.abs(log_sum))
        other_terms_fraction = jnp.maximum(rounding_error - jnp.expm1(opposite - log_sum), 0)
        return 1 / (1 + other_terms_fraction * jnp.exp(log_sum - term))

    def reshape_result(endpoint: jax.Array) -> jax.Array:
        return endpoint.reshape(shape)

    min_weights = compute_softmax_bound(x.value.low, x.value.high, log_sums.high, 1)
    max_weights = compute_softmax_bound(x.value.high, x.value.low, log_sums.low, -1)
    weights = round_outward(Interval(jnp.fmax(min_weights, 0), jnp.fmin(max_weights, 1)), SOFTMAX_ULPS)
    slope = sum_over_axes(multiply(weights, x.get_slope()), axes)
    # An infinite maximum, subtracted as the shift, gives inf - inf.
    may_be_nan = jnp.any(log_sums.contains_infinity)
    return Enclosure.from_result(y.map(reshape_result), slope.map(reshape_result), [x], may_be_nan)


def _contract_intervals(x: Interval, y: Interval, dimension_numbers: lax.DotDimensionNumbers) -> Interval:
    (x_contracted, y_contracted), (x_batch, y_batch) = dimension_numbers
    left, batch_shape, row_shape = _group_axes(x, x_batch, x_contracted)
    right, _, column_shape = _group_axes(y, y_batch, y_contracted)
    has_same_axes = (list(x_contracted), list(x_batch)) == (list(y_contracted), list(y_batch))
    is_square = x is y and not row_shape and has_same_axes
    left = _rearrange_endpoints(left, lambda endpoint: endpoint[:, :, None])
    right = left if is_square else _rearrange_endpoints(right, lambda endpoint: endpoint[:, None])
    sums = sum_over_axes(multiply(left, right), [3])
    return sums.map(lambda endpoint: endpoint.reshape((*batch_shape, *row_shape, *column_shape)))


def _group_axes(
    x: Interval, batch_axes: Sequence[int], contracted_axes: Sequence[int]
) -> tuple[Interval, list[int], list[int]]:
    """Return `x` reshaped to (batch, free, contracted), and the original shapes of the first two groups."""
    shape = x.low.shape
    free_axes = [axis for axis in range(len(shape)) if axis not in (*batch_axes, *contracted_axes)]
    groups = [batch_axes, free_axes, contracted_axes]
    shapes = [[shape[axis] for axis in group] for group in groups]
    permutation, grouped_shape = tuple(chain(*groups)), tuple(map(math.prod, shapes))
    grouped = _rearrange_endpoints(x, lambda endpoint: endpoint.transpose(permutation).reshape(grouped_shape))
    return grouped, shapes[0], shapes[1]


def _rearrange_endpoints(x: Interval, rearrange: EndpointFunction) -> Interval:
    """Like `Interval.map`, but preserves `is_point`, which halves the cost of a product."""
    return Interval.from_point(rearrange(x.low)) if x.is_point else x.map(rearrange)


def _enclose_contraction(x: Enclosure, y: Enclosure, dimension_numbers: lax.DotDimensionNumbers) -> Enclosure:
    contract = partial(_contract_intervals, dimension_numbers=dimension_numbers)
    slope_terms = [contract(a, b) for a, b in [(x.slope, y.value), (x.value, y.slope)] if a and b]
    value = contract(x.value, y.value)
    has_infinite_operand = jnp.any(x.value.contains_infinity) | jnp.any(y.value.contains_infinity)
    may_be_nan = has_infinite_operand | jnp.any(value.contains_infinity)
    return Enclosure.from_result(value, reduce(add, slope_terms), [x, y], may_be_nan)


def _enclose_dot_general(equation: JaxprEqn, x: Enclosure, y: Enclosure) -> list[Enclosure]:
    result = _enclose_contraction(x, y, equation.params["dimension_numbers"])
    dtype = get_dtype(equation.outvars[0])
    if result.value.low.dtype != dtype:
        raise UnsupportedOperationError(f"dot_general from {result.value.low.dtype} to {dtype}")
    return [result]


def _enclose_triangular_solve(equation: JaxprEqn, a: Enclosure, b: Enclosure) -> list[Enclosure]:
    if a.slope:
        raise UnsupportedOperationError("triangular_solve with a matrix that depends on x")
    matrix = a.value.low
    size, batch_axes = matrix.shape[-1], range(matrix.ndim - 2)
    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), matrix.shape)
    inverse = bind_equation(equation, matrix, identity)[0]
    # Substitution is backward stable: it solves exactly with a matrix whose relative errors are within size·ε.
    magnitudes = jnp.abs(matrix) + jnp.abs(matrix.mT) + identity * equation.params["unit_diagonal"]
    relative_error = SOLVE_ERROR_FACTOR * size * jnp.finfo(matrix.dtype).eps
    inverse_error = relative_error * jnp.abs(inverse) @ magnitudes @ jnp.abs(inverse)
    inverse_error = jnp.where(inverse == 0, 0, inverse_error)
    a_inverse = a._replace(value=round_outward(Interval.from_point(inverse), absolute_error=inverse_error))
    left, right = (a_inverse, b) if equation.params["left_side"] else (b, a_inverse)
    return [_enclose_contraction(left, right, (([matrix.ndim - 1], [matrix.ndim - 2]), (batch_axes, batch_axes)))]


def _enclose_logical_reduction(equation: JaxprEqn, x: Enclosure) -> list[Enclosure]:
    if x.value.low.dtype != bool:
        raise UnsupportedOperationError(f"{equation.primitive.name} of integers")
    y = x.value.map(lambda endpoint: bind_equation(equation, endpoint)[0])
    return [Enclosure.from_result(y, where(y.low == y.high, ZERO, REAL_LINE), [x])]


RULES: dict[str, Callable[..., list[Enclosure]]] = {
    **dict.fromkeys([*COPY_PRIMITIVES, *SUM_PRIMITIVES, *INDEX_OPERANDS], _enclose_rearrangement),
    "reduce_sum": _enclose_sum,
    "reduce_prod": _enclose_product,
    "reduce_max": _enclose_extremum,
    "reduce_min": _enclose_extremum,
    "reduce_and": _enclose_logical_reduction,
    "reduce_or": _enclose_logical_reduction,
    "dot_general": _enclose_dot_general,
    "triangular_solve": _enclose_triangular_solve,
}
