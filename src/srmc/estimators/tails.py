"""The tail index of a quantity. With index a, P(|y| > t) decays as t^-a, and only moments of order below a exist.

The constants are empirical.
"""

import math

import numpy as np

from srmc.estimators.mcse import split_rows

KURTOSIS_SCREENING_THRESHOLD = 7.0  # Above it, the tail index is estimated.
MIN_POWER_LAW_KURTOSIS = 3.4  # Below it, the scores are not tested for a power law.
MIN_TAIL_INDEX_FOR_MEAN_MCSE = 2.3  # Given the estimation error, a lower index is treated as at most 2.
MAX_HEAVY_INDEX = 6.0  # Below it, the unsampled tail adds more to the variance than its MCSE allows for.
ANCHOR_FRACTION = 0.02  # A tail probability that a run estimates well, from which the power law is extrapolated.

# The test for a power law compares the scores of the outer draws with those of the adjacent band.
DRAWS_PER_OUTER_DRAW, MIN_OUTER_DRAW_COUNT = 200, 10
BAND_SIZE_RATIO, MIN_DRAWS_PER_BAND_DRAW = 12, 4  # The band's size includes the outer draws, and is relative to them.
OUTER_SCORE_MARGIN = 3  # Standard errors.
MAX_POWER_LAW_SCORE_RATIO = 0.9  # The ratio is 1 for an exponential tail, and about 0.75 for Student's t(5).

DRAWS_PER_TAIL_DRAW, MIN_TAIL_DRAW_COUNT, MIN_UNIQUE_TAIL_COUNT = 40, 20, 10  # For the Hill estimator.
HILL_MARGIN = 4  # Standard errors.
END_WINDOW_SIZES = (10, 3)  # Outermost draws, over which noise-free scores give the index.
MAX_POWER_LAW_INDEX_GROWTH = 1.5  # The ratio of the index in those windows to that in the outer half of the tail.
MIN_UPPER_QUARTILE_RANGE = 0.25  # Of the log deviations in the tail, in units of 1/index.
MONOTONICITY_TOLERANCE = 0.02  # Relative to the mean absolute score.

PROBES_PER_OUTER_PROBE, MIN_OUTER_PROBE_COUNT = 64, 3
PLATEAU_TOLERANCE = 0.05  # Relative. The largest few values of a power law differ by much more.


def compute_kurtosis(series: np.ndarray) -> np.ndarray:
    if len(blocks := split_rows(series)) > 1:
        return np.concatenate([*map(compute_kurtosis, blocks)])
    with np.errstate(all="ignore"):
        squares = np.square(series - series.mean((1, 2), keepdims=True), dtype=float)
        return math.prod(series.shape[1:]) * np.einsum("kcn,kcn->k", squares, squares) / squares.sum((1, 2)) ** 2


