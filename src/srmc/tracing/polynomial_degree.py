"""An upper bound, from its jaxpr, on the polynomial degree of a function in a slice of its argument."""

import math

from jax.extend.core import Jaxpr, JaxprEqn

from srmc.tracing.jaxprs import get_dtype, propagate_values
from srmc.tracing.traced_function import TracedFunction

_LINEAR_PRIMITIVES = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "copy_p", "concatenate", "stack", "pad", "rev"),
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "split", "unstack", "tile"),
}
_PRODUCT_PRIMITIVES = {"mul", "dot_general", "conv_general_dilated"}
_PRIMITIVES_LINEAR_IN_FIRST_OPERAND = {"div", "gather", "dynamic_slice"}


def compute_degree(function: TracedFunction, argument_slice: slice) -> float:
    """Return an upper bound on the degree in `argument[argument_slice]`, or inf if it may not be a polynomial."""
    *constants, argument = function.graph.jaxpr.invars

    def propagate_degrees(jaxpr: Jaxpr, input_degrees: list[float]) -> list[float]:
        constant_degrees = [0.0] * len(jaxpr.constvars)
        return propagate_values(jaxpr, constant_degrees + input_degrees, apply_equation, lambda _: 0.0)

    def apply_equation(equation: JaxprEqn, degrees: list[float]) -> list[float]:
        if equation.primitive.name == "slice" and equation.invars[0] is argument:
            (start,), (stop,) = equation.params["start_indices"], equation.params["limit_indices"]
            overlaps = start < argument_slice.stop and argument_slice.start < stop
            return [float(overlaps)]
        if equation.primitive.name == "jit":
            return propagate_degrees(equation.params["jaxpr"].jaxpr, degrees)
        return [_compute_output_degree(equation, degrees)] * len(equation.outvars)

    return propagate_degrees(function.graph.jaxpr, [0.0] * len(constants) + [1.0])[0]


def _compute_output_degree(equation: JaxprEqn, degrees: list[float]) -> float:
    if not any(degrees):
        return 0
    name = equation.primitive.name
    is_cast_to_float = name == "convert_element_type" and get_dtype(equation.outvars[0]).kind == "f"
    if name in _LINEAR_PRIMITIVES or is_cast_to_float:
        return max(degrees)
    if name in _PRODUCT_PRIMITIVES:
        return sum(degrees)
    if name in _PRIMITIVES_LINEAR_IN_FIRST_OPERAND and not any(degrees[1:]):
        return degrees[0]
    if name == "select_n" and not degrees[0]:
        return max(degrees)
    if name == "square":
        return 2 * degrees[0]
    if name == "integer_pow" and equation.params["y"] > 0:
        return equation.params["y"] * degrees[0]
    return math.inf
