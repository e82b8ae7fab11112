"""The full conditionals of a discrete parameter: declared by the user, or derived from the log density's graph.

The constants are empirical.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.runtime.batching import map_in_batches
from srmc.runtime.dtypes import use_dtype
from srmc.targets.graph_coloring import color_graph
from srmc.targets.target import Target
from srmc.tracing.jaxprs import get_shape
from srmc.tracing.owners import NO_OWNER
from srmc.tracing.polynomial_degree import compute_degree
from srmc.tracing.separable import NotSeparableError, compute_terms
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.types import Array

MIN_DERIVED_VARIABLE_COUNT = 24  # With fewer discrete variables, updating them one at a time is as fast.
MAX_DEGREE = 2  # Of the log density. Up to this degree its Hessian is constant.
MAX_QUADRATIC_VARIABLE_COUNT = 2**14  # Finding which variables interact costs one gradient per variable.
HESSIAN_BATCH_SIZE = 256  # In columns.
MAX_HESSIAN_NONZERO_FRACTION = 0.25  # Of the elements of a batch. A denser graph has too many colors.
MIN_CHECK_COUNT = 12  # Random changes of the state, in `check_conditionals`.
CHECK_TOLERANCE_EXPONENT = 0.6  # The relative tolerance is this power of the machine epsilon.


class FullConditionals(NamedTuple):
    logits: TracedFunction  # Maps a flat position to an array (row, variable), like the one-hot array.
    block_indices: Array  # One per variable. The variables of a block are conditionally independent.
    edges: np.ndarray | None = None  # (edge, 2): the variables that interact, if that is known.


def build_declared_conditionals(
    target: Target, name: str, conditionals: Callable[..., ArrayLike], blocks: ArrayLike | None, edges: ArrayLike | None
) -> FullConditionals:
    """Trace and validate the arguments of `Gibbs`, for the parameter `name`."""
    support, shape = target.parameters.discrete[name], target.parameters.layout.shapes[name]
    declared = target.trace_user_function("conditionals", conditionals)
    expected_shape = shape if support.row_count == 1 else (*shape, support.level_count)
    actual_shape = get_shape(declared.graph.jaxpr.outvars[0])
    if actual_shape != expected_shape:
        raise InputError(f"conditionals must return shape {expected_shape} for {name}, got {actual_shape}.")
    blocks = np.zeros(shape, int) if blocks is None else np.asarray(blocks)
    if blocks.shape != shape or blocks.dtype.kind not in "iub":
        raise InputError(f"blocks must be integers of shape {shape}, got {blocks.dtype} of shape {blocks.shape}.")
    block_indices = np.unique(blocks.ravel(), return_inverse=True)[1].astype(np.int32)
    if edges is not None:
        edges = np.asarray(edges)
        if edges.shape[1:] != (2,) or edges.dtype.kind not in "iu" or np.any((edges < 0) | (edges >= blocks.size)):
            raise InputError(f"edges must be rows of two integers from 0 to {blocks.size - 1}, got {edges!r}.")

    def compute_logits(flat_position: jax.Array) -> jax.Array:
        return declared(flat_position).reshape(-1, support.row_count).T

    return FullConditionals(_trace_position_function(target, compute_logits), block_indices, edges)


def derive_terms(target: Target, name: str) -> FullConditionals | None:
    """If the variables of `name` are conditionally independent, return the log weights of their current values."""
    layout = target.parameters.flat_layout
    owners, (row_count, variable_count) = np.full(layout.size, NO_OWNER), layout.shapes[name]
    owners[layout.slices[name]] = np.tile(np.arange(variable_count), row_count)
    if variable_count == 1:
        return None
    try:
        terms = _trace_position_function(target, lambda flat: compute_terms(target.log_density, owners, flat)[None])
    except NotSeparableError:
        return None
    return FullConditionals(terms, np.zeros(variable_count, np.int32))


def derive_conditionals(target: Target, name: str) -> FullConditionals | None:
    """Return None unless the graph shows which variables of the parameter `name` can be drawn together."""
    layout, support = target.parameters.flat_layout, target.parameters.discrete[name]
    if layout.shapes[name][1] < MIN_DERIVED_VARIABLE_COUNT:
        return None
    if support.is_relaxed and (conditionals := _derive_from_gradient(target, name)):
        return conditionals
    if (terms := derive_terms(target, name)) is None:
        return None

    def compute_logits(flat_position: jax.Array) -> jax.Array:
        def evaluate_level(level: jax.Array) -> jax.Array:
            one_hot = support.to_one_hot(jnp.full(layout.shapes[name][1], level)).astype(flat_position.dtype)
            return terms.logits(flat_position.at[layout.slices[name]].set(one_hot.ravel()))[0]

        logits = jax.lax.map(evaluate_level, jnp.arange(support.level_count))
        # In a difference, +inf for one level would equal -inf for the other.
        return jnp.diff(jnp.where(logits == jnp.inf, jnp.nan, logits), axis=0) if support.row_count == 1 else logits

    return terms._replace(logits=_trace_position_function(target, compute_logits))


def _derive_from_gradient(target: Target, name: str) -> FullConditionals | None:
    """The log density must be linear in the parameter, or a sparse quadratic form in one that is binary and alone."""
    layout = target.parameters.flat_layout
    parameter_slice, (row_count, variable_count) = layout.slices[name], layout.shapes[name]

    def compute_gradient(flat_position: jax.Array) -> jax.Array:
        return jax.grad(target.log_density)(flat_position)[parameter_slice].reshape(row_count, variable_count)

    degree = compute_degree(target.log_density, parameter_slice)
    if degree <= 1:
        return FullConditionals(_trace_position_function(target, compute_gradient), np.zeros(variable_count, np.int32))
    if degree > MAX_DEGREE or variable_count != layout.size or variable_count > MAX_QUADRATIC_VARIABLE_COUNT:
        return None
    if (structure := _compute_hessian_structure(target, compute_gradient)) is None:
        return None
    diagonal, edges = structure

    def compute_logits(flat_position: jax.Array) -> jax.Array:
        return compute_gradient(flat_position) + diagonal.astype(flat_position.dtype) * (0.5 - flat_position)

    return FullConditionals(_trace_position_function(target, compute_logits), color_graph(variable_count, edges), edges)


def _compute_hessian_structure(
    target: Target, compute_gradient: Callable[[jax.Array], jax.Array]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the diagonal of a constant Hessian and the indices of its nonzeros, or None if dense or not finite."""

    def compute_column(unit_vector: jax.Array) -> jax.Array:
        # Unlike a difference of gradients, this gives exact zeros.
        return jax.jvp(compute_gradient, (jnp.zeros_like(unit_vector),), (unit_vector,))[1][0]

    traced = _trace_position_function(target, compute_column)
    size = len(target.initial_position)
    diagonal, edges = np.zeros(size), []
    for start in range(0, size, HESSIAN_BATCH_SIZE):
        stop = min(start + HESSIAN_BATCH_SIZE, size)
        unit_vectors = np.eye(stop - start, size, start, target.dtype)
        columns = map_in_batches(TracedFunction.__call__, traced, unit_vectors)
        diagonal[start:stop] = np.diagonal(columns, start)
        edges.append(np.argwhere(columns != 0) + np.array([start, 0]))
        if len(edges[-1]) > MAX_HESSIAN_NONZERO_FRACTION * columns.size or not np.isfinite(columns).all():
            return None
    return diagonal, np.concatenate(edges)


