"""The search for modes: ascents from the initial positions, and from promising probes. The constants are empirical."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from srmc.surrogate.ascent import Peak, StoppingRule, ascend_together
from srmc.surrogate.mixture import compute_covariance_factor
from srmc.surrogate.walls import Box, Evaluate, find_walls

FIRST_PROBE_COUNT, MAX_FIRST_START_COUNT = 63, 4
FIRST_STENCIL_SIZE = 32  # More ascents start at once where that many workers would otherwise be idle.
PROBE_COUNT, START_COUNT = 128, 4  # After the first ascent, and for each unit of effort.
CANDIDATE_FRACTION = 0.25  # Of the probes: the densest, from which the starts are chosen.
MIN_PROBE_SCALE, LOG_PROBE_SCALE, PROBE_SDS = 2.5, 1.5, 4.0
MIN_PROBE_FACTOR, MAX_PROBE_FACTOR = 0.3, 2.0  # Of those scales.
SHELL_RADII = np.array([4.5, 7.5, 12.5, 21.0])  # In sds times d^1/4, around a learned mode.
SHELL_GROWTH, MAX_SHELL_PROBE_COUNT = 4, 128  # The former is the factor on their number for each dimension.
MAX_STEP, MAX_PROBE_DISTANCE = 2.0, 6.0  # Of an ascent, and of such a probe, in the units of `_get_units`.
INITIAL_SCALE = 0.1  # The sd that an ascent assumes at first, as a fraction of the probes' scale.
MAX_LOG_MASS_GAP = 20.0  # Laplace's approximation can be off by much of this.
VALLEY_FRACTIONS, MIN_VALLEY_DEPTH = np.array([0.1, 0.3, 0.5, 0.8]), 2.0
BASIN_DRAW_COUNT = 2048


class Basin(NamedTuple):
    peak: np.ndarray
    log_density: float  # At the peak.
    offsets: np.ndarray  # From the peak to the draws of a normal approximation.
    is_peak: bool = True  # If not, it is only a point where a known mode continues.


@dataclass(frozen=True)
class Search:
    """Its own coordinates put the walls at infinity, since an ascent stalls at a wall."""

    evaluate_positions: Evaluate
    bound_counts: np.ndarray  # Of each coordinate's support. It is a log if that has one bound, and a logit for two.
    prior_draws: np.ndarray  # Any number of them, which replace the probes at a guessed scale.
    rng: np.random.Generator
    effort: int
    walls: Box

    def find_walls(self, start: np.ndarray) -> Self:
        """Return a search that knows the walls around `start`, if any probe has zero density."""
        if self.bound_counts.all():
            return self
        probes = self._draw_probes(start, FIRST_PROBE_COUNT + 1)
        if (is_finite := np.isfinite(self._evaluate(probes))).all():
            return self
        walls = find_walls(self.evaluate_positions, start, self.bound_counts == 0).release(probes[is_finite])
        prior_draws = walls.unconstrain(self.prior_draws[walls.contains(self.prior_draws)])
        prior_draws = prior_draws if len(prior_draws) > FIRST_PROBE_COUNT else prior_draws[:0]
        return replace(self, walls=walls, bound_counts=self.bound_counts + walls.bound_counts, prior_draws=prior_draws)

    def find_basins(self, starts: np.ndarray) -> list[Basin]:
        """Search from `starts`, whose density is finite, and then over the whole space. The heaviest comes first."""
        starts = self.walls.unconstrain(starts)
        starts = starts[np.isfinite(starts).all(1)]
        scale = self._get_scale(starts[0])
        extra_count = max(min(FIRST_STENCIL_SIZE // (2 * len(scale)), MAX_FIRST_START_COUNT) - len(starts), 0)
        points = np.r_[starts, self._draw_probes(starts[0], FIRST_PROBE_COUNT if extra_count else 0)]
        values = self._evaluate(points)
        extra = len(starts) + _select_starts(points[len(starts) :] / scale, values[len(starts) :])[:extra_count]
        factor = np.diag(INITIAL_SCALE * scale)
        peaks = self._ascend([Peak(points[index], values[index], factor) for index in (*range(len(starts)), *extra)])
        peaks = self._remove_duplicates(peaks)
        floor = peaks[0].log_density - MAX_LOG_MASS_GAP - len(scale)
        peaks = self._remove_duplicates(peaks + self._ascend(self._find_starts(peaks), lambda _, value: value < floor))
        return [*map(self._build_basin, peaks)]

    def find_neighbors(self, draws: np.ndarray, is_known: Callable[[np.ndarray], bool]) -> list[Basin]:
        """Search around the mode that has these `draws`, from the most unexpectedly dense probe at each distance."""
        draws = self.walls.unconstrain(draws)
        if len(draws := draws[np.isfinite(draws).all(1)]) <= draws.shape[1]:
            return []
        center, dimension = draws.mean(0), draws.shape[1]
        factor = compute_covariance_factor(draws - center)
        count = self.effort * min(2 * SHELL_GROWTH**dimension, MAX_SHELL_PROBE_COUNT)
        directions = self.rng.standard_normal((len(SHELL_RADII), count, dimension))
        directions /= np.linalg.norm(directions, axis=2, keepdims=True)
        probes = center + SHELL_RADII[:, None, None] * dimension**0.25 * (directions @ factor.T)
        # Far outside the prior there is no mode, and the likelihood may not be defined.
        probes[(np.abs(probes - center) > MAX_PROBE_DISTANCE * self._get_units()).any(2)] = np.nan
        values = self._evaluate(np.r_[[center], probes.reshape(-1, dimension)])
        log_density, values = values.max(), values[1:].reshape(probes.shape[:2])
        starts = [
            Peak(probes[shell, index], values[shell, index], factor)
            for shell, residuals in enumerate(_compute_residuals(directions, log_density + 1 - values))
            for index in np.argsort(residuals)[: self.effort]
        ]

        def should_stop(coordinates: np.ndarray, value: float) -> bool:
            return value < log_density - MAX_LOG_MASS_GAP - dimension or is_known(
                self.walls.constrain(coordinates[None])[0][0]
            )

        peaks = self._ascend([start for start in starts if np.isfinite(start.log_density)], should_stop)
        peaks = [peak for peak in peaks if not should_stop(peak.position, peak.log_density)]
        return [*map(self._build_basin, self._remove_duplicates(peaks))]

    def _evaluate(self, coordinates: np.ndarray) -> np.ndarray:
        positions, log_jacobians = self.walls.constrain(coordinates)
        return np.fmax(self.evaluate_positions(positions) + log_jacobians, -np.inf)

    def _ascend(self, starts: list[Peak], should_stop: StoppingRule = lambda *_: False) -> list[Peak]:
        return ascend_together(self._evaluate, starts, MAX_STEP * self._get_units(), should_stop)

    def _get_units(self) -> np.ndarray:
        """A distance that is known to be large: 1 for a log or a logit, or else the prior's scale, or else inf."""
        return np.where(self.bound_counts > 0, 1, self._get_scale(np.zeros(0)) if len(self.prior_draws) else np.inf)

    def _get_scale(self, center: np.ndarray) -> np.ndarray:
        if len(self.prior_draws):
            return np.diff(np.quantile(self.prior_draws, [1 / 6, 5 / 6], 0), axis=0)[0] / 2
        return np.where(self.bound_counts == 0, np.maximum(np.abs(center), MIN_PROBE_SCALE), LOG_PROBE_SCALE)

    def _draw_probes(self, center: np.ndarray, count: int, min_scale: np.ndarray | float = 0.0) -> np.ndarray:
        """Uniform between two bounds. Otherwise normal at several scales, around `center` or zero."""
        if len(self.prior_draws):
            return self.rng.choice(self.prior_draws, count, replace=count > len(self.prior_draws))
        factors = np.geomspace(MIN_PROBE_FACTOR, MAX_PROBE_FACTOR, count)[:, None]
        scales = np.maximum(self._get_scale(center), min_scale) * factors
        centers = center * (self.rng.integers(2, size=(count, 1)) + self.bound_counts > 0)
        return np.where(self.bound_counts == 2, self.rng.logistic(size=scales.shape), self.rng.normal(centers, scales))

    def _find_starts(self, peaks: list[Peak]) -> list[Peak]:
        """They begin with the best peak's curvature, which makes their ascents short."""
        best, dimension, effort = peaks[0], len(self.bound_counts), self.effort
        min_scale = PROBE_SDS * np.linalg.norm(best.factor, axis=1)
        flips = (
            best.position * np.r_[1 - 2 * np.eye(dimension), -np.ones((1, dimension))]
        )  # Modes often differ by a sign.
        probes = np.r_[flips, self._draw_probes(best.position, PROBE_COUNT * effort - len(flips), min_scale)]
        points = np.r_[[peak.position for peak in peaks], probes]
        values = np.r_[np.full(len(peaks), np.inf), self._evaluate(probes)]
        scale = np.maximum(self._get_scale(best.position), min_scale)
        indices = _select_starts(points / scale, values)[: 2 * START_COUNT * effort]
        if len(indices):
            is_separate = self._has_valley(points[indices], values[indices], best)
            indices = indices[np.argsort(~is_separate, kind="stable")][: max(is_separate.sum(), 2 * effort)]
        return [Peak(points[index], values[index], best.factor) for index in indices[: START_COUNT * effort]]

    def _remove_duplicates(self, peaks: list[Peak]) -> list[Peak]:
        """Keep those that have mass, and a valley between them and each heavier one."""
        peaks, distinct = sorted(peaks, key=lambda peak: -peak.log_mass), []
        peaks[1:] = [peak for peak in peaks[1:] if peak.log_mass > peaks[0].log_mass - MAX_LOG_MASS_GAP]
        while peaks:
            distinct.append(peaks.pop(0))
            if peaks:
                positions, values, _ = map(np.array, zip(*peaks, strict=True))
                peaks = [peaks[index] for index in np.flatnonzero(self._has_valley(positions, values, distinct[-1]))]
        return distinct

    def _has_valley(self, positions: np.ndarray, values: np.ndarray, peak: Peak) -> np.ndarray:
        """For each position, whether the density dips on the segment to `peak`."""
        points = positions + VALLEY_FRACTIONS[:, None, None] * (peak.position - positions)
        between = self._evaluate(points.reshape(-1, positions.shape[1])).reshape(points.shape[:2])
        path = np.r_[[values], between, [np.full(len(values), peak.log_density)]]
        enclosure = np.minimum(np.maximum.accumulate(path), np.maximum.accumulate(path[::-1])[::-1])
        return (enclosure - path > MIN_VALLEY_DEPTH).any(0)

    def _build_basin(self, peak: Peak) -> Basin:
        offsets = self.rng.standard_normal((BASIN_DRAW_COUNT, len(peak.position))) @ peak.factor.T
        positions, log_jacobians = self.walls.constrain(np.r_[[peak.position], peak.position + offsets])
        return Basin(positions[0], peak.log_density - log_jacobians[0], positions[1:] - positions[0])


def _compute_residuals(directions: np.ndarray, deficits: np.ndarray) -> np.ndarray:
    """The log deficits (shell, probe), less the quadratic in the direction that an inexact covariance explains."""
    residuals, is_finite = np.log(deficits), np.isfinite(deficits)
    for row, mask in zip(residuals, is_finite, strict=True):
        row -= np.median(row[mask]) if mask.any() else 0
    rows, columns = np.triu_indices(directions.shape[2])
    design = directions[is_finite][:, rows] * directions[is_finite][:, columns]
    if len(design) > 2 * len(rows):
        residuals[is_finite] -= design @ np.linalg.lstsq(design, residuals[is_finite])[0]
    return residuals


def _select_starts(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rank the densest by their distance from any denser point (Preuss 2010). A value of inf marks a known peak."""
    order = np.argsort(-values, kind="stable")[: int(CANDIDATE_FRACTION * len(values))]
    distances = np.square(points[order, None] - points[order]).sum(2)
    gaps = np.where(np.tri(len(order), k=-1, dtype=bool), distances, np.inf).min(1, initial=np.inf)
    order = order[np.argsort(-gaps, kind="stable")]
    return order[np.isfinite(values[order])]
