"""The steps of learning a map from flat unconstrained draws. The constants are empirical."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from srmc.learning.conditional_fit import ConditionalFit, ConditionalFitter
from srmc.learning.ordering import Node
from srmc.learning.residuals import Regression, pull_back_scores
from srmc.learning.structures import Structure, propose_structures
from srmc.runtime.threads import parallel_map
from srmc.targets import Target
from srmc.transforms.conditionals import MAX_LOG_FACTOR
from srmc.transforms.native_map import NativeMap
from srmc.transforms.triangular import MAX_EXACT_MISFIT, TriangularMap

MIN_RATE, MAX_RATE = 0.03, 3.0  # Of an exponential. Below, it is linear. Above, its coordinate is probably no log.
TOTAL_TOLERANCE = 0.05  # Of the losses of all coordinates.
BLOCK_SIZE = 16  # Nodes that one thread fits in a row.
EXTRAPOLATION_COUNT = 2
MAX_NORMAL_MISFIT = 0.01  # A first fit that is this exact and has no scale terms needs no extrapolation.
EXTRAPOLATION_RADIUS = 3.5  # In sds.
MAX_NECK_DEPTH, MAX_RELATIVE_NECK_DEPTH = 7.0, 15.0  # In unconstrained units, and in sds.
MAX_INFLATION = 3.0  # Of the distance of a new point from the center, in sds.
SPREAD_FRACTION = 0.7  # Of the new points.
MAX_EXCESS_MISFIT = 0.05  # Of a point over the draws, at which its weight is halved.
HALF_WEIGHT_GAP, MIN_WEIGHT = 2.0, 0.02  # The former is below the log density of the median draw, in w.
MIN_SPREAD_WEIGHT = 0.3  # In a neck, a low density may only show that the map is still inaccurate there.
MAX_EXCESS_LOSS = 20.0  # Over 1, summed over the coordinates of the first fit. Above it, no refit will be good.
MAX_MISFIT = 100.0  # Per coordinate, at the draws. Above it, a fit has failed.
MAX_MISFIT_RATIO, MIN_MISFIT = 1.5, 0.2  # Of a new fit to the previous one, at the draws.


@dataclass(frozen=True)
class _MapFit:
    structure: Structure
    fits: dict[int, ConditionalFit]

    @property
    def rates(self) -> np.ndarray:
        sds = self.structure.scale_sds
        return sds * ((sds > MIN_RATE) & (sds < MAX_RATE))

    def refit(self, points: np.ndarray, scores: np.ndarray, extra_weights: np.ndarray) -> Self:
        """The points are draws, and then one for each of `extra_weights`."""
        draw_count, dimension, rates = len(points) - len(extra_weights), scores.shape[1], self.rates
        values, cotangents = np.zeros((2, 1 + 2 * dimension, len(points)))
        values[1 : 1 + dimension], cotangents[1 : 1 + dimension] = self.structure.standardize(points, scores)
        values[0], logs = 1, np.flatnonzero(rates)
        exponents = np.minimum(rates[logs, None] * values[1 + logs], MAX_LOG_FACTOR)
        values[1 + dimension + logs] = np.expm1(exponents) / rates[logs, None]
        tolerance, misfits, fits = TOTAL_TOLERANCE / dimension, np.zeros(len(points)), {}

        def build_regression(node: Node, weights: np.ndarray) -> Regression:
            row, exponential = 1 + node.coordinate, 1 + dimension + node.coordinate
            score = cotangents[row] + cotangents[exponential] * (1 + rates[node.coordinate] * values[exponential])
            return Regression(values[row], score, weights, values[self._list_inputs(node)])

        def fit_block(weights: np.ndarray, nodes: list[Node]) -> None:
            for node in nodes:
                scale_sds = self.structure.scale_sds[node.parents[: node.nonlinear_count]]
                fitter = ConditionalFitter(build_regression(node, weights), scale_sds, tolerance)
                fits[node.coordinate] = fitter.fit(self.fits.get(node.coordinate))

        for level in self.structure.levels:
            # A score is that of the marginal only at points where the earlier levels have become standard normal.
            excess, weights = np.maximum(misfits[draw_count:] - misfits[:draw_count].max(), 0), np.ones(len(points))
            weights[draw_count:] = np.fmax(extra_weights / (1 + excess / MAX_EXCESS_MISFIT), 0)
            blocks = [level[start : start + BLOCK_SIZE] for start in range(0, len(level), BLOCK_SIZE)]
            parallel_map(partial(fit_block, weights), blocks)
            for node in level:
                changes, residuals = pull_back_scores(build_regression(node, weights), *fits[node.coordinate][:2])
                cotangents[self._list_inputs(node)] += changes
                misfits += residuals**2
        return replace(self, fits=fits)

    def build_map(self) -> TriangularMap:
        center, scale, _, levels, basis, centering = self.structure
        nodes = [node for level in levels for node in level][::-1]
        fits, rates = [self.fits[node.coordinate] for node in nodes], self.rates
        terms, counts = np.concatenate([fit.terms for fit in fits]), [len(fit.terms) for fit in fits]
        terms[:, 1:] = np.concatenate(
            [np.array(self._list_inputs(node))[fit.terms[:, 1:]] for node, fit in zip(nodes, fits, strict=True)]
        )
        is_used = np.bincount(terms[:, 1:].ravel(), minlength=1 + 2 * len(rates))[1 + len(rates) :] > 0
        order, starts = np.array([node.coordinate for node in nodes]), np.cumsum([0, *counts])
        coefficients = np.concatenate([fit.coefficients for fit in fits])
        return TriangularMap(center, scale, rates * is_used, order, starts, terms, coefficients, basis, centering)

    def _list_inputs(self, node: Node) -> list[int]:
        exponentials = (1 + len(self.structure.center) + parent for parent in node.parents[: node.nonlinear_count])
        return [0, *(1 + parent for parent in node.parents), *exponentials]


class _Candidate(NamedTuple):
    fit: _MapFit
    transform: TriangularMap  # With its misfit.
    native: NativeMap
    w: np.ndarray  # Of the draws.

    @classmethod
    def from_fit(cls, fit: _MapFit, draws: np.ndarray, scores: np.ndarray) -> Self:
        w = (native := NativeMap(transform := fit.build_map())).map_inverse(draws)
        return cls(fit, transform._replace(misfit=measure_misfit(transform, w, native.pull_back(w, scores))), native, w)


@np.errstate(all="ignore")
def learn_map(target: Target, draws: np.ndarray, rng: np.random.Generator) -> TriangularMap | None:
    """Return None if the fit has failed. `target` has no transform."""
    log_densities, scores = target.evaluate(draws)
    for structure in propose_structures(target, draws, scores, rng):
        best = _Candidate.from_fit(_MapFit(structure, {}).refit(draws, scores, np.ones(0)), draws, scores)
        max_misfit = MAX_EXACT_MISFIT if structure.basis else MAX_MISFIT * scores.shape[1]  # No refit corrects a basis.
        if structure.basis is None or best.transform.misfit < max_misfit:
            break
    else:
        return None
    if sum(max(each.loss - 1, 0) for each in best.fit.fits.values()) > MAX_EXCESS_LOSS:
        return None
    is_normal = best.transform.misfit < MAX_NORMAL_MISFIT and not best.transform.compute_scale_strengths().any()
    for _ in range(0 if is_normal else EXTRAPOLATION_COUNT):
        fit, transform, native, w = best
        inner_map = NativeMap(transform._replace(centering=None)) if transform.centering else native
        points, is_spread = _extrapolate(transform, inner_map, w, rng)
        points, log_determinants = native.map_forward(points)
        point_log_densities, point_scores = target.evaluate_probes(points)
        gaps = np.median(log_densities + native.map_forward(w)[1]) - point_log_densities - log_determinants
        is_finite = np.isfinite(gaps) & np.isfinite(point_scores).all(1)
        weights = HALF_WEIGHT_GAP / (HALF_WEIGHT_GAP + np.maximum(gaps[is_finite], 0))
        weights = np.maximum(weights, np.where(is_spread[is_finite], MIN_SPREAD_WEIGHT, MIN_WEIGHT))
        refitted = fit.refit(np.r_[draws, points[is_finite]], np.r_[scores, point_scores[is_finite]], weights)
        candidate = _Candidate.from_fit(refitted, draws, scores)
        if candidate.transform.misfit < min(MAX_MISFIT_RATIO * transform.misfit + MIN_MISFIT, max_misfit):
            best = candidate
    return best.transform if best.transform.misfit < max_misfit else None


def measure_misfit(transform: TriangularMap, w: np.ndarray, scores: np.ndarray) -> float:
    """The Fisher divergence from a standard normal, given scores in w. It is inf on overflow."""
    residuals = (w[..., : scores.shape[-1]] - transform.center) / transform.scale + scores * transform.scale
    return float(np.nan_to_num(np.square(residuals).sum(-1).mean(), nan=np.inf, posinf=np.inf))


def _extrapolate(
    transform: TriangularMap, native: NativeMap, w: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return new points in w, and whether each has a more extreme scale. So the map holds where no draw has been."""
    center, scale, dimension = transform.center, transform.scale, len(transform.center)
    shuffled = rng.permuted(w[:, :dimension], axis=0)
    means, inflations = shuffled.mean(0), 1 + rng.random((len(w), 1)) * MAX_INFLATION / np.sqrt(dimension)
    w = np.c_[means + inflations * (shuffled - means), w[:, dimension:]]
    strengths = transform.compute_scale_strengths()
    rows = np.flatnonzero(rng.random(len(w)) * (strengths.sum() + 1) < SPREAD_FRACTION * strengths.sum())
    if len(rows):
        columns = rng.choice(dimension, len(rows), p=strengths / strengths.sum())
        w[rows, columns] = center[columns] + scale[columns] * rng.uniform(-1, 1, len(rows)) * EXTRAPOLATION_RADIUS
        # The fitted tail may be far too short, so half of them move in x. A neck lies along the longer tail.
        rows, columns = rows[::2], columns[::2]
        x, indices = native.map_forward(w[rows])[0], np.arange(len(rows))
        sds = np.fmax(scale, np.abs(x[:, :dimension] - center).max(0) / EXTRAPOLATION_RADIUS)  # The fit's may be wider.
        depths = rng.random(len(rows)) * np.minimum(MAX_NECK_DEPTH, MAX_RELATIVE_NECK_DEPTH * sds[columns])
        x[indices, columns] = center[columns] + depths * transform.compute_tail_signs()[columns]
        w[rows, columns] = native.map_inverse(x)[indices, columns]
        return w, np.isin(np.arange(len(w)), rows)
    return w, np.zeros(len(w), bool)
