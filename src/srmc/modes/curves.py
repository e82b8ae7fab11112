"""Missed mass by quadrature along lines and rays through the draws. The constants are empirical."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from srmc.modes.regions import BULK_RADIUS, MIN_MASS_RATIO, NEGLIGIBLE_LOG_MASS, Draws, Region, get_mass
from srmc.modes.search import ModeSearch, Probes

AXIS_COUNT, CURVES_PER_DIRECTION = 3, 5
ONE_SD_QUANTILES = [0.1587, 0.5, 0.8413]  # The standard normal distribution function at -1, 0 and 1.
# The initial grids, in sds on each side of their center. The last spike offset is the half-width of the widest spike.
CURVE_OFFSETS = np.geomspace(0.15, 30, 12)
ANCHOR_OFFSETS = np.geomspace(0.05, 3, 5)
SPIKE_OFFSETS = np.geomspace(1e-8, 0.1, 32)
MIN_SPIKE_CURVATURE, MAX_SLAB_GRADIENT = 100.0, 6.0  # Whitened. Both are about 1 for a normal.
MIN_LEVERAGE = 6.0  # As a multiple of the outermost draw's. The allowance for unseen mass covers a tail with less.
MAX_REFINEMENT_COUNT, MAX_CELLS_PER_REFINEMENT = 10, 4
MIN_HIDDEN_PEAK_HEIGHT = 0.5  # In log density, above both ends of a cell.
SUBDIVISION_FRACTIONS = np.array([0.25, 0.5, 0.75])  # Of a cell's width.
RAY_EXTENSION_FACTORS, LINE_EXTENSION_FACTORS = np.array([1.5]), np.array([1.5, 2.2])  # Of the outermost offset.
MIN_LOG_DENSITY_DIFFERENCE = 1e-9  # Added to that of a cell's ends, against division by zero.
MIN_MODE_PROMINENCE = 1  # In log density, above the minimum between a region and the draws.
MAX_REGION_POINT_COUNT = 16


class _Profile(NamedTuple):
    """The log density of a curve's coordinate, and its derivative, on a grid."""

    offsets: np.ndarray
    log_densities: np.ndarray
    derivatives: np.ndarray

    def merge(self, other: "_Profile") -> "_Profile":
        rows = np.concatenate([self, other], axis=1)
        return _Profile(*rows[:, np.argsort(rows[0])])


