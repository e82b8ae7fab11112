"""Circular statistics for angles, whose arithmetic mean depends on the branch cut."""

import math

import numpy as np

from srmc.estimators.control_variates import ControlVariateInputs
from srmc.estimators.marginals import Quantiles, estimate_marginals
from srmc.estimators.mcse import Estimate

BRANCH_CUT_EXPONENT = 4  # Of 1 - R, in the effect of the mean direction's error on a quantile. Empirical.


def unwrap_angles(series: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Shift each draw by a multiple of the period to within half a period of the sample's circular mean."""
    center, deviations = _center_angles(series, low, high)
    return center[:, None, None] + deviations * ((high - low) / math.tau)[:, None, None]


@np.errstate(all="ignore")
def estimate_circular_marginals(
    series: np.ndarray, controls: ControlVariateInputs | None, low: np.ndarray, high: np.ndarray, quantiles: Quantiles
) -> dict[str, Estimate]:
    """Estimate the mean direction, the circular sd sqrt(-2 log R) with R the mean resultant length, and the quantiles.

    The mean lies in [low, high). The quantiles lie within half a period of it, so they may exceed a bound.
    """
    center, deviations = _center_angles(series, low, high)
    units_per_radian = (high - low) / math.tau
    sine = estimate_marginals(np.sin(deviations), controls, quantiles={})["mean"]
    cosine = estimate_marginals(np.cos(deviations), controls, quantiles={})["mean"]
    length = np.minimum(np.hypot(sine.value, cosine.value), 1)
    length_error = np.hypot(sine.value * sine.error, cosine.value * cosine.error) / length
    offset = np.arctan2(sine.value, cosine.value)
    direction_error = np.minimum(np.hypot(cosine.value * sine.error, sine.value * cosine.error) / length**2, math.pi)
    sd = np.sqrt(-2 * np.log(length))
    sd_error = np.where(sd > 0, length_error / (length * sd), length_error)
    mean = low + (center + units_per_radian * offset - low) % (high - low)
    table = {
        "mean": Estimate(mean, units_per_radian * direction_error),
        "sd": Estimate(units_per_radian * sd, units_per_radian * sd_error),
    }
    if quantiles:
        centered_table = estimate_marginals(
            _wrap_radians(deviations - offset[:, None, None]), controls, quantiles=quantiles
        )
        # The branch cut is opposite the estimated mean. For a uniform angle the quantiles move with it.
        branch_cut_error = direction_error * (1 - length) ** BRANCH_CUT_EXPONENT
        for name in quantiles:
            value, error = centered_table[name]
            table[name] = Estimate(
                mean + units_per_radian * value, units_per_radian * np.hypot(error, branch_cut_error)
            )
    return table


def _center_angles(series: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample's circular mean in the constrained space, and each draw's deviation from it in radians."""
    radians = (series - low[:, None, None]) * (math.tau / (high - low))[:, None, None]
    direction = np.arctan2(np.sin(radians).mean((1, 2)), np.cos(radians).mean((1, 2))) % math.tau
    return low + direction * (high - low) / math.tau, _wrap_radians(radians - direction[:, None, None])


def _wrap_radians(radians: np.ndarray) -> np.ndarray:
    return (radians + math.pi) % math.tau - math.pi
