"""`srmc.estimate`: control variates and MCSEs for the draws of any sampler."""

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.estimators.control_variates import ControlVariateInputs
from srmc.estimators.mcse import Estimate, estimate_sample_mean
from srmc.estimators.methods import Method, Plain, estimate_mean, parse_method
from srmc.estimators.stein_features import compute_critical_value, violates_stein_identity

# In MCSEs of the sample mean. With correct scores a correction exceeds it in about 1 run in 80, by the normal tail.
MAX_TRUSTED_CORRECTION = 2.5
MAX_CHECKED_COORDINATE_COUNT = 64  # In the test for swapped axes. Empirical.


def estimate(values: ArrayLike, draws: ArrayLike, scores: ArrayLike, method: str | Method = "auto") -> Estimate:
    """Estimate the mean of `values`, with its Monte Carlo standard error (MCSE).

    Args:
        values: the integrand at each draw, with the shape (chain, draw, ...).
        draws: unconstrained positions, with the shape (chain, draw, ...).
        scores: the gradient of the log density at each draw, including the Jacobian term.
        method: "auto", "plain", "polynomial", "zero_variance", "control_functional", "semi_exact", "riemann" or
            "bayes_hermite"; or an instance of a class in `srmc.estimators.methods`, to set its options. Each gives the
            sample mean if the scores violate Stein's identity, as they do at a hard boundary or with a wrong scale.

    Returns:
        The value and its MCSE, which is NaN if `values` has no finite variance.
    """
    method = parse_method(method)
    values, draws, scores = _to_float("values", values), _to_float("draws", draws), _to_float("scores", scores)
    if draws.ndim < 2 or draws.shape != scores.shape or values.shape[:2] != draws.shape[:2] or not values.size:
        raise InputError(
            "values, draws and scores must be nonempty with the shape (chain, draw, ...), and draws and scores must "
            f"have the same shape, got {values.shape}, {draws.shape} and {scores.shape}."
        )
    series, position, score = map(_to_series, (values, draws, scores))
    _require_chains_first(position)
    controls = None if isinstance(method, Plain) else _build_control_variate_inputs(position, score)
    value, error = estimate_mean(series, controls, method)
    if controls:
        # Only the draws validate the scores, so a correction that sampling error does not explain becomes the MCSE.
        sample_mean, sample_error = estimate_sample_mean(series)
        correction = np.abs(value - sample_mean)
        error = np.where(correction > MAX_TRUSTED_CORRECTION * sample_error, np.maximum(error, correction), error)
    return Estimate(value.reshape(values.shape[2:])[()], error.reshape(values.shape[2:])[()])


def _to_float(name: str, array: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(array).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError) as exception:
        raise InputError(f"{name} must be an array of real numbers: {exception}") from None


def _to_series(array: np.ndarray) -> np.ndarray:
    """Convert (chain, draw, ...) to (quantity, chain, draw)."""
    return np.ascontiguousarray(np.moveaxis(array.reshape(*array.shape[:2], -1), -1, 0))


def _build_control_variate_inputs(position: np.ndarray, score: np.ndarray) -> ControlVariateInputs | None:
    """Standardize the coordinates that vary. Return None if there is none, or if the scores are invalid."""
    if not (np.isfinite(position).all() and np.isfinite(score).all()):
        return None
    scale = position.std((1, 2), keepdims=True)
    is_varying = scale.ravel() > 0
    if not is_varying.any():
        return None
    position = (position - position.mean((1, 2), keepdims=True))[is_varying] / scale[is_varying]
    score = (score * scale)[is_varying]
    return None if violates_stein_identity(position, score) else ControlVariateInputs(position, score)


@np.errstate(all="ignore")
def _require_chains_first(position: np.ndarray) -> None:
    """Chains are independent, so correlation along the chain axis shows that it indexes draws."""
    _, chain_count, draw_count = position.shape
    if chain_count <= draw_count:
        return
    checked = position[:: len(position) // MAX_CHECKED_COORDINATE_COUNT + 1]
    centered = checked - checked.mean(1, keepdims=True)
    correlations = np.sum(centered[:, 1:] * centered[:, :-1], (1, 2)) / np.sum(centered**2, (1, 2))
    correlation = np.nan_to_num(correlations).max(initial=0)
    # If the draws within a chain are fully correlated, each chain is one independent term.
    if correlation > compute_critical_value(len(checked)) / np.sqrt(chain_count):
        raise InputError(
            f"The axes appear to be transposed: they have {chain_count} chains of {draw_count} draws, but neighboring "
            f"chains have a correlation of {correlation:.2f}. Pass arrays with the shape (chain, draw, ...), as "
            "`np.swapaxes(array, 0, 1)` gives, or `array[None]` for a single chain."
        )