def check_conditionals(
    target: Target, name: str, conditionals: FullConditionals, flat_position: np.ndarray, rng: np.random.Generator
) -> None:
    """Raise `InputError` unless `conditionals` predict the changes of the log density along a random walk.

    The walk begins at `flat_position`. For each block in turn, it changes one variable and then the whole block.
    """
    layout, support = target.parameters.flat_layout, target.parameters.discrete[name]
    parameter_slice, shape = layout.slices[name], layout.shapes[name]
    block_count = int(conditionals.block_indices.max()) + 1
    relative_tolerance = np.finfo(target.dtype).eps ** CHECK_TOLERANCE_EXPONENT
    current = flat_position.astype(target.dtype)
    current_log_density = target.evaluate(flat_position[None])[0][0]
    for check_index in range(max(MIN_CHECK_COUNT, 2 * block_count)):
        changes_whole_block = check_index % 2 == 1
        variables = np.flatnonzero(conditionals.block_indices == check_index // 2 % block_count)
        if not changes_whole_block:
            variables = rng.choice(variables, 1)
        proposal = current.copy()
        current_one_hot = current[parameter_slice].reshape(shape)
        proposal_one_hot = proposal[parameter_slice].reshape(shape)  # A view, so assignments change `proposal`.
        proposal_one_hot[:, variables] = support.to_one_hot(rng.integers(support.level_count, size=len(variables)))
        if not changes_whole_block and support.row_count == 1:
            proposal_one_hot[:, variables] = 1 - current_one_hot[:, variables]

        logits = map_in_batches(TracedFunction.__call__, conditionals.logits, current[None])[0]
        with np.errstate(invalid="ignore"):
            terms = np.where(proposal_one_hot != current_one_hot, logits * (proposal_one_hot - current_one_hot), 0)
        predicted_change = terms.sum(dtype=float)
        proposal_log_density = target.evaluate(proposal[None])[0][0]
        if not (np.isfinite(proposal_log_density) or np.isfinite(predicted_change)):
            continue
        actual_change = proposal_log_density - current_log_density
        magnitude = 1 + abs(current_log_density) + np.abs(terms[np.isfinite(terms)]).sum()
        if not abs(actual_change - predicted_change) <= relative_tolerance * magnitude:
            cause = "are not independent within a block" if changes_whole_block else "disagree with the log density"
            raise InputError(
                f"The conditionals of {name} {cause}: changing {len(variables)} of its variables changed the log "
                f"density by {actual_change:.6g}, but they predict {predicted_change:.6g}. "
                "Fix `conditionals` or `blocks`."
            )
        current, current_log_density = proposal, proposal_log_density


def _trace_position_function(target: Target, function: Callable[[jax.Array], jax.Array]) -> TracedFunction:
    template = jax.ShapeDtypeStruct(target.initial_position.shape, target.dtype)
    with use_dtype(target.dtype):
        return trace_function(lambda _, flat_position: function(flat_position), [], template)
