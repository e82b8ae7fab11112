"""The evidence by thermodynamic integration (Friel, Hurn and Wyse 2014; Oates, Papamarkou and Girolami 2016)."""

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.estimators.mcse import Estimate

__all__ = ["log_evidence"]

RICHARDSON_DIVISOR = 3  # 2² - 1: doubling the spacing multiplies the bias of the trapezoid rule by 4.


def log_evidence(temperatures: ArrayLike, means: Estimate, variances: Estimate | None = None) -> Estimate:
    """Integrate the mean log-likelihood L over the targets prior·exp(t·L), by the trapezoid rule.

    The prior must be proper, and L must include its normalizing constants. The runs are assumed to be independent. For
    the discretization bias, the error includes a third of the difference from a less accurate rule.

    Args:
        temperatures: increasing from 0 to 1, and densest near 0, as (i/n)⁵ is.
        means: of L at each temperature, with their MCSEs.
        variances: of L, in the same form. They are the derivatives of the means, and remove the rule's leading bias.
    """
    estimates = [means] if variances is None else [means, variances]
    try:
        t = np.asarray(temperatures, float)
        arrays = [np.asarray(array, float) for estimate in estimates for array in estimate]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"temperatures must be an array, and means and variances Estimates of arrays: {error}"
        ) from None
    if t.ndim != 1 or len(t) < 2 or t[0] != 0 or t[-1] != 1 or not (np.diff(t) > 0).all():
        raise InputError(f"temperatures must increase from 0 to 1, got {temperatures!r}.")
    shapes = [array.shape for array in arrays]
    if shapes != [t.shape] * (2 * len(estimates)):
        raise InputError(
            f"means and variances must each be an Estimate of {len(t)} values and errors, got the shapes {shapes}."
        )
    values, errors = arrays[::2], arrays[1::2]
    lower_spacing, upper_spacing = np.r_[0, np.diff(t)], np.r_[np.diff(t), 0]
    mean_weights = (lower_spacing + upper_spacing) / 2
    variance_weights = (upper_spacing**2 - lower_spacing**2) / 12
    weights = np.array([mean_weights, variance_weights][: len(estimates)])
    value = np.sum(weights * values)
    # A mean and a variance come from the same run, so their errors are added as if they were fully correlated.
    sampling_error = np.linalg.norm(np.sum(np.abs(weights) * errors, 0))
    if variances is None:
        coarse_indices = np.unique(np.r_[: len(t) : 2, len(t) - 1])
        coarse_value = np.trapezoid(values[0][coarse_indices], t[coarse_indices])
    else:
        coarse_value = mean_weights @ values[0]
    return Estimate(value, np.hypot(sampling_error, (value - coarse_value) / RICHARDSON_DIVISOR))
