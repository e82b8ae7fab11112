"""Probe just beyond the outermost draws for a decrease of the log density that their scores do not predict.

A penalty or a steep decrease acts as a hard boundary: the large scores that would make the mean score zero are rarely
sampled. The constants are empirical.
"""

from collections.abc import Callable

import numpy as np

from srmc.targets.target import MAX_ROUNDING_ULPS, Target

MAX_AXIS_COUNT = 15  # Coordinate axes that are probed, by each of two criteria.
MIN_LOG_DENSITY_DROP = 3.0  # Beyond what the sampled gradients predict.
# A probe's distance from its draw is limited by these two, so that a smooth log density is nearly linear over it.
MAX_PROBE_DISTANCE = 0.5  # In local standard deviations.
MAX_PREDICTED_CHANGE = 2  # Of the log density.
MAX_CONFIRMED_DIRECTION_COUNT = 4
CONFIRMATION_DRAW_COUNT = 8  # Outermost draws per direction.
MIN_CONFIRMED_FRACTION = 0.5  # Of those draws.
MIN_SAMPLED_DERIVATIVE_COUNT = 10  # A derivative that this many distinct draws reach is represented in the mean score.
SAMPLED_DERIVATIVE_FACTOR = 2  # A confirmed decrease is steeper than this multiple of that derivative.

# Maps the indices of draws and new whitened positions to flat positions.
PositionBuilder = Callable[[np.ndarray, np.ndarray], np.ndarray]


@np.errstate(all="ignore")
def choose_directions(positions: np.ndarray, scores: np.ndarray, mean_score: np.ndarray) -> np.ndarray:
    """Return `mean_score`, which points away from a boundary, and the axes that most likely have one.

    `positions` and `scores` are shaped (coordinate, draw). Each direction comes with both signs.
    """
    axes = np.argsort(-np.abs(mean_score))[:MAX_AXIS_COUNT]
    if len(axes) < len(mean_score):
        counts = np.maximum(*(_count_edge_draws(sign * positions, scores) for sign in (1, -1)))
        axes = np.union1d(axes, np.argsort(-counts)[:MAX_AXIS_COUNT])
    directions = np.zeros((len(axes) + 1, len(mean_score)))
    directions[np.arange(len(axes)), axes] = 1
    directions[-1] = mean_score
    return np.r_[directions, -directions]


def _count_edge_draws(positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Within one e-folding length of the highest draw, a tail has about three draws, and a truncated one many more."""
    edges = np.arange(len(positions)), positions.argmax(1)
    return np.count_nonzero(positions > (positions[edges] - 1 / np.abs(scores[edges]))[:, None], axis=1)


@np.errstate(all="ignore")
def find_discontinuity(
    target: Target,
    positions: np.ndarray,
    scores: np.ndarray,
    log_densities: np.ndarray,
    directions: np.ndarray,
    build_positions: PositionBuilder,
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return a flat position beyond a steep decrease or None, and all the probes.

    `positions` and `scores` are whitened, and shaped (coordinate, draw).
    """
    projections = directions @ positions
    derivatives = directions @ scores
    rounding_error = MAX_ROUNDING_ULPS * np.finfo(target.dtype).eps * np.abs(log_densities).max()

    def evaluate_probes(
        direction_indices: np.ndarray, draw_indices: np.ndarray, max_derivative: float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the probes, and by how much the unpredicted decrease at each exceeds `MIN_LOG_DENSITY_DROP`."""
        derivative = derivatives[direction_indices, draw_indices]
        inverse_sd = derivatives[direction_indices].std(1)
        distances = np.minimum(MAX_PROBE_DISTANCE / inverse_sd, MAX_PREDICTED_CHANGE / np.abs(derivative))
        distances = np.nan_to_num(distances, posinf=0)
        displacements = distances[:, None] * directions[direction_indices]
        probes = build_positions(draw_indices, positions[:, draw_indices].T + displacements)
        expected = log_densities[draw_indices] + distances * np.minimum(derivative, max_derivative)
        drops = np.nan_to_num(expected - target.evaluate(probes)[0], nan=np.inf)
        return probes, drops - MIN_LOG_DENSITY_DROP - rounding_error

    probes, excess_drops = evaluate_probes(np.arange(len(directions)), projections.argmax(1))
    # One draw may lie where a smooth log density has high curvature, whereas a boundary limits many draws.
    candidate_count = min(MAX_CONFIRMED_DIRECTION_COUNT, np.sum(excess_drops > 0))
    for index in np.argsort(-excess_drops)[:candidate_count]:
        outermost = np.unique(projections[index], return_index=True)[1][-CONFIRMATION_DRAW_COUNT:]
        sampled_derivative = np.unique(derivatives[index])[:MIN_SAMPLED_DERIVATIVE_COUNT][-1]
        confirmation_probes, confirmation_drops = evaluate_probes(
            np.full(len(outermost), index), outermost, SAMPLED_DERIVATIVE_FACTOR * sampled_derivative
        )
        probes = np.r_[probes, confirmation_probes]
        if np.mean(confirmation_drops > 0) > MIN_CONFIRMED_FRACTION:
            return probes[index], probes
    return None, probes
