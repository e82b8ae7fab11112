"""The MCSE of a mean whose running sum has a stationary component, as that of a repelled discrete variable does.

Such a sum is a random walk plus stationary noise: the local level model. Only the variance of the walk grows with the
run, so the ordinary MCSE, which attributes all variance to the walk, is many times too high. Both components are fitted
to a few long batches. The constants are empirical.
"""

import numpy as np

from srmc.estimators.mcse import Estimate, estimate_batch_mean

MIN_BATCH_COUNT, MAX_BATCH_COUNT = 4, 16  # Per chain.
MIN_BATCH_SIZE = 12  # Steps.
VARIANCE_RATIOS = np.geomspace(0.3, 300, 7)  # Of the stationary component to the walk's increment over one batch.


def estimate_local_level_mean(sums: np.ndarray, sizes: np.ndarray) -> Estimate:
    """As `estimate_batch_mean`, with the squared MCSE averaged over the posterior of the variance ratio.

    The ratio 0 has prior probability 1/2 and gives the ordinary MCSE, which is also an upper bound.
    """
    mean, ordinary_error = estimate_batch_mean(sums, sizes)
    chain_count = sums.shape[1]
    batch_count = int(min(MAX_BATCH_COUNT, len(sizes), sizes.sum() // MIN_BATCH_SIZE))
    if batch_count < MIN_BATCH_COUNT:
        return Estimate(mean, ordinary_error)
    starts = np.linspace(0, len(sizes), batch_count + 1).round().astype(int)[:-1]
    deviations = np.add.reduceat(sums - mean[:, None, None] * sizes, starts, -1)

    # The discrete sine transform diagonalizes the covariance of the batch sums for every ratio.
    indices = np.arange(1, batch_count + 1)
    frequencies = np.pi * indices / (batch_count + 1)
    basis = np.sqrt(2 / (batch_count + 1)) * np.sin(np.outer(indices, frequencies))
    spectrum, constant_spectrum = deviations @ basis, basis.sum(0)
    variances = 1 + np.r_[0, VARIANCE_RATIOS][:, None] * (2 - 2 * np.cos(frequencies))  # (ratio, frequency)
    information = chain_count * (constant_spectrum**2 / variances).sum(1)
    degrees_of_freedom = chain_count * batch_count - 1
    residual_squares = np.square(spectrum).sum(1) @ (1 / variances).T
    residual_squares -= (spectrum.sum(1) @ (constant_spectrum / variances).T) ** 2 / information
    with np.errstate(all="ignore"):
        log_determinant = chain_count * np.log(variances).sum(1)
        log_evidence = -0.5 * (degrees_of_freedom * np.log(residual_squares) + log_determinant + np.log(information))
        prior = np.r_[len(VARIANCE_RATIOS), np.ones(len(VARIANCE_RATIOS))]
        weights = np.exp(log_evidence - log_evidence.max(1, keepdims=True)) * prior
        walk_variance = residual_squares / (degrees_of_freedom - 2)
        squared_errors = walk_variance * (variances @ constant_spectrum**2) / (chain_count * sizes.sum() ** 2)
        squared_errors[:, 0] = ordinary_error**2
        error = np.sqrt(np.sum(weights * squared_errors, 1) / weights.sum(1))
        return Estimate(mean, np.fmin(error, ordinary_error))
