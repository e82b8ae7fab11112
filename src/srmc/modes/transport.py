"""The mass around a peak, by importance sampling with an affine image of the draws. The constants are empirical."""

import math
from typing import NamedTuple

import numpy as np

from srmc.modes.peaks import are_behind_barriers, is_stationary
from srmc.modes.regions import BULK_RADIUS, MIN_MASS_RATIO, NEGLIGIBLE_LOG_MASS, Draws, Region, get_mass
from srmc.modes.search import ModeSearch
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION

FIT_DRAW_COUNT, ESTIMATE_DRAW_COUNT, ITERATION_COUNT = 16, 32, 5
INITIAL_SCALE = 1e-3  # Of the map. It is small, so that the first iteration stays in the basin of a narrow peak.
MAX_SYMMETRIC_SCORE_RATIO = 3  # Of a score after a flip of all signs, to the largest at some draws.
MAX_LOG_ODDS = 30  # Of the region to the draws. It prevents overflow.


class _AffineMap(NamedTuple):
    """z -> center + (z - origin)·scale, where `scale` is a diagonal (d,) or a matrix (d, d)."""

    origin: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    log_volume: float

    def apply(self, positions: np.ndarray) -> np.ndarray:
        return self.center + _multiply(positions - self.origin, self.scale)

    def compute_preimage_offsets(self, positions: np.ndarray) -> np.ndarray:
        """Return the preimages of `positions`, minus `origin`."""
        inverse = 1 / self.scale if self.scale.ndim == 1 else np.linalg.inv(self.scale)
        return _multiply(positions - self.center, inverse)


def estimate_transported_mass(search: ModeSearch, draws: Draws, peak: np.ndarray) -> Region | None:
    """Estimate the missed mass with a diagonal map, and also with dense ones if there are enough draws."""
    region = _estimate_mass(search, draws, peak, _fit_map(search, draws, peak, FIT_DRAW_COUNT, is_dense=False))
    dense_draw_count = 2 * search.dimension + FIT_DRAW_COUNT
    allows_dense = 1 < search.dimension <= MAX_DENSE_DIMENSION and dense_draw_count < len(draws.position)
    if allows_dense and ((region and region.is_mode) or is_stationary(search, peak)):
        dense_map = _fit_map(search, draws, peak, dense_draw_count, is_dense=True)
        signs = np.where(search.preconditioner.unwhiten(peak) * search.preconditioner.center < 0, -1.0, 1.0)
        maps = filter(None, [dense_map, _build_reflection(search, signs)])
        return max(region, *(_estimate_mass(search, draws, peak, each) for each in maps), key=get_mass)
    return region


def estimate_negated_mass(search: ModeSearch, draws: Draws) -> Region | None:
    """Of the draws with their signs flipped. It needs no peak, which an ascent in a curved mode may not reach."""
    preconditioner, signs = search.preconditioner, -np.ones(search.dimension)
    if search.dimension <= MAX_DENSE_DIMENSION:
        # A coordinate that is not part of the symmetry has a huge score after the flip.
        flipped_score = search.evaluate(preconditioner.whiten(-preconditioner.unwhiten(draws.position[:1])))[1]
        scores = np.abs(preconditioner.unwhiten_score(np.r_[flipped_score, draws.score[:ESTIMATE_DRAW_COUNT]]))
        signs[scores[0] > MAX_SYMMETRIC_SCORE_RATIO * scores[1:].max(0)] = 1
    reflection = _build_reflection(search, signs)
    if reflection is None or not are_behind_barriers(search, reflection.center[None])[0]:
        return None  # The images lie in the draws' own tail.
    return _estimate_mass(search, draws, reflection.center, reflection)


def _build_reflection(search: ModeSearch, signs: np.ndarray) -> _AffineMap | None:
    """Multiply the coordinates by `signs`. Both factors of a product can change their sign.

    No positive definite map takes a curved mode to its mirror image.
    """
    preconditioner, dimension = search.preconditioner, search.dimension
    if signs.min() > 0:
        return None
    if signs.max() < 0:
        return _AffineMap(np.zeros(dimension), preconditioner.whiten(-preconditioner.center), signs, 0.0)
    images = preconditioner.whiten(signs * preconditioner.unwhiten(np.eye(1 + dimension, dimension, -1)))
    return _AffineMap(np.zeros(dimension), images[0], images[1:] - images[0], 0.0)


