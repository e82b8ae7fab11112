"""Draws from unnormalized log weights, by the Gumbel-max trick."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.exact.arguments import create_rng, validate_draw_count, validate_vector
from srmc.validation import require_integer

BATCH_MAX_ELEMENTS = 2**18  # Gumbel variates that `top_k` holds at one time. Empirical.


class GumbelMaxResult(NamedTuple):
    indices: np.ndarray
    values: np.ndarray  # The log weights at `indices`, plus Gumbel noise.


class RaceResult(NamedTuple):
    order: np.ndarray
    log_times: np.ndarray  # In increasing order.


def gumbel_max(log_weights: ArrayLike, *, draws: int = 1, seed: int | None = None) -> GumbelMaxResult:
    """Return the index and the value of the maximum of the log weights plus Gumbel noise, each shaped (draw,).

    The index has a probability proportional to its weight, and the value is an independent Gumbel(log Z). They are
    drawn separately, so the time per draw is logarithmic in the number of weights.
    """
    log_weights = _validate_log_weights(log_weights)
    validate_draw_count(draws, elements_per_draw=3)
    rng = create_rng(seed)
    indices, log_normalizer = draw_categorical(rng, log_weights, draws)
    return GumbelMaxResult(indices, rng.gumbel(log_normalizer, size=draws))


def top_k(log_weights: ArrayLike, k: int, *, draws: int = 1, seed: int | None = None) -> GumbelMaxResult:
    """Return the k largest log weights plus Gumbel noise, shaped (draw, k): an ordered sample without replacement."""
    log_weights = _validate_log_weights(log_weights)
    require_integer("k", k)
    support = np.flatnonzero(log_weights > -np.inf)
    if k > len(support):
        raise InputError(f"k must be at most the number of positive weights, {len(support)}, got {k}.")
    validate_draw_count(draws, elements_per_draw=2 * k)
    rng = create_rng(seed)
    # Subtract the maximum, so that the noise is not lost to rounding at a large offset.
    max_log_weight = log_weights.max()
    log_weight_gaps = max_log_weight - log_weights[support]
    indices, values = np.empty((draws, k), int), np.empty((draws, k))
    batch_size = max(1, BATCH_MAX_ELEMENTS // len(support))
    for start in range(0, draws, batch_size):
        stop = min(start + batch_size, draws)
        log_times = log_weight_gaps - rng.gumbel(size=(stop - start, len(support)))
        selected = np.argpartition(log_times, k - 1)[:, :k]
        order = np.take_along_axis(log_times, selected, 1).argsort()
        selected = np.take_along_axis(selected, order, 1)
        indices[start:stop] = support[selected]
        values[start:stop] = max_log_weight - np.take_along_axis(log_times, selected, 1)
    return GumbelMaxResult(indices, values)


def race(log_weights: ArrayLike, *, draws: int = 1, seed: int | None = None) -> RaceResult:
    """Sort the indices by independent arrival times Exp(1) / weight, shaped (draw, rank). Zero weights are omitted."""
    support_size = int((_validate_log_weights(log_weights) > -np.inf).sum())
    order, values = top_k(log_weights, support_size, draws=draws, seed=seed)
    return RaceResult(order, -values)


def draw_categorical(rng: np.random.Generator, log_weights: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Return `count` independent indices with probabilities proportional to the weights, and the log of their sum."""
    max_log_weight = log_weights.max()
    cumulative_weights = np.cumsum(np.exp(log_weights - max_log_weight))
    total_weight = cumulative_weights[-1]
    indices = cumulative_weights.searchsorted((1 - rng.random(count)) * total_weight)
    return indices, max_log_weight + np.log(total_weight)


def _validate_log_weights(log_weights: ArrayLike) -> np.ndarray:
    vector = validate_vector("log_weights", log_weights)
    if not np.isfinite(vector.max()):
        raise InputError("log_weights must be finite, or -inf for a weight of zero, and at least one must be finite.")
    return vector
