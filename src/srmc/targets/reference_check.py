"""Test that a reference's `log_prob` is the normalized density of its `sample`. The evidence is wrong otherwise.

Let f = exp(log_prob), and let g be any normalized density. For a valid reference, g/f at draws of `sample` and f/g at
draws of g each have a mean of at most 1. If g is close to the law of `sample`, then a wrong constant or a wrong shape
raises one of those means. Markov's inequality bounds the false positive rate whatever g is, so a poor fit costs only
power, and the test needs no gradient, no smoothness and no finite moment. The constants are empirical.
"""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial

import jax
import numpy as np

from srmc.errors import InputError
from srmc.runtime.compilation import compile_cached
from srmc.targets.copula import GaussianCopula
from srmc.targets.parameters import Parameters
from srmc.targets.reference import Prior, Reference
from srmc.targets.supports import Interval
from srmc.tracing.traced_function import TracedFunction
from srmc.types import PyTree

FALSE_POSITIVE_RATE = 1e-9  # Per test of one mean.
MAX_MEAN_RATIO = 1.01  # Of f/g and of g/f. It allows for rounding and for approximate samplers.
# The draws for fitting g. As many again are held out for the test.
MIN_DRAW_COUNT, MAX_DRAW_COUNT, DRAWS_MAX_ELEMENTS = 128, 4096, 2**20
MIN_FITTED_DRAW_COUNT = MIN_DRAW_COUNT // 2  # Of the draws within the coordinate limits.
COORDINATE_LIMIT_FRACTION = 0.8  # Of minus the log of the machine epsilon.
PRODUCT_WEIGHTS = np.r_[0.99, 0.5 ** np.arange(1, 9)]  # See `_has_excess_mean`.
REPORTED_QUANTILES = 0.1, 0.9  # Of log(f/g), in the error message.
CACHE_SIZE = 8  # In references.

_valid_references: deque[Hashable] = deque(maxlen=CACHE_SIZE)  # The cache keys of the last ones that passed.


def build_checked_reference(
    parameters: Parameters, reference: PyTree, log_density: TracedFunction, dtype: np.dtype
) -> Reference:
    """Build the reference, and raise `InputError` if it is invalid. An adapter's invalid prior gives the default."""
    traced = Reference.from_argument(parameters, reference, dtype)
    if reference is None or (mismatch := _find_mismatch(traced, parameters, log_density, dtype)) is None:
        return traced
    if isinstance(reference, Prior):
        return Reference.from_argument(parameters, None, dtype)
    raise InputError(
        f"The reference's `log_prob` is not the normalized log density of its `sample`: {mismatch}, and should be "
        "near 0. Include the normalizing constant, and give both methods the same distribution."
    )


