"""Find local maxima of the log density that the draws do not account for. The constants are empirical."""

import math

import numpy as np

from srmc.modes.barriers import has_barrier
from srmc.modes.regions import BULK_RADIUS, NEGLIGIBLE_LOG_MASS, Draws
from srmc.modes.search import ModeSearch, Probes

MAX_OPTIMIZER_STEPS, MAX_PEAK_COUNT, RANDOM_START_COUNT = 20, 2, 2
OPTIMIZER_TOLERANCE, MAX_STATIONARY_SCORE = 0.03, 1  # Norms of the whitened score.
NEAR_STOP_SQUARED_RADIUS = 0.1  # In sds². An ascent from a near start that comes this close has found the initial mode.
MIN_PEAK_SEPARATION = 2  # In sds.
MAX_PEAK_Z_SCORE = 3  # The allowance on the initial mode's maximum, in sds of the log density under a normal.
BARRIER_FRACTIONS = np.array([0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1])  # From the mean draw to a peak.
MIN_BARRIER_DEPTH = 0.1  # In log density.


def find_peaks(search: ModeSearch, draws: Draws, probes: Probes, rejected_proposals: np.ndarray) -> list[np.ndarray]:
    """Return local maxima that a barrier separates from the draws, or that are too high to be the draws' mode."""
    dimension = search.dimension
    mean_log_density = draws.log_density.mean()
    # A normal's maximum is d/2 above its draws' mean. A much higher one is a narrower mode, possibly among the draws.
    max_expected_log_density = mean_log_density + dimension / 2 + MAX_PEAK_Z_SCORE * math.sqrt(dimension / 2) + 1

    near_starts = list(rejected_proposals)
    if probes.log_density.max() > probes.center_log_density:
        near_starts.append(probes.position[probes.log_density.argmax()])
    if probes.center_log_density > max_expected_log_density:
        near_starts.append(np.zeros(dimension))
    starts = np.array([*near_starts, *search.select_starts(probes, RANDOM_START_COUNT)])
    is_near = np.arange(len(starts)) < len(near_starts)
    stop_squared_radii = np.where(is_near, NEAR_STOP_SQUARED_RADIUS, min(dimension + 2, BULK_RADIUS**2))
    stop_squared_radii[~starts.any(1)] = -1  # An ascent from the center never stops early.
    ends, log_densities = search.maximize(starts, MAX_OPTIMIZER_STEPS, stop_squared_radii, OPTIMIZER_TOLERANCE)

    # A peak far below the typical draws has mass only if it is very wide, and the curves find such a component.
    is_candidate = log_densities > mean_log_density + NEGLIGIBLE_LOG_MASS - dimension
    is_candidate &= np.square(ends).sum(1) > stop_squared_radii
    candidates = np.argsort(-np.where(is_candidate, log_densities, -np.inf))[: is_candidate.sum()]
    if not len(candidates):
        return []
    peaks: list[np.ndarray] = []
    for index, is_separated in zip(candidates, are_behind_barriers(search, ends[candidates]), strict=True):
        is_new = all(np.linalg.norm(ends[index] - peak) > MIN_PEAK_SEPARATION for peak in peaks)
        is_too_high = log_densities[index] > max_expected_log_density
        if is_new and (is_separated or (is_too_high and is_stationary(search, ends[index]))):
            peaks.append(ends[index])
    return peaks[:MAX_PEAK_COUNT]


def are_behind_barriers(search: ModeSearch, points: np.ndarray) -> np.ndarray:
    """Whether the log density has a local minimum on the segment from the mean draw to each point."""
    log_densities = search.evaluate(np.concatenate(points[:, None] * BARRIER_FRACTIONS[:, None]))[0]
    return has_barrier(log_densities.reshape(len(points), -1), MIN_BARRIER_DEPTH)


def is_stationary(search: ModeSearch, point: np.ndarray) -> bool:
    return bool(np.linalg.norm(search.evaluate(point[None])[1]) < MAX_STATIONARY_SCORE)