def _fit_map(search: ModeSearch, draws: Draws, peak: np.ndarray, draw_count: int, is_dense: bool) -> _AffineMap:
    """Iterate until the scores of the images have the same regression on z as the scores of the draws.

    If the two modes have the same shape, the fixed point is a translation, even if that shape is not normal.
    """
    indices = _select_draw_indices(search, draws, draw_count)
    search = search.with_discrete_part(draws.get_discrete_parts(indices))
    positions, scores = draws.position[indices], draws.score[indices]
    origin = positions.mean(0)
    offsets = positions - origin

    def compute_precision_power(scores: np.ndarray, power: float) -> np.ndarray:
        if not is_dense:
            precision = -np.sum(offsets * scores, 0) / np.sum(offsets**2, 0)
            return np.where(precision > 0, precision, 1) ** power
        precision = -np.linalg.lstsq(offsets, scores)[0]
        eigenvalues, vectors = np.linalg.eigh((precision + precision.T) / 2)
        return vectors * np.where(eigenvalues > 0, eigenvalues, 1) ** power @ vectors.T

    source_precision_root = compute_precision_power(scores, 0.5)
    source_newton_step = _multiply(scores.mean(0), compute_precision_power(scores, -1))
    center = peak
    scale = INITIAL_SCALE * (np.eye(search.dimension) if is_dense else np.ones(search.dimension))
    candidates = []
    for _ in range(ITERATION_COUNT):
        log_volume = np.linalg.slogdet(scale)[1] if is_dense else np.log(scale).sum()
        affine_map = _AffineMap(origin, center, scale, log_volume)
        image_log_densities, image_scores = search.evaluate(affine_map.apply(positions))
        median_log_weight = np.median(image_log_densities - draws.log_density[indices]) + log_volume
        candidates.append((median_log_weight, affine_map))
        image_scores = _multiply(image_scores, scale.T)
        if not np.isfinite(image_scores).all():
            break
        covariance_root = compute_precision_power(image_scores, -0.5)
        newton_step = _multiply(_multiply(image_scores.mean(0), covariance_root), covariance_root)
        center = center + _multiply(newton_step, scale)
        scale = _multiply(_multiply(source_precision_root, covariance_root), scale)
        center = center - _multiply(source_newton_step, scale)
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _estimate_mass(search: ModeSearch, draws: Draws, peak: np.ndarray, affine_map: _AffineMap) -> Region | None:
    """Weight the images of a new selection of draws, because the map overfits those that it was fitted to."""
    indices = _select_draw_indices(search, draws, ESTIMATE_DRAW_COUNT)
    log_volume = affine_map.log_volume
    if not np.isfinite(log_volume):
        return None
    origins, log_densities = draws.position[indices], draws.log_density[indices]
    points = affine_map.apply(origins)
    image_log_densities, _ = search.with_discrete_part(draws.get_discrete_parts(indices)).evaluate(points)
    log_weights = image_log_densities - log_densities + log_volume
    log_prior_odds = np.clip(np.logaddexp.reduce(log_weights) - math.log(len(indices)), NEGLIGIBLE_LOG_MASS, 0)
    sd = draws.position.std(0)

    def is_in_region(positions: np.ndarray) -> np.ndarray:
        """Whether a normal fit to the draws is less dense there than its image, weighted by the image's mass."""
        preimages = affine_map.compute_preimage_offsets(positions) + affine_map.origin
        return np.square(preimages / sd).sum(1) + 2 * (log_volume - log_prior_odds) < np.square(positions / sd).sum(1)

    log_weights = np.where(is_in_region(points), log_weights, -np.inf)
    # Clip the largest weight to the second largest, because one outlier would otherwise cause a false positive.
    log_weights = np.minimum(log_weights, np.sort(log_weights)[-2])
    log_total = np.logaddexp.reduce(log_weights)
    odds = np.exp(min(log_total - math.log(len(indices)), MAX_LOG_ODDS))
    draw_fraction = is_in_region(draws.position).mean()
    if not odds > MIN_MASS_RATIO * draw_fraction + math.exp(NEGLIGIBLE_LOG_MASS):
        return None
    mass = (odds - draw_fraction) / (1 + odds - draw_fraction)
    is_narrow_mode = log_volume < 0 and np.median(log_weights + log_densities) - log_volume > draws.log_density.max()
    is_mode = bool(np.linalg.norm(affine_map.center) > BULK_RADIUS or is_narrow_mode)
    is_near_peak = np.square(affine_map.compute_preimage_offsets(peak)).mean() < 1
    center = peak if is_near_peak else affine_map.center
    return Region(float(mass), points, origins, np.exp(log_weights - log_total), center, is_mode)


def _select_draw_indices(search: ModeSearch, draws: Draws, count: int) -> np.ndarray:
    return search.rng.choice(len(draws.position), count, replace=count > len(draws.position))


def _multiply(rows: np.ndarray, diagonal_or_matrix: np.ndarray) -> np.ndarray:
    return rows * diagonal_or_matrix if diagonal_or_matrix.ndim == 1 else rows @ diagonal_or_matrix
