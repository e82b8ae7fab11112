"""Fits one mode's proposal to the evaluated points. The constants are empirical.

The regression is fitted first. The mixture is then fitted to importance samples of the regression, which cost no call.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from srmc.surrogate.link import Link
from srmc.surrogate.mixture import StudentMixture
from srmc.surrogate.proposal import Candidates, ModeProposal, Thinning
from srmc.surrogate.regression import Regression, compute_typical_depth
from srmc.surrogate.weights import clip_weights, compute_ess, resample, scale_to_ess

CANDIDATE_COUNT, FITTED_POINT_COUNT = 4096, 2048
RESAMPLED_COUNT, PROPOSED_COUNT = 384, 128  # The points that set the link and the regression's scale.
MAX_COMPONENT_COUNT, POINTS_PER_PARAMETER = 10, 2
MIN_CLIPPED_ESS, MIN_CLIPPED_ESS_PER_DIMENSION = 200, 10
MAX_ITERATION_COUNT, MAX_INACCURATE_ITERATION_COUNT = 10, 3
SUFFICIENT_ESS, MIN_ESS_GROWTH = CANDIDATE_COUNT / 5, 1.2
MAX_DEGENERATE_ESS, MIN_LAPLACE_ESS = 20, 100
EXACT_ERROR, ACCURATE_ERROR, MAX_USEFUL_ERROR = 1e-3, 0.1, 0.3  # Of the regression, in log density.
MAX_INFEASIBLE_FRACTION = 0.03  # Of the points within the walls. More show a boundary of another shape.
TRUSTED_QUANTILE = 0.9  # Of the points' ratios to the last mixture.
FLATTENING, EXPLORATION, FLATTENING_DECAY, FLATTENED_DEPTH = 0.7, 0.5, 0.4, 8.0  # See `flatten_weights`.
MIN_KEPT_FRACTION = 0.07  # Of the candidates. It bounds the time per draw.
MIN_SATURATED_FRACTION, CEILING_COUNT = 0.002, 16
TAIL_FRACTION, TAIL_FRACTION_PER_ERROR = 0.1, 0.4  # The floor, relative to the mean probability of being kept.

IsCovered = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Whether another mode explains these log densities.


class Points(NamedTuple):
    positions: np.ndarray
    log_densities: np.ndarray
    log_weights: np.ndarray  # From `flatten_weights`.


class ModeFit(NamedTuple):
    proposal: ModeProposal
    explorer: ModeProposal  # It has more mass in the tails, where the regression needs points.
    draws: np.ndarray  # Of the regression.


def flatten_weights(
    log_densities: np.ndarray, log_proposals: np.ndarray, peak: float, dimension: int, min_ess: float
) -> np.ndarray:
    """Weights for the target mixed with a power of it, which reaches farther along a ridge than any draw does."""
    exponent = 1 - FLATTENING / dimension**FLATTENING_DECAY
    deficits = peak - log_densities
    # A power of a heavy tail may be improper, so it applies only down to some depth.
    excess = np.maximum(deficits - compute_typical_depth(dimension) - FLATTENED_DEPTH, 0)
    flattened = -exponent * deficits - (1 - exponent) * excess
    return np.logaddexp(*(clip_weights(each - log_proposals, min_ess) for each in (flattened, log_densities)))


def fit_mode(
    previous: ModeProposal, points: Points, bound_counts: np.ndarray, is_covered: IsCovered, rng: np.random.Generator
) -> ModeFit:
    resampled = resample(points.positions, points.log_weights, RESAMPLED_COUNT, rng)
    typical = np.r_[resampled, previous.draw(rng, PROPOSED_COUNT)]
    link, regression = _fit_regression(previous, points, typical, bound_counts, rng)
    peak = np.max(points.log_densities - link.apply(points.positions)[1])
    mode = previous._replace(link=link, regression=regression)
    dimension, error = len(bound_counts), regression.error
    trusted = TrustRegion.create(previous, points, peak, error)
    min_ess = max(MIN_CLIPPED_ESS, MIN_CLIPPED_ESS_PER_DIMENSION * dimension)

    def weigh_candidates(candidates: Candidates) -> tuple[np.ndarray, float]:
        is_excluded = is_covered(candidates.positions, candidates.predicted + candidates.log_jacobians)
        predicted = np.where(is_excluded, -np.inf, trusted.limit_predictions(candidates))
        log_weights = flatten_weights(predicted, candidates.log_mixture, trusted.peak, dimension, min_ess)
        return scale_to_ess(log_weights), compute_ess(predicted - candidates.log_mixture)

    positions = previous.link.invert(previous.mixture.draw(rng, CANDIDATE_COUNT))
    candidates = mode.assess(positions := positions[np.isfinite(positions).all(1)])
    candidates = candidates._replace(log_mixture=previous.compute_log_mixture(positions) - candidates.log_jacobians)
    log_weights, ess = weigh_candidates(candidates)
    # The less accurate the regression is, the more the evaluated points count.
    point_log_weights = scale_to_ess(points.log_weights) + math.log(min(1, (error + EXACT_ERROR) / ACCURATE_ERROR))
    for iteration in range(MAX_ITERATION_COUNT if error < ACCURATE_ERROR else MAX_INACCURATE_ITERATION_COUNT):
        needs_laplace = iteration == 0 and ess < MAX_DEGENERATE_ESS and error < MAX_USEFUL_ERROR
        if not (mixture := _approximate_regression(mode, rng) if needs_laplace else None):
            pooled = np.r_[log_weights - math.log1p(error**2), point_log_weights]
            count = int(compute_ess(pooled) / (POINTS_PER_PARAMETER * math.comb(dimension + 2, 2)))
            fitted = resample(np.r_[candidates.positions, points.positions], pooled, FITTED_POINT_COUNT, rng)
            mixture = StudentMixture.fit(link.apply(fitted)[0], min(max(count, 1), MAX_COMPONENT_COUNT), rng)
        mode, previous_ess = mode._replace(mixture=mixture), ess
        candidates = mode.draw_candidates(rng, CANDIDATE_COUNT)
        log_weights, ess = weigh_candidates(candidates)
        if ess > SUFFICIENT_ESS or MIN_CLIPPED_ESS < ess < MIN_ESS_GROWTH * previous_ess:
            break
    exponents = 1, 1 - EXPLORATION / dimension**FLATTENING_DECAY
    proposal, explorer = (mode._replace(thinning=_calibrate_thinning(candidates, each, error)) for each in exponents)
    return ModeFit(
        proposal, explorer, resample(candidates.positions, log_weights, RESAMPLED_COUNT, rng) if ess else resampled
    )


def _fit_regression(
    previous: ModeProposal, points: Points, typical: np.ndarray, bound_counts: np.ndarray, rng: np.random.Generator
) -> tuple[Link, Regression]:
    """Try the link under which the draws are most normal, and the parameters' own scales. Keep the more accurate."""
    fits, link = [], Link.fit(typical, bound_counts)
    for counts in np.unique([link.bound_counts, bound_counts], axis=0):
        earlier = previous.regression if np.array_equal(counts, previous.link.bound_counts) else None
        candidate = previous.link if earlier else link._replace(bound_counts=counts)
        linked, log_jacobians = candidate.apply(points.positions)
        values = points.log_densities - log_jacobians
        fits.append((candidate, Regression.fit(linked, values, candidate.apply(typical)[0], earlier, rng)))
    link, regression = min(fits, key=lambda fit: fit[1].error)
    is_inside = previous.walls.contains(points.positions)
    if np.sum(~(is_feasible := np.isfinite(points.log_densities[is_inside]))) > MAX_INFEASIBLE_FRACTION * len(
        is_feasible
    ):
        regression = regression.with_feasibility(link.apply(points.positions[is_inside])[0], is_feasible, rng)
    return link, regression


