"""Interpret a traced function's jaxpr on intervals, and compute an upper bound on a hyperrectangle."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from srmc.errors import InputError
from srmc.exact.intervals import arrays, elementwise
from srmc.exact.intervals.arithmetic import (
    MINUS_ONE,
    ONE,
    Interval,
    add,
    clip,
    multiply,
    negative,
    replace_nan_endpoints,
    subtract,
    sum_over_axes,
    where,
)
from srmc.exact.intervals.atoms import Atom, get_dtype, get_shape
from srmc.exact.intervals.enclosure import Enclosure, UnsupportedOperationError
from srmc.exact.intervals.patterns import CALL_PRIMITIVES, find_piecewise_divisor, match_logsumexp
from srmc.tracing.jaxprs import bind_equation
from srmc.tracing.traced_function import TracedFunction
from srmc.types import Array

Value: TypeAlias = Enclosure | Array  # An array if it does not depend on the function's argument.

# JAX's functions that are treated as primitives. Their jaxprs use each operand several times, which loosens the bound.
COMPOSITE_FUNCTION_PATTERN = re.compile(r"(logaddexp|ndtr|log_ndtr|_betaln) at .*jax[/\\]_src[/\\]")
# Operations that are bounded through an equivalent expression in other operations.
DECOMPOSITIONS: dict[str, Callable[..., jax.Array]] = {
    "atan2pi": lambda y, x: jnp.where((y > 0) | (1 / y > 0), 0.5, -0.5) - jnp.arctan(x / y) / np.pi,
    "_betaln": lambda a, b: jax.lax.lgamma(a) + jax.lax.lgamma(b) - jax.lax.lgamma(a + b),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "fmuladd": lambda x, y, z: x * y + z,
    "polynomial": lambda x, *coefficients: reduce(lambda total, term: total * x + term, coefficients[::-1]),
}


def compute_upper_bound(function: TracedFunction, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return an upper bound on `function` from `low` to `high`, and a bound on its variation along each axis.

    The upper bound is the smaller of two. The natural interval extension is tighter on large cells. The mean-value
    form, a value at one point plus slopes times distances, has an excess that is quadratic in the width.
    """
    high = jnp.where(high == 0, -0.0, high)  # A reciprocal needs the sign of the values below the endpoint.
    cell = Interval(low, high)
    enclose = jax.jit(partial(enclose_function, function))  # Traced once for both calls.
    output_axes = Enclosure(None, 0, None)  # type: ignore[arg-type]
    enclosure = jax.vmap(enclose, (None, 0), output_axes)(cell, jnp.eye(len(low)))
    slope = enclosure.get_slope()
    # Baumann's center minimizes the mean-value bound. It is the upper endpoint on an axis where the function increases.
    center = (slope.high * high - slope.low * low) / (slope.high - slope.low)
    center = jnp.where(slope.low >= 0, high, jnp.where(slope.high <= 0, low, center))
    center = jnp.clip(jnp.where(jnp.isfinite(center), center, 0), low, high)
    center_value = enclose(Interval.from_point(center), jnp.zeros_like(center)).value
    displacement = subtract(cell, Interval.from_point(center))
    mean_value_form = add(center_value, sum_over_axes(multiply(slope, displacement), [0]))
    is_valid = jnp.isfinite(center_value.low) & jnp.isfinite(center_value.high) & ~enclosure.may_be_nan
    upper_bound = jnp.fmin(enclosure.value.high, jnp.where(is_valid, mean_value_form.high, np.inf))
    return upper_bound, jnp.where(slope.magnitude == 0, 0, slope.magnitude * (high - low))


def enclose_function(function: TracedFunction, cell: Interval, direction: jax.Array) -> Enclosure:
    """Return bounds on the value of `function` over `cell`, and on its slope along `direction`."""
    argument = Enclosure(cell, Interval.from_point(direction), False)
    outputs = _interpret_jaxpr(function.graph.jaxpr, [*function.captured, *function.data, argument])
    return _to_enclosure_with_slope(outputs[0])


def _is_enclosure(value: Value) -> TypeGuard[Enclosure]:
    return isinstance(value, Enclosure)


def _to_enclosure(value: Value) -> Enclosure:
    return value if isinstance(value, Enclosure) else Enclosure.from_constant(value)


def _to_enclosure_with_slope(value: Value) -> Enclosure:
    enclosure = _to_enclosure(value)
    return enclosure._replace(slope=enclosure.get_slope())


