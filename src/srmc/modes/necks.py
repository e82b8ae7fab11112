"""The mass in a funnel's neck, from Laplace approximations at fixed values of its scale parameter.

An approximate learned map can keep the chains out of a neck and yet let them mix well, which no other check shows. The
constants are empirical.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from srmc.modes.curves import integrate_cells
from srmc.modes.mixture import LaplaceApproximation
from srmc.modes.regions import MIN_MASS_RATIO, Draws, Region, get_mass
from srmc.modes.search import ModeSearch
from srmc.transforms.preconditioner import DenseMap, Preconditioner

# Of the scale parameter. The profile is normalized by the draws between the two, and predicts the mass beyond them.
INNER_TAIL_PROBABILITY, OUTER_TAIL_PROBABILITY = 0.08, 0.002
GRID = np.array([0, 1, 2, 3, 5, 7, 11, 17])  # From the inner quantile, in its distances to the outer one.
MIN_LOG_DENSITY_RATIO = -7.0  # To the profile's maximum, at which it ends.
PROFILE_COUNT, MIN_PROFILE_COUNT = 4, 2  # One fails if its first slice has no maximum near its draw.
MAX_OPTIMIZER_STEPS, POINTS_PER_CELL = 40, 8


@dataclass(frozen=True, kw_only=True)
class _SliceSearch(ModeSearch):
    """A search over the coordinates `free`. The others keep their values in `flat_position`."""

    flat_position: np.ndarray
    free: np.ndarray

    def get_flat_positions(self, z: np.ndarray) -> np.ndarray:
        positions = np.tile(self.flat_position, (len(z), 1))
        positions[:, self.free] = self.preconditioner.unwhiten(z)
        return positions

    def evaluate_unwhitened(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_densities, scores = super().evaluate_unwhitened(z)
        return log_densities, scores[:, self.free]


def estimate_neck_mass(search: ModeSearch, draws: Draws, axis: int, fixed_axes: np.ndarray) -> Region | None:
    """Return the least mass that the profiles through several draws predict beyond the draws of `axis`.

    `fixed_axes` are the other scale parameters, whose own necks would have no maximum.
    """
    values = search.preconditioner.unwhiten(draws.position)[:, axis]
    sizes = np.log(np.square(search.preconditioner.unwhiten_score(draws.score) * search.preconditioner.scale).sum(1))
    sign = np.sign(np.mean((values - values.mean()) * sizes))  # The scores grow toward a neck.
    inner, outer = sign * np.quantile(sign * values, [1 - INNER_TAIL_PROBABILITY, 1 - OUTER_TAIL_PROBABILITY])
    indices, free = np.flatnonzero((values - inner) * (values - outer) < 0), np.ones(search.dimension, bool)
    free[axis] = free[fixed_axes] = False
    if not (len(indices) and free.any()):
        return None
    regions = []
    for index in search.rng.choice(indices, PROFILE_COUNT):
        chosen = search.with_discrete_part(draws.get_discrete_parts(np.array([index]))[0])
        start = chosen.get_flat_positions(draws.position[[index]])[0]
        if slices := list(_fit_slices(chosen, start, axis, inner + (outer - inner) * GRID, np.flatnonzero(free))):
            regions.append(_compare_with_draws(search, draws, slices))
            if regions[-1] is None:
                return None
    return min(regions, key=get_mass) if len(regions) >= MIN_PROFILE_COUNT else None


def _fit_slices(
    search: ModeSearch, start: np.ndarray, axis: int, values: np.ndarray, free: np.ndarray
) -> Iterator[tuple[_SliceSearch, LaplaceApproximation]]:
    """Yield an approximation at each of `values`, with a search that it whitens, until one fails or is negligible."""
    preconditioner = Preconditioner.from_diagonal(start[free], search.preconditioner.compute_marginal_sds()[free])
    max_log_mass = -np.inf
    for value in values:
        position = np.where(np.arange(len(start)) == axis, value, start)
        sliced = _SliceSearch(search.target, preconditioner, search.rng, flat_position=position, free=free)
        if not (modes := sliced.find_modes(np.zeros((1, len(free))), [], MAX_OPTIMIZER_STEPS, 1)):
            return
        center, root, inverse_root, _, log_mass = map(np.asarray, modes[0])
        preconditioner = Preconditioner(center, np.ones(len(free)), DenseMap(root, inverse_root))
        yield replace(sliced, preconditioner=preconditioner), modes[0]
        if log_mass < (max_log_mass := max(max_log_mass, float(log_mass))) + MIN_LOG_DENSITY_RATIO:
            return


def _compare_with_draws(
    search: ModeSearch, draws: Draws, slices: list[tuple[_SliceSearch, LaplaceApproximation]]
) -> Region | None:
    if len(slices) <= 2:  # The first cell is the one between the two quantiles.
        return None
    masses = integrate_cells(GRID[: len(slices)], np.array([mode.log_mass for _, mode in slices]))
    odds = (INNER_TAIL_PROBABILITY - OUTER_TAIL_PROBABILITY) * masses[1:] / masses[0]
    if not odds.sum() > MIN_MASS_RATIO * OUTER_TAIL_PROBABILITY:
        return None
    z = search.rng.normal(size=(POINTS_PER_CELL, len(slices[0][0].free)))
    ends = np.array([sliced.get_flat_positions(z)[:, : search.dimension] for sliced, _ in slices[1:]])
    points = search.preconditioner.whiten((ends[1:] + ends[:-1]) / 2)
    weights = np.repeat(odds / odds.sum() / POINTS_PER_CELL, POINTS_PER_CELL)
    origins = search.rng.choice(draws.position, len(weights))
    center = points[odds.argmax()].mean(0)
    return Region(float(odds.sum() / (1 + odds.sum())), np.concatenate(points), origins, weights, center, False)
