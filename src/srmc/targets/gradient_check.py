"""Check that the score integrates to the log density along line segments between draws.

A discontinuity or a wrong gradient violates Stein's identity by an amount that a statistical test may not detect, and
control variates then give a biased estimate with a small MCSE. This check is deterministic, so it also detects small
violations. The constants are empirical.
"""

from typing import NamedTuple

import numpy as np

from srmc.targets.target import MAX_ROUNDING_ULPS, Target

# For a wrong gradient.
SHORT_FRACTION_EXPONENT = 0.3  # The fraction of a segment that is tested is this power of the machine epsilon.
MIN_GRADIENT_ERROR = 1e-3  # In log density, over the length of a segment.
CONFIRMATION_LENGTH_RATIO = 8.0
MAX_RELATIVE_ERROR_CHANGE = 0.25  # Between the short fraction and the longer one that confirms it.
MIN_MISMATCH_COUNT = 2  # In segments. A single one may cross a point where the gradient is discontinuous.
MIN_MISMATCH_FRACTION = 0.25  # Of the segments whose error exceeds `MIN_GRADIENT_ERROR`.

# For a discontinuity.
MIN_DISCONTINUITY = 1e-3  # In log density.
NOISE_QUANTILE = 0.75  # Of the errors over the short fractions.
MIN_DISCONTINUITY_NOISE_RATIO = 100.0  # The noise has heavy tails, and the bisection selects its largest values.
MAX_BISECTION_COUNT = 26
MAX_BISECTED_SEGMENT_COUNT = 48  # Per round of bisection.
MAX_LOG_DENSITY_GAP = 10.0  # Below the lowest draw. A discontinuity at a lower density changes no estimate.

# A smooth step that is too narrow for the draws to resolve acts as a discontinuity.
MIN_STEP_HEIGHT = 0.05  # In log density.
MIN_STEP_GRADIENT_RATIO = 8.0  # Of the step's height to the change that the gradient at either endpoint predicts.
MIN_STEP_BISECTION_COUNT = 5


class Mismatch(NamedTuple):
    position: np.ndarray
    is_discontinuity: bool  # Otherwise the gradient is wrong.


class _Points(NamedTuple):
    """Flat positions, with the log density and the score at each. The score is 0 in the discrete coordinates."""

    position: np.ndarray
    log_density: np.ndarray
    score: np.ndarray

    def select(self, indices: np.ndarray | slice) -> "_Points":
        return _Points(*(field[indices] for field in self))

    def concatenate(self, other: "_Points") -> "_Points":
        return _Points(*map(np.concatenate, zip(self, other, strict=True)))


@np.errstate(all="ignore")
def find_mismatch(target: Target, positions: np.ndarray, segments: np.ndarray | None = None) -> Mismatch | None:
    """Search the path through `positions` for a wrong gradient or a discontinuity.

    `segments`, shaped (2, count, coordinate), are also searched for a discontinuity.
    """
    dimension = target.schema.dimension
    path = _evaluate_points(target, positions)
    start, end = path.select(slice(None, -1)), path.select(slice(1, None))
    if dimension < positions.shape[1]:  # The discrete variables are constant along a segment.
        end = _evaluate_points(target, np.c_[end.position[:, :dimension], start.position[:, dimension:]])

    # A wrong gradient is detectable on an arbitrarily short segment.
    fraction = float(np.finfo(target.dtype).eps) ** SHORT_FRACTION_EXPONENT
    errors, is_mismatch = _measure_gradient_errors(target, start, end, fraction)
    if is_mismatch.sum() >= MIN_MISMATCH_COUNT:
        # Noise in the log density, as from an ill-conditioned factorization, does not grow with the segment's length.
        longer_errors = _measure_gradient_errors(target, start, end, CONFIRMATION_LENGTH_RATIO * fraction)[0]
        is_mismatch &= np.abs(longer_errors - errors) < MAX_RELATIVE_ERROR_CHANGE * errors
        if is_mismatch.sum() >= max(MIN_MISMATCH_COUNT, MIN_MISMATCH_FRACTION * np.sum(errors > MIN_GRADIENT_ERROR)):
            return Mismatch(start.position[np.argmax(is_mismatch)], is_discontinuity=False)

    if segments is not None and segments.size:
        start = start.concatenate(_evaluate_points(target, segments[0]))
        end = end.concatenate(_evaluate_points(target, segments[1]))
    noise_threshold = MIN_DISCONTINUITY_NOISE_RATIO * fraction * np.quantile(errors, NOISE_QUANTILE)
    min_log_density = path.log_density[np.isfinite(path.log_density)].min(initial=np.inf) - MAX_LOG_DENSITY_GAP
    position = _bisect_segments(target, start, end, max(MIN_DISCONTINUITY, noise_threshold), min_log_density)
    return None if position is None else Mismatch(position, is_discontinuity=True)


