"""The minimum ESS and the maximum R-hat of a run, by ArviZ, and the criterion for convergence."""

import warnings

import numpy as np
from scipy import fft, special

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz

if arviz.__version__.startswith("0."):
    arviz.Numba.disable_numba()  # With Numba and a recent NumPy, the MCSE of an sd raises a TypeError.

MIN_ESS, MAX_R_HAT, MAX_DIVERGENT_FRACTION = 400, 1.01, 0.001
CANDIDATE_COUNT = 5  # For each of ESS and R-hat.
BLOCK_SIZE = 64  # Parameters that are screened together.
TAIL_PROBABILITY = 0.05
ESS_OPTIONS = {"method": "bulk"}, {"method": "tail", "prob": (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)}
CONSTANT_TOLERANCE = 1e-12  # Relative. The diagonal of a correlation matrix varies by rounding.


def measure_convergence(values: np.ndarray) -> dict[str, float]:
    """Return the least bulk or tail `ess` and the largest `r_hat` of `values`, an array (chain, draw, parameter)."""
    is_constant = np.ptp(values, axis=(0, 1)) <= CONSTANT_TOLERANCE * np.abs(values[0, 0])
    if is_constant.all() or not np.isfinite(values).all():
        return {"ess": 1.0, "r_hat": np.inf}
    series = np.ascontiguousarray(np.moveaxis(values, -1, 0)[~is_constant])
    with np.errstate(all="ignore"):
        # ArviZ takes milliseconds for each parameter, so a vectorized version of its statistics selects the worst.
        blocks = np.split(series, range(BLOCK_SIZE, len(series), BLOCK_SIZE))
        ranks = np.argsort(-np.hstack([_compute_screening_statistics(block) for block in blocks]))
        candidates = series[np.unique(ranks[:, :CANDIDATE_COUNT])]
        ess = np.nanmin([arviz.ess(draws, **options) for draws in candidates for options in ESS_OPTIONS])
        return {"ess": float(ess), "r_hat": float(np.max([arviz.rhat(draws) for draws in candidates]))}


def _compute_screening_statistics(series: np.ndarray) -> np.ndarray:
    """Return the longest autocorrelation time and the largest squared R-hat of each row of (parameter, chain, draw)."""
    parameter_count, chain_count, draw_count = series.shape
    halves = series[..., : draw_count // 2 * 2].reshape(parameter_count, 2 * chain_count, -1)
    lower, median, upper = np.quantile(halves, [TAIL_PROBABILITY, 0.5, 1 - TAIL_PROBABILITY], (1, 2), keepdims=True)
    scores, folded_scores = _compute_normal_scores(halves), _compute_normal_scores(np.abs(halves - median))
    times = [_compute_autocorrelation_time(each) for each in (scores, halves <= lower, halves <= upper)]
    ratios = [np.divide(*_compute_variances(each)) for each in (scores, folded_scores)]
    return np.array([np.fmax.reduce(times), np.fmax.reduce(ratios)])


def _compute_normal_scores(series: np.ndarray) -> np.ndarray:
    rows = series.reshape(len(series), -1)
    scores, count = np.empty(rows.shape), rows.shape[1]
    np.put_along_axis(scores, rows.argsort(), special.ndtri((np.arange(count) + 0.5) / count), axis=1)
    return scores.reshape(series.shape)


def _compute_variances(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the total variance, and the variance within chains."""
    total = series.var(axis=2).mean(axis=1) + series.mean(axis=2).var(axis=1, ddof=1)
    return total, series.var(axis=2, ddof=1).mean(axis=1)


def _compute_autocorrelation_time(series: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    length = series.shape[2]
    power = np.abs(fft.rfft(series - series.mean(axis=2, keepdims=True), 2 * length)) ** 2
    autocovariance = fft.irfft(power.mean(axis=1))[:, : length // 2 * 2] / length
    total, within = _compute_variances(series)
    correlation = 1 - (within[:, None] - autocovariance) / total[:, None]
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    return 2 * np.maximum(pairs, 0).sum(axis=1) - 1


def has_converged(run: dict) -> bool:
    """A run without an `ess` did not finish."""
    return (
        run.get("ess", 0) >= MIN_ESS
        and round(run["r_hat"], 2) <= MAX_R_HAT
        and run["divergent_fraction"] <= MAX_DIVERGENT_FRACTION
    )