def _get_open_jaxpr(graph: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return getattr(graph, "jaxpr", graph)  # type: ignore[arg-type]


def _interpret_jaxpr(graph: Jaxpr | ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = _get_open_jaxpr(graph)
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(graph, "consts", ()), *inputs], strict=True))
    producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}

    def read_atom(atom: Atom) -> Value:
        return np.asarray(atom.val, get_dtype(atom)) if isinstance(atom, Literal) else environment[atom]

    for equation in jaxpr.eqns:
        operands = [read_atom(atom) for atom in equation.invars]
        if (divisor_index := find_piecewise_divisor(equation, producers)) is not None:
            operands[divisor_index] = _widen_signed_zero(operands[divisor_index])
        if not any(map(_is_enclosure, operands)):
            results = bind_equation(equation, *operands)  # type: ignore[arg-type]
        elif (match := match_logsumexp(equation, producers)) and _is_enclosure(terms := read_atom(match[0])):
            results = [arrays.enclose_logsumexp(terms, match[1], get_shape(equation.outvars[0]))]
        else:
            try:
                results = _interpret_equation(equation, operands)
            except UnsupportedOperationError as error:
                raise InputError(
                    f"Interval arithmetic cannot bound the operation `{error}` in the log density. Rewrite the density "
                    "without it, or pass `bound=`: a function `bound(low, high)`, or `srmc.exact.lipschitz(L)`."
                ) from None
        environment.update(zip(equation.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def _interpret_equation(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, parameters = equation.primitive.name, equation.params
    if name in CALL_PRIMITIVES:
        graph = parameters[CALL_PRIMITIVES[name]]
        composite_match = COMPOSITE_FUNCTION_PATTERN.match(_get_open_jaxpr(graph).debug_info.func_src_info)
        if not composite_match:
            return _interpret_jaxpr(graph, operands)
        name, parameters = composite_match[1], {}
    if name == "custom_linear_solve":
        lengths = parameters["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        solve_constants, right_hand_sides = operands[start : start + lengths.solve], operands[sum(lengths) :]
        return _interpret_jaxpr(parameters["jaxprs"].solve, [*solve_constants, *right_hand_sides])
    if name == "scan":
        return _interpret_scan(equation, operands)
    if name == "cond":
        branch_index, *arguments = operands
        branch_outputs = [_interpret_jaxpr(branch, arguments) for branch in parameters["branches"]]
        return [_select_value(branch_index, *cases) for cases in zip(*branch_outputs, strict=True)]
    if name in DECOMPOSITIONS:
        return _interpret_function(DECOMPOSITIONS[name], equation.invars, operands)
    if name == "scatter" and parameters["update_jaxpr"] is not None:
        return [_interpret_scatter_apply(equation, operands)]
    if name in elementwise.RULES:
        return [_enclose_elementwise(name, operands, parameters)]
    if name in arrays.RULES:
        return [*arrays.RULES[name](equation, *map(_to_enclosure, operands))]
    raise UnsupportedOperationError(name)


def _widen_signed_zero(x: Value) -> Value:
    """Move an upper endpoint of +0, or a lower one of -0, past zero: its reciprocal has the opposite sign.

    Only a piecewise divisor needs this. Any other is zero on a set of measure zero, so the tighter bound is valid.
    """
    if not (_is_enclosure(x) and jnp.issubdtype(x.value.low.dtype, jnp.floating)):
        return x
    low, high = x.value
    smallest_normal = jnp.finfo(low.dtype).tiny
    low = jnp.where((low == 0) & jnp.signbit(low), -smallest_normal, low)
    high = jnp.where((high == 0) & ~jnp.signbit(high), smallest_normal, high)
    return x._replace(value=Interval(low, high))


def _interpret_function(
    function: Callable[..., jax.Array], templates: Sequence[Atom], operands: list[Value]
) -> list[Value]:
    """Trace `function` at the shapes and dtypes of `templates`, and interpret it on `operands`."""
    argument_types = [jax.ShapeDtypeStruct(get_shape(atom), get_dtype(atom)) for atom in templates]
    return _interpret_jaxpr(jax.make_jaxpr(function)(*argument_types), operands)


def _interpret_scatter_apply(equation: JaxprEqn, operands: list[Value]) -> Value:
    """Enclose `x.at[indices].apply(f)`, which applies f to an element once per occurrence in `indices`."""
    array, indices, updates = operands
    if isinstance(indices, Enclosure):
        raise UnsupportedOperationError("scatter at an index that depends on x")
    if isinstance(updates, Enclosure):
        raise UnsupportedOperationError("scatter with a function of two arguments")
    parameters, output = equation.params, equation.outvars[0]
    shape = get_shape(output)
    occurrence_counts = jax.lax.scatter_add(
        jnp.zeros(shape),
        indices,
        jnp.ones(get_shape(equation.invars[2])),
        parameters["dimension_numbers"],
        mode=parameters["mode"],
    )

    def update_all_elements(values: jax.Array) -> jax.Array:
        update = partial(jax.core.eval_jaxpr, parameters["update_jaxpr"], parameters["update_consts"])
        return jax.vmap(update)(values.ravel(), jnp.zeros_like(values).ravel())[0].reshape(shape)

    updated_once = _interpret_function(update_all_elements, [output], [array])[0]
    unknown = Interval.from_point(jnp.full(shape, np.nan, get_dtype(output)))
    updated_repeatedly = Enclosure.from_result(unknown, unknown, [])._replace(may_be_nan=jnp.any(occurrence_counts > 1))
    case_indices = jnp.minimum(occurrence_counts, 2).astype("int32")
    return _select_value(case_indices, array, updated_once, updated_repeatedly)


def _select_value(*operands: Value) -> Value:
    """Apply `select_n` to a case index and the cases."""
    constants = [operand for operand in operands if not isinstance(operand, Enclosure)]
    if len(constants) == len(operands):
        return jax.lax.select_n(*constants)
    return _enclose_elementwise("select_n", operands, {})


def _enclose_elementwise(name: str, values: Sequence[Value], parameters: Mapping[str, Any]) -> Enclosure:
    operands = list(map(_to_enclosure, values))
    intervals = [operand.value for operand in operands]
    may_be_nan = elementwise.may_return_nan(name, *intervals)
    if name in elementwise.DOMAINS:
        intervals = [clip(intervals[0], *elementwise.DOMAINS[name])]
    rule = partial(elementwise.RULES[name], **parameters)
    value, *partial_slopes = rule(*intervals)
    if name in elementwise.WRAPAROUND_PRIMITIVES and jnp.issubdtype(value.low.dtype, jnp.integer):
        float_intervals = [interval.map(lambda endpoint: endpoint.astype(float)) for interval in intervals]
        value = elementwise.widen_for_wraparound(value, rule(*float_intervals)[0])
    slope_terms = [
        _apply_chain_rule(partial_slope, operand.slope)
        for partial_slope, operand in zip(partial_slopes, operands, strict=True)
        if operand.slope
    ]
    result = Enclosure.from_result(value, reduce(add, slope_terms), operands, may_be_nan)
    if name in elementwise.COMPARISONS:  # A comparison with NaN can differ from that with every value in the interval.
        return result._replace(value=where(result.may_be_nan, Interval(False, True), result.value))
    return result


def _apply_chain_rule(outer_slope: Interval, inner_slope: Interval) -> Interval:
    if outer_slope is ONE:
        return inner_slope
    if outer_slope is MINUS_ONE:
        return negative(inner_slope)
    return multiply(outer_slope if outer_slope.is_point else replace_nan_endpoints(outer_slope), inner_slope)


def _interpret_scan(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    graph, length = equation.params["jaxpr"], equation.params["length"]
    body = _get_open_jaxpr(graph)
    # The constants and the carry come first, and are the values that have the same shape inside and outside the body.
    carry_stop = _count_equal_shapes(equation.invars, body.invars)
    carry_count = _count_equal_shapes(equation.outvars, body.outvars)
    carry_start = carry_stop - carry_count
    constants, carry = operands[:carry_start], operands[carry_start:carry_stop]

    def run_body(carry: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        outputs = _interpret_jaxpr(graph, [*constants, *carry, *slices])
        return _promote_like(outputs[:carry_count], carry), outputs[carry_count:]

    def broadcast_nan_flag(x: Value) -> Value:
        return x._replace(may_be_nan=jnp.broadcast_to(x.may_be_nan, length)) if _is_enclosure(x) else x

    def reduce_nan_flags(x: Value) -> Value:
        return x._replace(may_be_nan=jnp.any(x.may_be_nan)) if _is_enclosure(x) else x

    sequences = list(map(broadcast_nan_flag, operands[carry_stop:]))
    example_slices = jax.tree.map(lambda array: jnp.zeros(array.shape[1:], array.dtype), sequences)
    # A constant in the carry can become dependent on the argument through the others, so iterate to a fixed point.
    while True:
        next_carry, _ = jax.eval_shape(run_body, carry, example_slices)
        if list(map(_is_enclosure, next_carry)) == list(map(_is_enclosure, carry)):
            break
        carry = _promote_like(carry, next_carry)
    carry, stacked_outputs = jax.lax.scan(run_body, carry, sequences, length, equation.params["reverse"])
    return [*carry, *map(reduce_nan_flags, stacked_outputs)]


def _count_equal_shapes(outer_atoms: Sequence[Atom], inner_atoms: Sequence[Atom]) -> int:
    return sum(get_shape(outer) == get_shape(inner) for outer, inner in zip(outer_atoms, inner_atoms, strict=True))


def _promote_like(values: list[Value], templates: list[Value]) -> list[Value]:
    """Convert each value to an enclosure if its template is one."""
    return [
        _to_enclosure_with_slope(value) if _is_enclosure(template) else value
        for value, template in zip(values, templates, strict=True)
    ]