class TrustRegion(NamedTuple):
    """An inexact regression has spurious peaks beyond its points. They must not attract the mixture."""

    previous: ModeProposal
    peak: float  # The highest evaluated log density.
    log_max_ratio: float  # To the previous mixture.

    @classmethod
    def create(cls, previous: ModeProposal, points: Points, peak: float, error: float) -> "TrustRegion":
        if error < EXACT_ERROR:
            return cls(previous, peak, math.inf)
        log_ratios = points.log_densities - previous.compute_log_mixture(points.positions)
        level = np.quantile(log_ratios[np.isfinite(log_ratios)], TRUSTED_QUANTILE)
        return cls(previous, peak, level + 1 - math.log(min(error, MAX_USEFUL_ERROR)))

    def limit_predictions(self, candidates: Candidates) -> np.ndarray:
        if self.log_max_ratio == math.inf:
            return candidates.predicted
        # The peak can exceed the highest point by a part of the typical depth. More than that is implausible.
        plausible = self.peak + 1 + candidates.positions.shape[1] / 4
        predicted = np.minimum(candidates.predicted, plausible - 2 * np.maximum(candidates.predicted - plausible, 0))
        log_mixture = self.previous.compute_log_mixture(candidates.positions) - candidates.log_jacobians
        return np.minimum(predicted, self.log_max_ratio + log_mixture)


def _approximate_regression(mode: ModeProposal, rng: np.random.Generator) -> StudentMixture | None:
    """Importance sampling adapts slowly in high dimensions, where Laplace's approximation is often good."""
    if not (mixture := mode.regression and mode.regression.approximate()):
        return None
    candidates = mode._replace(mixture=mixture).draw_candidates(rng, CANDIDATE_COUNT)
    return mixture if compute_ess(candidates.predicted - candidates.log_mixture) > MIN_LAPLACE_ESS else None


def _calibrate_thinning(candidates: Candidates, exponent: float, error: float) -> Thinning:
    """Choose the highest ceiling that keeps enough candidates."""
    log_ratios = exponent * candidates.predicted - candidates.log_mixture
    thinning, levels = Thinning(), np.sort(log_ratios[np.isfinite(log_ratios)])[::-1]
    if len(levels):
        ranks = np.geomspace(MIN_SATURATED_FRACTION * CANDIDATE_COUNT, len(levels), CEILING_COUNT).astype(int)
        ceilings = levels[np.unique(ranks.clip(1, len(levels))) - 1]
        fractions = np.exp(np.minimum(log_ratios - ceilings[:, None], 0)).mean(1)
        index = min(int(np.searchsorted(fractions, MIN_KEPT_FRACTION)), len(ceilings) - 1)
        floor = min(TAIL_FRACTION + TAIL_FRACTION_PER_ERROR * error, 1) * max(fractions[index], MIN_KEPT_FRACTION)
        thinning = Thinning(exponent, float(ceilings[index]), math.log(floor))
    kept_count = max(np.exp(thinning.compute_log_probability(candidates)).sum(), 1)
    return thinning._replace(log_mean=math.log(kept_count / CANDIDATE_COUNT))
