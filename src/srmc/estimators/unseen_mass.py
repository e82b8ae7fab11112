"""A lower bound on the MCSE, for probability mass that the draws did not sample.

A run with an ESS of n misses a region of mass 3/n with probability 5% (the rule of three). Control variates and smooth
fits have no information on such a region, so without this bound their MCSE can be orders of magnitude below their
error. The other constants are empirical.
"""

from statistics import NormalDist

import numpy as np

from srmc.estimators.mcse import Estimate
from srmc.estimators.tails import compute_kurtosis

UNSEEN_DRAW_COUNT = 1.5  # Over the ESS, this is the unseen mass. Two MCSEs then cover the rule of three.
INNER_ANCHOR_RANK, OUTER_ANCHOR_RANK = 200, 40  # From the outermost draw. The tail is extrapolated through these two.
MIN_BULK_FRACTION = 0.8  # Of the draws, which must lie within the inner anchor.
MIN_EXTRAPOLATED_KURTOSIS = 3.2  # About three standard errors above that of a normal in 4,000 draws.
TAIL_PROBE_INFLATION = 2.0  # The ratio of a tail probe's normal score to that of its draw.
KNOT_COUNT = 7  # Of the piecewise linear map from normal normal_scores to quantiles.
DRAWS_BEYOND_KNOTS, MAX_KNOT_TAIL_PROBABILITY = 4, 0.1  # They set the outermost knot on each side.
PROBES_PER_SWITCH_PROBE = 24
MIN_PROBE_DISTANCE_RATIO = 8.0  # For a smooth quantity, the extreme probe over the extreme draw is below this.
TAIL_PROBABILITY_MARGIN = 30.0  # A tail probability from the rank of a few probes can be too low by this factor.


def compute_unseen_mass(draw_count: int, autocorrelation_time: np.ndarray | float = 1.0) -> np.ndarray:
    """An `autocorrelation_time` below 1 counts as 1: antithetic and repelled draws do not sample more of the tails."""
    return np.minimum(UNSEEN_DRAW_COUNT * np.fmax(autocorrelation_time, 1) / draw_count, 1)


@np.errstate(all="ignore")
def estimate_unseen_mass(series: np.ndarray, autocorrelation_time: np.ndarray) -> np.ndarray:
    """Return `compute_unseen_mass`, or for a tail heavier than normal, half of its extrapolation beyond the draws.

    Excursions into such a tail are rare and long, so most runs reach less far than independent draws would.
    """
    mass, draw_count = np.zeros(len(series)), series[0].size
    ranks = draw_count - np.array([INNER_ANCHOR_RANK, OUTER_ANCHOR_RANK, 1])
    has_enough_draws = ranks[0] > MIN_BULK_FRACTION * draw_count
    if has_enough_draws and len(rows := np.flatnonzero(compute_kurtosis(series) > MIN_EXTRAPOLATED_KURTOSIS)):
        deviations = series[rows].reshape(len(rows), -1)
        deviations = np.abs(deviations - deviations.mean(1, keepdims=True))
        inner, outer, outermost = np.partition(deviations, ranks)[:, ranks].T
        relative_distance = (outermost - outer) / (outer - inner)
        counts = OUTER_ANCHOR_RANK * np.divide(INNER_ANCHOR_RANK, OUTER_ANCHOR_RANK) ** -relative_distance
        # A count near the anchor's rank means that the tail has an end point, as that of a bounded quantity does.
        mass[rows] = np.where(counts < OUTER_ANCHOR_RANK / 2, counts, 0) / (2 * draw_count)
    return np.maximum(mass, compute_unseen_mass(draw_count, autocorrelation_time))