@dataclass(frozen=True)
class Curves:
    """Parallel lines, or rays from the origin if `direction` is None. An offset along one adds to its coordinate."""

    coordinates: np.ndarray  # Of each draw: its projection on `direction`, or its log radius.
    direction: np.ndarray | None = None
    anchor: float | None = None  # A coordinate that needs a fine grid.

    def compute_points(self, start: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return start * np.exp(offsets[:, None]) if self.direction is None else start + offsets[:, None] * self.direction

    def evaluate(self, search: ModeSearch, start: np.ndarray, offsets: np.ndarray) -> _Profile:
        points = self.compute_points(start, offsets)
        log_densities, scores = search.evaluate(points)
        if self.direction is not None:
            return _Profile(offsets, log_densities.astype(float), scores @ self.direction)
        dimension = len(start)  # The Jacobian of the log radius is radius**dimension.
        return _Profile(offsets, log_densities + dimension * offsets, np.sum(scores * points, 1) + dimension)


def build_curves_to_point(search: ModeSearch, draws: Draws, point: np.ndarray) -> list[Curves]:
    """Return lines toward `point`, and toward its large coordinates only, as an optimizer leaves noise in the rest."""
    linear_map = search.preconditioner.linear_map
    row_norms = linear_map.compute_row_norms()
    displacement = linear_map.apply(point) / row_norms
    is_large = np.abs(displacement) > BULK_RADIUS / 2
    sparse_point = linear_map.apply(displacement * is_large * row_norms, invert=True)
    ends = [point]
    if is_large.any() and np.linalg.norm(point - sparse_point) > 1:
        ends.append(sparse_point)
    return [
        Curves(draws.position @ end / length, end / length, length)
        for end in ends
        if (length := float(np.linalg.norm(end)))
    ]


def build_axis_curves(search: ModeSearch, draws: Draws, probes: Probes) -> list[Curves]:
    """Return lines along the parameters for which the probes' scores imply the lowest precision."""
    linear_map = search.preconditioner.linear_map
    row_norms = linear_map.compute_row_norms()
    displacements = linear_map.apply(probes.position) / row_norms
    # Subtracting a normal's score removes the contribution of correlated parameters.
    excess_precisions = -linear_map.apply(probes.score + probes.position, invert=True) * row_norms / displacements
    excess_precisions[(np.abs(displacements) < BULK_RADIUS) | ~np.isfinite(probes.log_density)[:, None]] = np.inf
    families = []
    for axis in np.argsort(excess_precisions.min(0))[:AXIS_COUNT]:
        unit = (np.arange(search.dimension) == axis).astype(float)
        anchor = displacements[excess_precisions[:, axis].argmin(), axis]
        coordinates = draws.position @ linear_map.apply(unit) / row_norms[axis]
        families.append(Curves(coordinates, linear_map.apply(unit, invert=True) * row_norms[axis], anchor))
    return families


def find_stiff_direction(search: ModeSearch, point: np.ndarray) -> np.ndarray:
    """Return one step of power iteration on the Hessian, or zeros if the curvature is too low for a spike."""
    step = np.finfo(search.target.dtype).eps ** 0.5 * search.rng.normal(size=search.dimension)
    _, scores = search.evaluate(np.array([point, point + step]))
    score_change = scores[1] - scores[0]
    return score_change * (np.linalg.norm(score_change) > MIN_SPIKE_CURVATURE * np.abs(step).max())


def estimate_curve_mass(search: ModeSearch, draws: Draws, curves: Curves) -> Region | None:
    """Return the missed mass beyond `BULK_RADIUS`, as the median over the curves through several central draws."""
    ordered = np.sort(curves.coordinates)  # `np.quantile` takes ten times as long.
    low, median, high = ordered[np.multiply(ONE_SD_QUANTILES, len(ordered)).astype(int)]
    sd = (high - low) / 2
    if not 0 < sd < np.inf:
        return None
    max_z_score = np.abs(curves.coordinates - median).max() / sd
    min_leverage = MIN_LEVERAGE * max_z_score**2 / len(draws.position)
    grid = sd * _mirror_offsets(CURVE_OFFSETS)
    if curves.anchor is not None:
        grid = np.r_[grid, curves.anchor - median + sd * _mirror_offsets(ANCHOR_OFFSETS)]
    elif curves.direction is None:
        grid = grid.clip(-np.inf, math.log(CURVE_OFFSETS[-1]))

    regions: list[Region | None] = []
    central_indices = np.flatnonzero((curves.coordinates >= low) & (curves.coordinates <= high))
    for index in search.rng.choice(central_indices, CURVES_PER_DIRECTION):
        start = curves.compute_points(draws.position[index], np.array([median - curves.coordinates[index]]))[0]
        discrete_part = draws.get_discrete_parts(np.array([index]))[0]
        profile = _refine_grid(search.with_discrete_part(discrete_part), curves, start, grid)
        distances = np.abs(profile.offsets)
        is_outer = np.minimum(distances[1:], distances[:-1]) > BULK_RADIUS * sd
        regions.append(_compare_with_draws(curves, start, median, profile, is_outer))
        if regions[0] is None or (not regions[0].is_mode and _compute_leverage(regions[0]) < min_leverage):
            return None
    return sorted(regions, key=get_mass)[len(regions) // 2]


def estimate_spike_mass(search: ModeSearch, curves: Curves, point: np.ndarray) -> Region | None:
    """Return the mass of a narrow peak at `point`, the anchor of `curves`, if a wide slab surrounds that peak."""
    assert curves.anchor is not None
    sd = curves.coordinates.std()
    half_width = sd * SPIKE_OFFSETS[-1]
    edges = curves.evaluate(search, point, half_width * np.array([-1, 1]))
    if not (np.isfinite(edges.log_densities).all() and np.abs(edges.derivatives).max() * sd < MAX_SLAB_GRADIENT):
        return None
    profile = _refine_grid(search, curves, point, sd * _mirror_offsets(np.r_[SPIKE_OFFSETS, CURVE_OFFSETS]))
    is_in_spike = profile.log_densities > edges.log_densities.max() + math.log(MIN_MASS_RATIO)
    is_in_spike &= np.abs(profile.offsets) < half_width
    region = _compare_with_draws(curves, point, curves.anchor, profile, is_in_spike[1:] | is_in_spike[:-1])
    if region is None:
        return None
    origin = curves.compute_points(point, np.array([curves.coordinates.mean() - curves.anchor]))
    return region._replace(origins=np.broadcast_to(origin, region.points.shape), is_mode=True)


def integrate_cells(offsets: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """Return the fraction of the mass in each cell of a grid, for a log-linear interpolation."""
    maxima = np.maximum(log_densities[1:], log_densities[:-1]) - log_densities.max()
    differences = np.abs(np.diff(log_densities)) + MIN_LOG_DENSITY_DIFFERENCE
    masses = np.nan_to_num(np.diff(offsets) * np.exp(maxima) * -np.expm1(-differences) / differences)
    return masses / masses.sum()


def _compute_leverage(region: Region) -> float:
    """Approximate the largest relative change that the region makes to the variance of a coordinate."""
    return region.mass * float(region.weights @ np.square(region.points - region.origins).max(1))


def _mirror_offsets(offsets: np.ndarray) -> np.ndarray:
    return np.r_[-offsets, 0, offsets]


def _refine_grid(search: ModeSearch, curves: Curves, start: np.ndarray, grid: np.ndarray) -> _Profile:
    """Evaluate a curve, subdivide cells that may contain a peak, and extend ends that have mass or increase outward."""
    profile = curves.evaluate(search, start, np.unique(grid))
    extension_factors = RAY_EXTENSION_FACTORS if curves.direction is None else LINE_EXTENSION_FACTORS
    for _ in range(MAX_REFINEMENT_COUNT):
        offsets, log_densities, derivatives = profile
        widths = np.diff(offsets)
        min_log_density = log_densities.max() + NEGLIGIBLE_LOG_MASS
        left, right = log_densities[:-1], log_densities[1:]
        # A concave log density is below its tangent at each end of a cell.
        upper_bounds = np.minimum(left + derivatives[:-1] * widths, right - derivatives[1:] * widths)
        may_contain_peak = (derivatives[:-1] > 0) & (derivatives[1:] < 0)
        may_contain_peak &= upper_bounds > np.maximum(left, right) + MIN_HIDDEN_PEAK_HEIGHT
        cells = np.flatnonzero(may_contain_peak & (upper_bounds > min_log_density))[:MAX_CELLS_PER_REFINEMENT]
        inner_offsets = offsets[cells, None] + widths[cells, None] * SUBDIVISION_FRACTIONS
        ends = [0, -1]
        needs_extension = (log_densities[ends] > min_log_density) | (derivatives[ends] * offsets[ends] > 0)
        outer_offsets = offsets[ends][needs_extension, None] * extension_factors
        new_offsets = np.r_[inner_offsets.ravel(), outer_offsets.ravel()]
        if not len(new_offsets):
            break
        profile = profile.merge(curves.evaluate(search, start, new_offsets))
    return profile


def _compare_with_draws(
    curves: Curves, start: np.ndarray, start_coordinate: float, profile: _Profile, is_eligible: np.ndarray
) -> Region | None:
    """Return the mass of the eligible cells of a curve that contain too few draws."""
    offsets, log_densities, _ = profile
    masses = integrate_cells(offsets, log_densities)
    draw_fractions = np.histogram(curves.coordinates, start_coordinate + offsets)[0] / len(curves.coordinates)
    missed = np.where(is_eligible & (masses > MIN_MASS_RATIO * draw_fractions), masses - draw_fractions, 0)
    cells = np.argsort(-missed)[: min(MAX_REGION_POINT_COUNT, np.sum(missed > math.exp(NEGLIGIBLE_LOG_MASS)))]
    if not len(cells):
        return None
    # A cell's mass lies within about one e-folding length of its higher end.
    fractions = 1 / np.maximum(2, np.abs(np.diff(log_densities)[cells]))
    fractions = np.where(log_densities[cells] > log_densities[cells + 1], fractions, 1 - fractions)
    points = curves.compute_points(start, offsets[cells] + fractions * np.diff(offsets)[cells])
    peak_index = max(cells[0], cells[0] + 1, key=log_densities.__getitem__)
    is_before_peak = (offsets * offsets[peak_index] >= 0) & (np.abs(offsets) <= abs(offsets[peak_index]))
    return Region(
        float(missed.sum()),
        points,
        np.broadcast_to(start, points.shape),
        missed[cells] / missed[cells].sum(),
        curves.compute_points(start, offsets[[peak_index]])[0],
        bool(log_densities[peak_index] > log_densities[is_before_peak].min() + MIN_MODE_PROMINENCE),
    )
