"""The structures that a map of a target may have: sparse, or dense in a basis. The constants are empirical."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from srmc.learning.centering import find_centering
from srmc.learning.curvature import probe_curvature
from srmc.learning.eigenbasis import find_eigenbasis
from srmc.learning.ordering import Node, choose_levels
from srmc.targets import Target
from srmc.targets.supports import Interval
from srmc.transforms.native_map import Evaluate, NativeMap
from srmc.transforms.triangular import MAX_BASIS_DIMENSION, Basis, TriangularMap

PROBED_DRAW_COUNT = 4
MIN_SCALE_NONNORMALITY, CONSTRAINED_SCALE_ODDS = 0.05, 10.0
MIN_CORRELATION, MIN_DENSE_DEGREE, MAX_SPARSE_DEGREE = 0.1, 6, 20  # A degree is the mean number of such neighbors.
MAX_GLOBAL_SCALE_COUNT, MIN_STRENGTH_RATIO = 6, 3.0  # The latter is to the strongest of the other coordinates.
HESSIAN_STEP = 0.01  # In conditional sds.


class Structure(NamedTuple):
    """The fields of a `TriangularMap` that its regressions take as given."""

    center: np.ndarray
    scale: np.ndarray
    scale_sds: np.ndarray  # `scale` for a coordinate that may be the log of a scale, and 0 for the others.
    levels: list[list[Node]]
    basis: Basis | None = None
    centering: TriangularMap | None = None

    def standardize(self, points: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values that the regressions fit and their scores, both shaped (coordinate, point)."""
        if self.centering:
            points = (native := NativeMap(self.centering)).map_inverse(points)
            scores = native.pull_back(points, scores)
        values, scores = ((points[:, : len(self.center)] - self.center) / self.scale).T, (scores * self.scale).T
        return (self.basis.inverse @ values, self.basis.matrix.T @ scores) if self.basis else (values, scores)


def propose_structures(
    target: Target, draws: np.ndarray, scores: np.ndarray, rng: np.random.Generator
) -> Iterator[Structure]:
    """Yield the most promising one first."""
    dimension = target.schema.dimension
    center, scale = np.median(draws[:, :dimension], 0), draws[:, :dimension].std(0)

    def compute_scores(draw: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        positions = np.tile(draw, (len(shifts), 1))
        positions[:, :dimension] += shifts * scale
        return target.evaluate(positions)[1] * scale

    functions = [partial(compute_scores, draw) for draw in rng.choice(draws, PROBED_DRAW_COUNT, replace=False)]
    curvature = probe_curvature(functions, np.median(np.abs(scores), 0) * scale, rng)
    strengths = curvature.compute_strengths(odds := _compute_scale_odds(target))
    is_scale = curvature.nonnormalities > np.minimum(MIN_SCALE_NONNORMALITY, scale / 4)
    degree = np.sum(curvature.correlations > MIN_CORRELATION) / dimension
    if degree > MIN_DENSE_DEGREE and dimension <= MAX_BASIS_DIMENSION:
        scales = _select_global_scales(strengths * is_scale, odds)
        with suppress(np.linalg.LinAlgError):
            yield _build_dense(target.evaluate, draws, scores, scales, rng)
    if degree < MAX_SPARSE_DEGREE:
        yield Structure(center, scale, scale * is_scale, list(choose_levels(curvature, strengths)))


def _compute_scale_odds(target: Target) -> np.ndarray:
    """A model's scale parameters tend to be constrained, and in small arrays."""
    odds = np.ones(target.schema.dimension)
    for name, columns in target.schema.unconstrained_layout.slices.items():
        support, size = target.schema.supports[name], max(columns.stop - columns.start, 1)
        is_constrained = not isinstance(support, Interval) or support.has_log_coordinates
        odds[columns] = (CONSTRAINED_SCALE_ODDS if is_constrained else 1) / np.sqrt(size)
    return odds


def _select_global_scales(strengths: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Many latent variables may act as scales too. Constrained parameters come first, and then small arrays."""
    is_preferred = next((mask for mask in (odds > 1, odds > np.median(odds)) if np.any(strengths * mask)), True)
    strengths = strengths * is_preferred
    order = np.argsort(-strengths)
    return order[: np.sum(strengths > MIN_STRENGTH_RATIO * strengths[order[MAX_GLOBAL_SCALE_COUNT]])]


def _choose_steps(scores: np.ndarray) -> np.ndarray:
    return HESSIAN_STEP / np.median(np.abs(scores), 0)


def _build_dense(
    evaluate: Evaluate, draws: np.ndarray, scores: np.ndarray, scales: np.ndarray, rng: np.random.Generator
) -> Structure:
    if centering := find_centering(lambda x: evaluate(x)[1], draws, _choose_steps(scores), scales, rng):
        native = NativeMap(centering)
        evaluate, draws = partial(native.evaluate, evaluate), native.map_inverse(draws)
        scores = native.pull_back(draws, scores)
    matrix, levels = find_eigenbasis(lambda w: evaluate(w)[1], draws, _choose_steps(scores), scales)
    center, scale = draws[:, : len(matrix)].mean(0), draws[:, : len(matrix)].std(0)
    scale_sds = scale * np.isin(np.arange(len(matrix)), scales)
    return Structure(center, scale, scale_sds, levels, Basis.from_matrix(matrix / scale[:, None]), centering)
