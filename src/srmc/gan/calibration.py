"""Map a discriminator's or a critic's score to the log density ratio of real to generated samples."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.gan.batching import DEFAULT_BATCH_SIZE, BatchedFunction, get_default_dtype
from srmc.gan.networks import Network, call_scalar_network, require_logit_range, require_network, validate_samples
from srmc.validation import require_choice, require_integer

MIN_SAMPLES_PER_CLASS = 10  # Empirical.
PSEUDOCOUNT = 0.5  # Samples of the opposite class at each extreme score, so that no probability is 0 or 1. Empirical.

CalibrationCurve = Callable[[jax.Array], jax.Array]


def calibrate(
    discriminator: Network,
    real: ArrayLike,
    generated: ArrayLike,
    *,
    method: str = "logistic",
    batch: int = DEFAULT_BATCH_SIZE,
) -> Callable[[ArrayLike], jax.Array]:
    """Regress the log odds that a sample is real on its score, and return the fit as a `logit` function of one sample.

    Args:
        discriminator: maps one sample to a logit or a Wasserstein critic's value, of any scale and either sign.
        real, generated: held-out samples, along the first axis. Their counts may differ.
        method: "logistic" fits a slope and an intercept. "isotonic" fits any monotone curve, so it also accepts
            probabilities, but it needs more data and is constant outside the range of the observed scores.
        batch: the maximum number of samples in one call of the discriminator.
    """
    require_network("discriminator", discriminator)
    require_choice("method", method, ("logistic", "isotonic"))
    require_integer("batch", batch)
    real, generated = validate_samples("real", real), validate_samples("generated", generated)
    if real.shape[1:] != generated.shape[1:] or min(len(real), len(generated)) < MIN_SAMPLES_PER_CLASS:
        raise InputError(
            f"real and generated must each contain at least {MIN_SAMPLES_PER_CLASS} samples of the same shape, along "
            f"the first axis, got shapes {real.shape} and {generated.shape}."
        )
    compute_score = partial(call_scalar_network, "discriminator", discriminator)
    compute_scores = BatchedFunction.from_function(
        compute_score, real.shape[1:], get_default_dtype(), batch, np.result_type(real, generated)
    )
    scores = np.r_[compute_scores(real), compute_scores(generated)].astype(float)
    if not np.isfinite(scores).all():
        raise InputError("discriminator returns NaN or infinite values on these samples. Check its weights.")
    if scores.min() == scores.max():
        raise InputError(
            "discriminator returns the same score for every sample. Put batch normalization in evaluation mode."
        )
    if method == "logistic":
        require_logit_range("discriminator", compute_scores, generated)
    fit_curve = _fit_logistic_curve if method == "logistic" else _fit_isotonic_curve
    is_real = np.arange(len(scores)) < len(real)
    curve = fit_curve(scores, is_real, np.log(len(real) / len(generated)))
    return lambda sample: curve(compute_score(jnp.asarray(sample)))


def _fit_logistic_curve(scores: np.ndarray, is_real: np.ndarray, prior_log_odds: float) -> CalibrationCurve:
    from scipy.optimize import minimize
    from scipy.special import expit

    # Smoothed labels, as in Platt scaling, keep the slope finite when the scores separate the classes.
    labels = np.where(is_real, 1 - 1 / (is_real.sum() + 2), 1 / ((~is_real).sum() + 2))
    center, scale = scores.mean(), scores.std()
    design = np.c_[(scores - center) / scale, np.ones(len(scores))]

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ coefficients
        return np.sum(np.logaddexp(0, log_odds) - labels * log_odds), (expit(log_odds) - labels) @ design

    def compute_hessian(coefficients: np.ndarray) -> np.ndarray:
        probabilities = expit(design @ coefficients)
        return design.T * (probabilities * (1 - probabilities)) @ design

    fit = minimize(compute_loss_and_gradient, np.zeros(2), method="trust-exact", jac=True, hess=compute_hessian)
    slope, intercept = fit.x
    parameters = np.array([center, slope / scale, intercept - prior_log_odds])

    def apply_curve(score: jax.Array) -> jax.Array:
        # A captured array is an argument of the compiled program, so a new calibration needs no compilation.
        center, slope, intercept = jnp.asarray(parameters.astype(score.dtype))
        return slope * (score - center) + intercept

    return apply_curve


def _fit_isotonic_curve(scores: np.ndarray, is_real: np.ndarray, prior_log_odds: float) -> CalibrationCurve:
    """Interpolate linearly between the centers of the regression's blocks, so that the curve has a gradient."""
    from scipy.optimize import isotonic_regression
    from scipy.stats import rankdata

    ranks = rankdata(scores)
    is_increasing = ranks[is_real].mean() >= ranks[~is_real].mean()
    unique_scores, score_indices = np.unique(scores, return_inverse=True)
    counts = np.bincount(score_indices).astype(float)
    real_counts = np.bincount(score_indices, is_real)
    counts[[0, -1]] += PSEUDOCOUNT
    real_counts[0 if is_increasing else -1] += PSEUDOCOUNT
    fit = isotonic_regression(real_counts / counts, weights=counts, increasing=is_increasing)
    block_starts = fit.blocks[:-1]
    centers = np.add.reduceat(unique_scores * counts, block_starts) / fit.weights
    probabilities = fit.x[block_starts]
    knots = np.stack([centers, np.log(probabilities / (1 - probabilities)) - prior_log_odds])
    return lambda score: jnp.interp(score, *knots.astype(score.dtype))