def draw_from_reference(reference: Reference, parameters: Parameters) -> np.ndarray:
    """Return the same flat positions on every call."""
    draw_count = int(np.clip(DRAWS_MAX_ELEMENTS // parameters.flat_layout.size, MIN_DRAW_COUNT, MAX_DRAW_COUNT))
    seeds = np.arange(2 * draw_count, dtype=np.uint32)
    return np.asarray(compile_cached(_draw_batch, (), reference, seeds)(reference, seeds), float)


def _find_mismatch(
    reference: Reference, parameters: Parameters, log_density: TracedFunction, dtype: np.dtype
) -> str | None:
    """Return a description of how `log_prob` and `sample` disagree, or None. The result is deterministic."""
    if (cache_key := _compute_cache_key(reference)) in _valid_references:
        return None
    training_draws, held_out_draws = np.split(draw_from_reference(reference, parameters), 2)
    draw_count, limits = len(held_out_draws), _compute_coordinate_limits(parameters, dtype)
    training_draws = training_draws[(np.abs(training_draws) < limits).all(1)]
    if len(training_draws) < MIN_FITTED_DRAW_COUNT:
        return None
    with np.errstate(all="ignore"):
        copula = GaussianCopula.fit(parameters, training_draws)
        copula_draws = copula.draw_positions(np.random.default_rng(0), draw_count)
        positions = np.concatenate([held_out_draws, copula_draws]).astype(dtype)
        log_probs = _evaluate_method(Reference.log_prob, reference, positions)
        log_ratios = np.where(np.isnan(log_probs), -np.inf, log_probs) - copula.compute_log_prob(positions)
        is_inside = (np.abs(positions) < limits).all(1)
        if not _has_mismatch(log_ratios, is_inside):
            _valid_references.append(cache_key)
            return None
        # Where the target has no density, `log_prob` has no effect. The target is evaluated only if that may matter.
        has_density = np.isfinite(_evaluate_method(TracedFunction.__call__, log_density, positions))
        if not _has_mismatch(log_ratios, is_inside & has_density):
            return None
        low, high = np.quantile(log_ratios[is_inside], REPORTED_QUANTILES, method="nearest")
    return (
        f"`log_prob` minus the log density estimated from {draw_count:,} draws is mostly from {low:.2g} to {high:.2g}"
    )


def _compute_cache_key(reference: Reference) -> Hashable:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(reference):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
    return digest.digest(), reference.declared_log_prob.graph, reference.declared_draw.graph


def _has_mismatch(log_ratios: np.ndarray, is_inside: np.ndarray) -> bool:
    """Test log(f/g) at draws of `sample` followed by as many draws of g, within the region that `is_inside` marks."""
    log_ratios_f, log_ratios_g = np.split(log_ratios, 2)
    is_inside_f, is_inside_g = np.split(is_inside, 2)
    forward = np.where(is_inside_f, -log_ratios_f, -np.inf)
    reverse_inside = np.where(is_inside_g & (log_ratios_g < np.inf), log_ratios_g, -np.inf)
    # The mass of f outside the region is counted from the draws of `sample` that fall there.
    reverse_outside = np.where(is_inside_f, -np.inf, 0)
    reverse = np.logaddexp(reverse_inside, reverse_outside)
    return _has_excess_mean(forward) or _has_excess_mean(reverse)


def _draw_batch(reference: Reference, seeds: jax.Array) -> jax.Array:
    return jax.lax.map(lambda seed: reference.draw(jax.random.key(seed, impl="philox4x32")), seeds)


def _evaluate_method(
    method: Callable[..., jax.Array], instance: Reference | TracedFunction, positions: np.ndarray
) -> np.ndarray:
    program = compile_cached(_map_method, (method,), instance, positions)
    return np.asarray(program(instance, positions), float)


def _map_method(
    method: Callable[..., jax.Array], instance: Reference | TracedFunction, positions: jax.Array
) -> jax.Array:
    return jax.lax.map(partial(method, instance), positions)


def _compute_coordinate_limits(parameters: Parameters, dtype: np.dtype) -> np.ndarray:
    """Return the magnitude beyond which a coordinate's value may have been rounded or clipped to its bound."""
    limits = np.full(parameters.flat_layout.size, -COORDINATE_LIMIT_FRACTION * np.log(np.finfo(dtype).eps))
    for name, support in parameters.supports.items():
        if isinstance(support, Interval) and support.low is None and support.high is None:
            limits[parameters.flat_layout.slices[name]] = np.inf
    return limits


def _has_excess_mean(log_values: np.ndarray) -> bool:
    """Test independent nonnegative values for a mean above `MAX_MEAN_RATIO`.

    Under the null hypothesis the product of 1 + weight·(value - 1) has a mean of at most 1, for any weight in [0, 1].
    """
    weights = PRODUCT_WEIGHTS[:, None]
    # Clipping keeps a few draws that underflow in `log_prob` from deciding the test.
    log_values = np.minimum(log_values, math.log(len(log_values)) / 2) - math.log(MAX_MEAN_RATIO)
    log_products = np.logaddexp(np.log1p(-weights), np.log(weights) + log_values).sum(1)
    return bool(log_products.max() > math.log(len(weights) / FALSE_POSITIVE_RATE))
