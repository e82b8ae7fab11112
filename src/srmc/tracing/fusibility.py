"""The equations that XLA can compile into a larger kernel on a CPU, where its runtime library is not available."""

import math

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from srmc.tracing.jaxprs import get_dtype, get_shape, iterate_nested_jaxprs

MAX_FUSED_SIZE = 2**14  # Elements of an array. Empirical: a larger operation is worth a kernel and threads of its own.
MAX_COPIED_SIZE, MAX_COPIED_RATIO = 64, 8  # Of an array whose copy is negligible, and of one to its update.
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_ARITHMETIC = """abs add add_any and atan2 bitcast_convert_type ceil clamp convert_element_type cos digamma div eq erf
    erf_inv erfc exp expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min mul mulhi ne neg
    not or pow rem round rsqrt select_n shift_left shift_right_logical sign sin sqrt square sub tan tanh xor"""
_INDEXING = """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather iota pad reshape rev slice
    split squeeze stack stop_gradient transpose unstack"""
_REDUCTIONS = "argmax argmin cumsum dot_general reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_RANDOM = "random_bits random_fold_in random_seed random_split random_unwrap random_wrap"
ELEMENTWISE = {*_ARITHMETIC.split()}
PRIMITIVES = {*CALLS, *ELEMENTWISE, "cond", "scan", "while", *" ".join([_INDEXING, _REDUCTIONS, _RANDOM]).split()}


def updates_in_place(equation: JaxprEqn) -> bool:
    """Whether it writes a small part of an array. A loop copies all of that unless the write has its own kernel."""
    if equation.primitive.name in CALLS:
        return any(map(updates_in_place, next(iterate_nested_jaxprs(equation)).eqns))
    if equation.primitive.name != "dynamic_update_slice":
        return False
    size, update_size = (math.prod(get_shape(atom)) for atom in equation.invars[:2])
    return size > max(MAX_COPIED_SIZE, MAX_COPIED_RATIO * update_size)


def is_fusible(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in PRIMITIVES or equation.effects:
        return False
    if nested := list(iterate_nested_jaxprs(equation)):
        return all(is_fusible(each) for jaxpr in nested for each in jaxpr.eqns)
    atoms = [*equation.invars, *equation.outvars]
    if equation.primitive.name == "dot_general":  # A product of two matrices, or a complex one, calls Eigen.
        has_vector = any(len(get_shape(atom)) == 1 for atom in equation.invars)
        if not (has_vector and all(get_dtype(atom) in (jnp.float32, jnp.float64) for atom in atoms)):
            return False
    return all(math.prod(get_shape(atom)) <= MAX_FUSED_SIZE for atom in atoms)
