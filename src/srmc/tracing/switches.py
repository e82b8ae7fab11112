"""Locate the surfaces at which a traced function switches between expressions: comparisons, `floor` and the like.

Each such operation has a margin, a continuous function of the position that changes sign where the operation switches.
Root finding on the margins locates even a narrow region that no draw has entered. The constants are empirical.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from srmc.runtime.batching import map_in_batches
from srmc.tracing.derivatives import compute_value_and_score
from srmc.tracing.interpreter import collect_intermediates
from srmc.tracing.jaxprs import get_dtype
from srmc.tracing.traced_function import TracedFunction

MAX_MARGINS_PER_OPERATION = 512  # A larger array of margins is subsampled.
MAX_SELECTED_MARGIN_COUNT = 32  # Margins whose root is searched for.
# The next three are in multiples of the distance from the mean to the draw with the smallest margin.
MAX_EXTRAPOLATION = 4.0
MAX_RELEVANT_EXTRAPOLATION = 1.6  # For 256 draws of a normal distribution, about 4.5 standard deviations.
INITIAL_SECANT_STEP = 1e-3
MAX_STANDARDIZED_MARGIN = 3 * MAX_EXTRAPOLATION  # In standard deviations of the margin over the draws.
MAX_SECANT_STEP_COUNT, MAX_NEWTON_STEP_COUNT = 14, 28
ROOT_OVERSHOOT = 1.05  # A factor on each step, so that the iterates bracket the root.
# Each round divides a bracket into this many sections. It ends near 1e-8 sd, since one that is wider than a spike would
# have both ends outside the spike.
SECTION_COUNT, SECTIONING_ROUND_COUNT = 4, 10

_COMPARISONS = {"lt", "le", "gt", "ge", "lt_to", "le_to"}
# The fractional part at which each rounding primitive is discontinuous.
_ROUNDING_OFFSETS = {"floor": 0.0, "ceil": 0.0, "convert_element_type": 0.0, "round": 0.5}
_SWITCH_PRIMITIVES = {*_COMPARISONS, *_ROUNDING_OFFSETS, "sign", "rem", "argmax", "argmin"}


class Crossings(NamedTuple):
    """Pairs of nearby flat positions, one on each side of a switch. `inner` is on the side of a draw."""

    inner: np.ndarray
    outer: np.ndarray
    extrapolation: np.ndarray  # Above 1, the switch is further from the mean than any of the draws.
    columns: np.ndarray  # The index of each pair's margin.


@np.errstate(all="ignore")
def find_crossings(function: TracedFunction, draws: np.ndarray, is_continuous: np.ndarray) -> Crossings | None:
    """Search for the root of each margin from the draw where it is smallest, in the coordinates `is_continuous`."""
    if not any(map(_is_switch, function.graph.equations)):
        return None
    margins, operation_indices = np.moveaxis(map_in_batches(_compute_margins, function, draws), 1, 0)
    columns = _select_margins(margins, operation_indices[0])
    if not len(columns):
        return None
    nearest_indices = np.nan_to_num(np.abs(margins[:, columns]), nan=np.inf).argmin(0)
    origins, origin_margins = draws[nearest_indices].astype(float), margins[nearest_indices, columns]
    center = draws.mean(0, dtype=float)
    finder = _RootFinder(function, draws.dtype, columns, np.sign(origin_margins))
    directions = (origins - center) * is_continuous
    inner, outer, has_crossed, is_nonmonotonic = finder.run_secant_method(origins, directions, np.abs(origin_margins))
    if len(rows := np.flatnonzero(is_nonmonotonic & ~has_crossed)):
        variances = is_continuous * draws.var(0, dtype=float)
        inner[rows], outer[rows], has_crossed[rows] = finder.run_newton_method(rows, origins[rows], variances)
    if not len(rows := np.flatnonzero(has_crossed)):
        return None
    inner, outer = finder.narrow_brackets(rows, inner[rows], outer[rows])
    sd = np.where(is_continuous & (draws.std(0) > 0), draws.std(0), np.inf)
    root_distances = np.linalg.norm((outer - center) / sd, axis=1)
    origin_distances = np.linalg.norm((origins[rows] - center) / sd, axis=1)
    return Crossings(inner, outer, root_distances / origin_distances, columns[rows])


def compute_margin_gradients(
    function: TracedFunction, positions: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, at each of `positions`, the margin with the corresponding index in `columns`, and its gradient."""
    inputs = np.c_[positions, columns].astype(positions.dtype)
    outputs = map_in_batches(_compute_margin_gradient, function, inputs).astype(float)
    return outputs[:, 0], outputs[:, 1:]


def _compute_margin_gradient(function: TracedFunction, row: jax.Array) -> jax.Array:
    """`row` is a flat position followed by the index of a margin."""

    def compute_margin(flat_position: jax.Array) -> jax.Array:
        return _compute_margins(function, flat_position)[0, row[-1].astype(int)]

    return jnp.append(*compute_value_and_score(compute_margin, row[:-1]))