def _measure_gradient_errors(
    target: Target, start: _Points, end: _Points, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the error over `fraction` of each segment, scaled to its length, and whether it exceeds the curvature."""
    displacement = end.position - start.position
    near = _evaluate_points(target, start.position + fraction * displacement)
    errors = _compute_integration_errors(target, start, near, (start.score + near.score) / 2) / fraction
    curvature = np.abs(np.sum((near.score - start.score) * displacement, 1))
    return errors, errors > MIN_GRADIENT_ERROR + curvature


def _bisect_segments(
    target: Target, start: _Points, end: _Points, min_height: float, min_log_density: float
) -> np.ndarray | None:
    """Return the position of a discontinuity above `min_height`, or None.

    Bisection reduces the error of Simpson's rule wherever the log density is continuous, even if its gradient is not.
    """
    for bisection_count in range(MAX_BISECTION_COUNT):
        middle = _evaluate_points(target, (start.position + end.position) / 2)
        errors = _compute_integration_errors(target, start, end, (start.score + 4 * middle.score + end.score) / 6)
        errors *= np.maximum(start.log_density, end.log_density) > min_log_density
        displacement = end.position - start.position
        predicted_changes = [np.abs(np.sum(endpoint.score * displacement, 1)) for endpoint in (start, end)]
        heights = np.minimum(errors, np.abs(end.log_density - start.log_density))
        is_step = heights > MIN_STEP_HEIGHT + MIN_STEP_GRADIENT_RATIO * np.maximum(*predicted_changes)
        if bisection_count >= MIN_STEP_BISECTION_COUNT and is_step.any():
            return middle.position[is_step.argmax()]
        selected = np.argsort(-errors)[: min(MAX_BISECTED_SEGMENT_COUNT, np.sum(errors > min_height))]
        if not len(selected):
            return None
        start = start.select(selected).concatenate(middle.select(selected))
        end = middle.select(selected).concatenate(end.select(selected))
    return end.position[0]


def _compute_integration_errors(target: Target, start: _Points, end: _Points, mean_score: np.ndarray) -> np.ndarray:
    """Return how far the change of the log density differs from the integral of `mean_score`, beyond rounding."""
    errors = end.log_density - start.log_density - np.sum(mean_score * (end.position - start.position), 1)
    magnitudes = 1 + np.abs(start.log_density) + np.sum(np.abs(mean_score * start.position), 1)
    rounding_errors = MAX_ROUNDING_ULPS * float(np.finfo(target.dtype).eps) * magnitudes
    return np.nan_to_num(np.abs(errors) - rounding_errors, nan=0, posinf=0)


def _evaluate_points(target: Target, positions: np.ndarray) -> _Points:
    positions = positions.astype(target.dtype).astype(float)
    log_densities, scores = target.evaluate(positions)
    return _Points(positions, log_densities, np.hstack([scores, np.zeros_like(positions[:, scores.shape[1] :])]))