@np.errstate(all="ignore")
def has_power_law_tail(position: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return for each coordinate whether its inward score decreases toward the outermost draws.

    That holds only for a tail heavier than exponential. It is detectable even in a run that did not reach the far tail,
    and whose kurtosis is therefore low.
    """
    draw_count = math.prod(position.shape[1:])
    outer_count = max(draw_count // DRAWS_PER_OUTER_DRAW, MIN_OUTER_DRAW_COUNT)
    band_count = BAND_SIZE_RATIO * outer_count
    if band_count > draw_count // MIN_DRAWS_PER_BAND_DRAW:
        return np.zeros(len(position), bool)
    is_heavy = compute_kurtosis(position) > MIN_POWER_LAW_KURTOSIS
    z, score = (array[is_heavy].reshape(-1, draw_count) for array in (position, score))
    z = z - z.mean(1, keepdims=True)
    order = np.argpartition(-np.abs(z), [outer_count, band_count], 1)[:, :band_count]
    inward_score = -np.take_along_axis(score, order, 1) * np.sign(np.take_along_axis(z, order, 1))
    outer_score, band_score = inward_score[:, :outer_count], inward_score[:, outer_count:]
    upper_bound = outer_score.mean(1) + OUTER_SCORE_MARGIN * outer_score.std(1) / outer_count**0.5
    is_heavy[is_heavy] = upper_bound < MAX_POWER_LAW_SCORE_RATIO * band_score.mean(1)
    return is_heavy


def estimate_tail_index(
    values: np.ndarray, position: np.ndarray | None = None, score: np.ndarray | None = None
) -> float:
    """Estimate the index of one quantity's heavier tail, with an upward bias. Infinite if there is no power law.

    The Hill estimator alone has too much variance to distinguish 2 from 3. If the quantity is a monotone function of
    one coordinate, that coordinate's score gives the derivative of the log density in the tail almost without noise.
    """
    deviations = values.ravel() - np.median(values)
    deviations = deviations if deviations.max() > -deviations.min() else -deviations
    tail_count = min(len(deviations) // DRAWS_PER_TAIL_DRAW, int(2 * len(deviations) ** 0.5))
    tail = np.argsort(deviations)[-max(MIN_TAIL_DRAW_COUNT, tail_count) :]
    tail_values, unique_indices = np.unique(deviations[tail], return_index=True)
    if len(tail_values) < MIN_UNIQUE_TAIL_COUNT or tail_values[0] <= 0 or not np.isfinite(tail_values).all():
        return np.inf
    log_values = np.log(tail_values)
    hill_index = 1 / np.mean(np.log(deviations[tail]) - log_values[0])
    margin = 1 + HILL_MARGIN / np.sqrt(len(tail_values))
    score_index = np.nan
    if position is not None and score is not None:
        x, x_score = position.ravel()[tail[unique_indices]], score.ravel()[tail[unique_indices]]
        outer_half, end = slice(len(log_values) // 2, None), slice(-max(END_WINDOW_SIZES), None)
        score_index = _estimate_index_from_score(x[outer_half], x_score[outer_half], log_values[outer_half])
        # A score with no noise from other coordinates is usable at the last draws, where a light tail's index grows.
        if _is_monotone(x[end], x_score[end]):
            end_index = np.max(
                [
                    _estimate_index_from_score(x[-size:], x_score[-size:], log_values[-size:])
                    for size in END_WINDOW_SIZES
                ]
            )
            # The index of a power law is constant. One that grows fast, as that of Gamma(0.01) does, is extrapolated.
            growth = np.fmax(end_index / score_index / MAX_POWER_LAW_INDEX_GROWTH, 1) if score_index > 0 else 1
            return float(np.nan_to_num(end_index * growth, nan=np.inf))
    # The extremes of a quantity that is bounded but rarely large are clustered.
    if log_values[-1] - log_values[-1 - len(log_values) // 4] < MIN_UPPER_QUARTILE_RANGE / hill_index:
        return np.inf
    if np.isnan(score_index):
        return float(hill_index * margin)
    return float(np.clip(score_index, hill_index / margin, hill_index * margin**2))


def extrapolate_tail_variance(values: np.ndarray, index: float) -> float:
    """Return the variance that a power law with `index` > 2 contributes beyond the outermost draw.

    Excursions into a heavy tail are rare and long, so most runs reach much less far than independent draws would.
    """
    deviations = np.abs(values.ravel() - np.median(values)).astype(float)
    anchor, outermost = np.quantile(deviations, [1 - ANCHOR_FRACTION, 1])
    return float(ANCHOR_FRACTION * (anchor / outermost) ** index * outermost**2 * index / (index - 2))


def is_bounded(values: np.ndarray, tail_probes: np.ndarray | None) -> bool:
    """Return whether a quantity saturates at its tail probes, as a probability does.

    Such a quantity can follow a power law over all its draws, and still has every moment.
    """
    if tail_probes is None or not np.isfinite(tail_probes).all():
        return False
    deviations = np.sort(np.abs(tail_probes - np.median(values)))
    outer = deviations[-max(MIN_OUTER_PROBE_COUNT, len(deviations) // PROBES_PER_OUTER_PROBE) :]
    return bool(outer[0] > (1 - PLATEAU_TOLERANCE) * outer[-1] > 0)


def _is_monotone(x: np.ndarray, score: np.ndarray) -> bool:
    """Return whether `score` is monotone in `x`, which indicates that it depends on no other coordinate."""
    differences = np.diff(score[np.argsort(x)])
    tolerance = MONOTONICITY_TOLERANCE * np.abs(score).mean()
    return bool(np.all(differences > -tolerance) or np.all(differences < tolerance))


def _estimate_index_from_score(x: np.ndarray, score: np.ndarray, log_values: np.ndarray) -> float:
    """Fit exp(-a log |y|) to the density of `log_values` = log |y|, and return a. NaN unless y is monotone in `x`."""
    steps = np.diff(x)
    if not (np.all(steps > 0) or np.all(steps < 0)) or not np.isfinite(score).all():
        return np.nan
    # The geometric mean integrates the score of a power law accurately, even between distant draws.
    products = score[1:] * score[:-1]
    geometric_mean = np.sign(score[1:]) * np.sqrt(np.abs(products))
    mean_score = np.where(products > 0, geometric_mean, (score[1:] + score[:-1]) / 2)
    log_density = np.r_[0, np.cumsum(steps * mean_score)]
    log_jacobian = np.log(np.diff(log_values) / np.abs(steps))
    midpoint_log_density = (log_density[1:] + log_density[:-1]) / 2 - log_jacobian
    return float(-np.polyfit((log_values[1:] + log_values[:-1]) / 2, midpoint_log_density, 1)[0])