class _RootFinder(NamedTuple):
    """Each row is one margin, with the sign that makes it positive at the origin of its search."""

    function: TracedFunction
    dtype: np.dtype
    columns: np.ndarray
    signs: np.ndarray

    def evaluate_margins(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        margins = map_in_batches(_compute_margins, self.function, positions.astype(self.dtype))[:, 0]
        return margins[np.arange(len(rows)), self.columns[rows]] * self.signs[rows]

    def run_secant_method(
        self, origins: np.ndarray, directions: np.ndarray, inner_margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the last two iterates on each line, whether they bracket a root, and whether the margin increased."""
        rows = np.arange(len(origins))
        inner, outer = np.zeros(len(origins)), np.full(len(origins), INITIAL_SECANT_STEP)
        has_crossed, is_nonmonotonic = np.zeros((2, len(origins)), bool)
        for step_index in range(MAX_SECANT_STEP_COUNT):
            margins = self.evaluate_margins(rows, origins[rows] + outer[rows, None] * directions[rows])
            has_crossed[rows] = margins <= 0
            is_nonmonotonic[rows] |= (margins > inner_margins[rows]) & (step_index > 0)
            steps = ROOT_OVERSHOOT * margins * (outer - inner)[rows] / (inner_margins[rows] - margins)
            should_continue = (margins > 0) & (np.abs(outer[rows] + steps + 1) < MAX_EXTRAPOLATION)
            rows = rows[should_continue]
            if not len(rows):
                break
            inner[rows], inner_margins[rows] = outer[rows], margins[should_continue]
            outer[rows] += steps[should_continue]
        inner_positions = origins + inner[:, None] * directions
        outer_positions = origins + outer[:, None] * directions
        return inner_positions, outer_positions, has_crossed, is_nonmonotonic

    def run_newton_method(
        self, rows: np.ndarray, origins: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find a small region that the secant line misses. It compiles a gradient, so the secant method runs first."""
        inner, outer, has_crossed = origins, origins, np.zeros(len(rows), bool)
        for _ in range(MAX_NEWTON_STEP_COUNT):
            margins, gradients = compute_margin_gradients(self.function, outer.astype(self.dtype), self.columns[rows])
            has_crossed = margins * self.signs[rows] <= 0
            if has_crossed.all():
                break
            step_sizes = margins / (gradients**2 @ variances)
            steps = np.nan_to_num(-ROOT_OVERSHOOT * variances * gradients * step_sizes[:, None])
            inner, outer = np.where(has_crossed[:, None], [inner, outer], [outer, outer + steps])
        return inner, outer, has_crossed

    def narrow_brackets(self, rows: np.ndarray, inner: np.ndarray, outer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bracket_indices = np.arange(len(rows))
        for _ in range(SECTIONING_ROUND_COUNT):
            grid = np.linspace(inner, outer, SECTION_COUNT + 1, axis=1)
            margins = self.evaluate_margins(np.repeat(rows, SECTION_COUNT - 1), np.concatenate(grid[:, 1:-1]))
            has_crossed = np.c_[margins.reshape(len(rows), -1) <= 0, np.ones(len(rows))]
            sections = has_crossed.argmax(1)
            inner, outer = grid[bracket_indices, sections], grid[bracket_indices, sections + 1]
        return inner, outer


def _select_margins(margins: np.ndarray, operation_indices: np.ndarray) -> np.ndarray:
    """Return the indices of the margins nearest to zero in standard deviations, round-robin over the operations."""
    distances = np.nan_to_num(np.abs(margins).min(0) / margins.std(0), nan=np.inf, posinf=np.inf)
    order = np.lexsort((distances, operation_indices))
    order = order[distances[order] < MAX_STANDARDIZED_MARGIN]
    ranks = np.arange(len(order)) - np.searchsorted(operation_indices[order], operation_indices[order])
    return order[np.argsort(ranks, kind="stable")[:MAX_SELECTED_MARGIN_COUNT]]


def _is_switch(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name not in _SWITCH_PRIMITIVES or not jnp.issubdtype(get_dtype(equation.invars[0]), jnp.floating):
        return False
    return name != "convert_element_type" or not jnp.issubdtype(get_dtype(equation.outvars[0]), jnp.floating)


def _compute_equation_margins(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array | None:
    if not _is_switch(equation):
        return None
    name, operand = equation.primitive.name, jnp.asarray(operands[0])
    if name in _COMPARISONS:
        return operand - operands[1]
    if name == "sign":
        return operand
    if name in ("argmax", "argmin"):
        # The gap between the two largest elements never changes sign, so subtract the maximum of the other elements.
        elements = jnp.moveaxis(operand if name == "argmax" else -operand, equation.params["axes"][0], -1)
        top_two = jax.lax.top_k(elements, min(2, elements.shape[-1]))[0]
        return elements - jnp.where(elements == top_two[..., :1], top_two[..., -1:], top_two[..., :1])
    value = operand / operands[1] if name == "rem" else operand - _ROUNDING_OFFSETS[name]
    return value - jnp.round(value)


def _compute_margins(function: TracedFunction, flat_position: jax.Array) -> jax.Array:
    """Return two rows: the margins, and the index of the operation that each belongs to."""
    dtype = flat_position.dtype
    arrays = [array.ravel() for array in collect_intermediates(function, flat_position, _compute_equation_margins)]
    arrays = [array[:: len(array) // MAX_MARGINS_PER_OPERATION + 1] for array in arrays]
    indexed = [jnp.stack([array, jnp.full_like(array, index)]).astype(dtype) for index, array in enumerate(arrays)]
    return jnp.concatenate([jnp.zeros((2, 0), dtype), *indexed], 1)
