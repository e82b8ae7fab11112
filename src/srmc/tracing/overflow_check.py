"""Detect integer arithmetic that overflows, which JAX would silently wrap around."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from srmc.errors import InputError
from srmc.runtime.compilation import compile_cached
from srmc.tracing.call_sites import get_jax_callers
from srmc.tracing.interpreter import collect_intermediates
from srmc.tracing.jaxprs import Atom, bind_equation, get_dtype, get_shape
from srmc.tracing.traced_function import TracedFunction

# A sum is checked if this many terms equal to the largest input would overflow. Empirical: it allows for loops.
MIN_TERM_COUNT = 1024

_PRODUCTS = {"mul", "square", "integer_pow", "dot_general", "reduce_prod", "cumprod", "scatter-mul", "shift_left"}
_SUMS = {"add", "sub", "reduce_sum", "cumsum", "scatter-add"}
# Index normalization and integer powers compute values that overflow and that they then discard: (primitive, caller).
_DISCARDED_OPERATIONS = {("add", "rewriting_take"), ("add", "_scatter_impl"), ("mul", "power")}
_MASK_PRIMITIVES = {"convert_element_type", "broadcast_in_dim", "mul"}
_HASH_DTYPES = {"uint32", "uint64"}  # Hashes and random number generators wrap around intentionally in these.
_SCATTER_FUNCTIONS = {"scatter-add": jax.lax.scatter_add, "scatter-mul": jax.lax.scatter_mul}


def check_integer_overflow(label: str, function: TracedFunction, position: np.ndarray) -> None:
    """Raise an `InputError` that names `label` if integer arithmetic overflows at `position`."""
    candidates = _find_candidates(function.graph.equations)
    if not candidates:
        return
    literals = [atom.val for equation in candidates for atom in equation.invars if isinstance(atom, Literal)]
    integer_inputs = filter(_is_integer, [*function.captured, *function.data, *literals])
    max_magnitude = max((np.abs(np.asarray(array, float)).max(initial=0) for array in integer_inputs), default=0)
    if not any(_can_overflow(equation, max_magnitude) for equation in candidates):
        return
    program = compile_cached(_collect_overflows, (), function, position)
    for value, bit_count in np.asarray(program(function, position)):
        if value:
            raise InputError(
                f"In {label}, integer arithmetic overflows: {value:.3g} does not fit in {bit_count:.0f} bits, and JAX "
                "would silently wrap it around. Convert the integers to floats first, as in `x.astype(float)`."
            )


def _find_candidates(equations: list[JaxprEqn]) -> list[JaxprEqn]:
    """Return the equations of integer arithmetic, except products with a mask, whose elements are 0 or 1."""
    candidates = []
    masks: set[Var] = set()

    def is_mask(atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return bool(np.isin(atom.val, (0, 1)).all())
        return atom in masks or get_dtype(atom) == np.bool_

    for equation in equations:
        preserves_masks = equation.primitive.name in _MASK_PRIMITIVES and _is_integer(equation.outvars[0].aval)
        if preserves_masks and all(map(is_mask, equation.invars)):
            masks.update(equation.outvars)
        elif _is_integer_arithmetic(equation) and not (preserves_masks and any(map(is_mask, equation.invars))):
            candidates.append(equation)
    return candidates


def _is_integer(value: object) -> bool:
    """Whether an array, an abstract value or a Python scalar has an integer dtype."""
    return bool(jax.dtypes.issubdtype(getattr(value, "dtype", type(value)), np.integer))


def _is_integer_arithmetic(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if not (name in _PRODUCTS or name in _SUMS or name == "convert_element_type"):
        return False
    operand, result = equation.invars[0], equation.outvars[0]
    if not (_is_integer(operand.aval) and _is_integer(result.aval)):
        return False
    if {get_dtype(operand).name, get_dtype(result).name} & _HASH_DTYPES:
        return False
    return name != "convert_element_type" or not np.can_cast(get_dtype(operand), get_dtype(result))


def _can_overflow(equation: JaxprEqn, max_magnitude: float) -> bool:
    """Whether the equation needs checking, if no integer input of the function exceeds `max_magnitude`."""
    if equation.primitive.name in _PRODUCTS:
        return True
    term_count = max(MIN_TERM_COUNT, *(math.prod(get_shape(atom)) for atom in equation.invars))
    return bool(max_magnitude * term_count > np.iinfo(get_dtype(equation.outvars[0])).max)


def _collect_overflows(function: TracedFunction, position: jax.Array) -> jax.Array:
    """Return a row for each equation: the largest magnitude that overflowed or 0, and the dtype's bit count."""
    collected = collect_intermediates(function, position, partial(_compute_overflow, []))
    return jnp.array([rows.reshape(-1, 2).max(0, initial=0) for rows in collected]).reshape(-1, 2)


def _compute_overflow(power_bases: list[jax.Array], equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array | None:
    name = equation.primitive.name
    # A power with an array of integer exponents has no primitive. Its jaxpr begins with base == 0 and exponent != 0.
    if name in ("eq", "ne") and _is_integer(equation.invars[0].aval) and "power" in get_jax_callers(equation):
        if name == "eq":
            power_bases.append(operands[0])
            return None
        base, exponent = jnp.asarray(power_bases.pop()), jnp.asarray(operands[0])
        result = base**exponent
        approximation = base.astype(float) ** exponent.astype(float)
    elif _is_integer_arithmetic(equation) and not _is_discarded(equation):
        result = bind_equation(equation, *operands)[0]
        approximation = _evaluate_in_floats(equation, operands)
    else:
        return None
    bit_count = jnp.iinfo(result.dtype).bits
    # Wrapping around changes a value by a multiple of 2**bit_count, and rounding by far less.
    has_wrapped = jnp.abs(approximation - result.astype(float)) > 2.0 ** (bit_count - 1)
    return jnp.array([jnp.abs(approximation).max(where=has_wrapped, initial=0), bit_count])


def _is_discarded(equation: JaxprEqn) -> bool:
    return any((equation.primitive.name, caller) in _DISCARDED_OPERATIONS for caller in get_jax_callers(equation))


def _evaluate_in_floats(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    name = equation.primitive.name
    floats = [jnp.asarray(operand).astype(float) for operand in operands]
    if name == "convert_element_type":
        return floats[0]
    if name == "shift_left":
        return floats[0] * 2 ** floats[1]
    if name in _SCATTER_FUNCTIONS:
        return _SCATTER_FUNCTIONS[name](floats[0], operands[1], floats[2], equation.params["dimension_numbers"])
    cleared_dtypes = dict.fromkeys(equation.params.keys() & {"preferred_element_type", "out_dtype"})
    return bind_equation(equation.replace(params=equation.params | cleared_dtypes), *floats)[0]
