"""Detect an out-of-bounds index, which JAX would silently clamp or drop.

JAX's `checkify` is unsuitable: it also reports the indices that library code puts out of bounds intentionally.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from srmc.errors import InputError
from srmc.runtime.compilation import compile_cached
from srmc.tracing.call_sites import get_jax_callers, get_keyword_names
from srmc.tracing.interpreter import collect_intermediates
from srmc.tracing.jaxprs import get_dtype
from srmc.tracing.overflow_check import check_integer_overflow
from srmc.tracing.traced_function import TracedFunction

_SEGMENT_SUM_FUNCTIONS = {"segment_sum", "bincount"}  # Both are documented to drop an out-of-bounds index.
# An index range is a row of (equation index, minimum index, maximum index, axis size).
_RANGE_COLUMN_COUNT, _MIN_INDEX_COLUMN, _AXIS_SIZE_COLUMN = 4, 1, 3


def check_indices(label: str, function: TracedFunction, position: np.ndarray) -> None:
    """Raise `InputError` if, at `position`, an index is out of bounds or integer arithmetic overflows.

    `label` names the function in the message.
    """
    check_integer_overflow(label, function, position)
    equations = function.graph.equations
    if not any(map(_is_unchecked_indexing, equations)):
        return
    program = compile_cached(_collect_index_ranges, (), function, position)
    index_ranges, has_nan_result = program(function, position)
    for equation_index, min_index, max_index, axis_size in np.asarray(index_ranges):
        if not axis_size or (min_index >= 0 and max_index < axis_size):
            continue
        if _is_intentional(equations[equation_index], min_index, max_index, axis_size, bool(has_nan_result)):
            continue
        index = min_index - axis_size if min_index < 0 else max_index  # JAX has added the size to a negative index.
        raise InputError(
            f"In {label}, index {index} is out of bounds for an axis of size {axis_size}, and JAX would silently "
            "clamp or drop it. Indices count from 0: if group labels start at 1, subtract 1. If it is intentional, "
            'pass the keyword `mode`, as in `x.at[i].get(mode="clip")` or `x.at[i].add(y, mode="drop")`.'
        )


def _is_unchecked_indexing(equation: JaxprEqn) -> bool:
    """Whether the equation is what `x[i]`, `jnp.take` or a segment sum of floats gives with the default mode."""
    name, mode = equation.primitive.name, equation.params.get("mode")
    if name == "gather":
        return mode == GatherScatterMode.PROMISE_IN_BOUNDS or _fills_with_nan(equation)
    if name == "scatter-add":
        return mode != GatherScatterMode.CLIP and get_dtype(equation.invars[0]).kind == "f"
    return name == "dynamic_slice"


def _fills_with_nan(equation: JaxprEqn) -> bool:
    fill_value = equation.params.get("fill_value")
    return bool(equation.params.get("mode") == GatherScatterMode.FILL_OR_DROP and fill_value != fill_value)


def _is_intentional(equation: JaxprEqn, min_index: int, max_index: int, axis_size: int, has_nan_result: bool) -> bool:
    """Whether the caller requested JAX's handling of the out-of-bounds indices from `min_index` to `max_index`."""
    if equation.params.get("mode") == GatherScatterMode.PROMISE_IN_BOUNDS:
        return False
    if "mode" in get_keyword_names(equation):
        return True
    if _fills_with_nan(equation):
        return not has_nan_result
    if equation.primitive.name != "scatter-add":
        return False
    callers = get_jax_callers(equation)
    if _SEGMENT_SUM_FUNCTIONS.intersection(callers):
        is_one_based = min_index > 0 and max_index == axis_size
        return not is_one_based
    return any(caller.startswith("histogram") for caller in callers)


def _collect_index_ranges(function: TracedFunction, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return an index range for each indexed axis of each equation, and whether the result has a NaN."""
    equations = function.graph.equations
    equation_indices = {id(equation): index for index, equation in enumerate(equations)}
    collected = collect_intermediates(function, position, partial(_compute_index_ranges, equation_indices))
    merged = [_merge_iterations(ranges.reshape(-1, *ranges.shape[-2:])) for ranges in collected if ranges.size]
    has_nan_result = any(map(_fills_with_nan, equations)) and jnp.isnan(function(position)).any()
    return jnp.concatenate([jnp.zeros((0, _RANGE_COLUMN_COUNT), int), *merged]), jnp.asarray(has_nan_result)


def _merge_iterations(index_ranges: jax.Array) -> jax.Array:
    """Reduce over the first axis. An iteration that skipped the equation has a row of zeros."""
    is_executed = index_ranges[..., _AXIS_SIZE_COLUMN] > 0
    max_integer = jnp.iinfo(index_ranges.dtype).max
    min_indices = index_ranges[..., _MIN_INDEX_COLUMN].min(0, where=is_executed, initial=max_integer)
    return index_ranges.max(0).at[:, _MIN_INDEX_COLUMN].set(min_indices)


def _compute_index_ranges(
    equation_indices: dict[int, int], equation: JaxprEqn, operands: list[jax.Array]
) -> jax.Array | None:
    if not _is_unchecked_indexing(equation):
        return None
    shape = jnp.shape(operands[0])
    if equation.primitive.name == "dynamic_slice":
        axes, indices_per_axis = range(len(shape)), operands[1:]
    else:
        dimensions = equation.params["dimension_numbers"]
        is_gather = equation.primitive.name == "gather"
        axes = dimensions.start_index_map if is_gather else dimensions.scatter_dims_to_operand_dims
        indices_per_axis = [operands[1][..., column] for column in range(len(axes))]
    index_ranges = [
        [equation_indices[id(equation)], jnp.min(indices), jnp.max(indices), shape[axis]]
        for axis, indices in zip(axes, indices_per_axis, strict=True)
        if shape[axis] and jnp.size(indices)
    ]
    return jnp.array(index_ranges, int).reshape(-1, _RANGE_COLUMN_COUNT)