def inflate_draws(position: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the draws at `indices` as (coordinate, draw), with each normal score multiplied by `TAIL_PROBE_INFLATION`.

    Each coordinate's quantile function is extrapolated linearly, so a light tail is not overshot.
    """
    normal, count = NormalDist(), len(indices)
    tail_probability = min(DRAWS_BEYOND_KNOTS / position.shape[1], MAX_KNOT_TAIL_PROBABILITY)
    knots = np.linspace(-1, 1, KNOT_COUNT) * -normal.inv_cdf(tail_probability)
    ranks = np.rint(np.array([*map(normal.cdf, knots)]) * (position.shape[1] - 1)).astype(int)
    quantiles = np.sort(position)[:, ranks]
    normal_scores = TAIL_PROBE_INFLATION * np.array([normal.inv_cdf((rank + 0.5) / count) for rank in range(count)])
    segments = np.clip(np.searchsorted(knots, normal_scores) - 1, 0, len(knots) - 2)
    increments = np.diff(quantiles)[:, segments] * (normal_scores - knots[segments]) / np.diff(knots)[0]
    sorted_values = quantiles[:, segments] + increments
    inflated = np.empty_like(sorted_values)
    np.put_along_axis(inflated, np.argsort(position[:, indices]), sorted_values, 1)
    return inflated


@np.errstate(all="ignore")
def append_switch_probes(tail_probes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Append each quantity's most extreme of `values`, which were evaluated across switching surfaces near the draws.

    It is repeated so that it has the full weight in `compute_unseen_distance`.
    """
    deviations = np.nan_to_num(np.abs(values - np.median(tail_probes, 1, keepdims=True)), nan=0, posinf=0)
    extremes = np.take_along_axis(values, deviations.argmax(1, keepdims=True), 1)
    return np.c_[tail_probes, np.repeat(extremes, 1 + tail_probes.shape[1] // PROBES_PER_SWITCH_PROBE, 1)]


def compute_unseen_distance(
    series: np.ndarray, mean: np.ndarray, mass: np.ndarray, tail_probes: np.ndarray | None = None
) -> np.ndarray:
    """Return the assumed distance of each quantity's unseen mass from `mean`: that of its extreme draw or probe.

    Args:
        tail_probes: (quantity, probe), the values at the points from `inflate_draws`.
            They give the scale of an event that no draw reached. A probe's rank gives its tail probability under a
            normal target (scaled-sigma sampling), and one that is much rarer than `mass` has a proportional weight.
    """
    distance = np.maximum(series.max((1, 2)) - mean, mean - series.min((1, 2)))
    if tail_probes is None:
        return distance
    normal, count = NormalDist(), tail_probes.shape[1]
    tail_probabilities = np.array(
        [normal.cdf(TAIL_PROBE_INFLATION * normal.inv_cdf((rank + 0.5) / count)) for rank in range(count)]
    )
    deviations = np.nan_to_num(np.abs(tail_probes - mean[:, None]), nan=0, posinf=0)
    weights = np.minimum(TAIL_PROBABILITY_MARGIN * tail_probabilities / mass[:, None], 1)
    probe_distance = np.max(weights * np.sort(deviations)[:, ::-1], 1)
    return np.where(probe_distance > MIN_PROBE_DISTANCE_RATIO * distance, probe_distance, distance)


def is_unseen_event(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return whether a quantity may be the indicator of an event that never, or always, occurred."""
    return (sd == 0) & ((mean == 0) | (mean == 1))


def compute_moment_shifts(
    sd: np.ndarray, mass: np.ndarray | float, distance: np.ndarray | float, variance: np.ndarray | float = 0.0
) -> dict[str, np.ndarray]:
    """Return the absolute change of the mean and sd if `mass`, with `variance`, moved to `distance` from the mean."""
    mixture_variance = (1 - mass) * sd**2 + mass * variance + mass * (1 - mass) * distance**2
    return {"mean": mass * np.abs(distance), "sd": np.abs(np.sqrt(mixture_variance) - sd)}


def apply_error_floors(table: dict[str, Estimate], floors: dict[str, np.ndarray]) -> dict[str, Estimate]:
    """Bound each MCSE below by its entry in `floors`. An MCSE of NaN is unchanged."""
    return table | {
        name: Estimate(table[name].value, np.where(floor > table[name].error, floor, table[name].error))
        for name, floor in floors.items()
    }
