"""Learns a transform during warm-up, and keeps it only if the chains then mix faster.

The constants are empirical.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from srmc.adaptation.base import Window
from srmc.adaptation.costs import NOMINAL_DRAW_COUNT, TYPICAL_MAP_COST, Mixing, estimate_fit_cost, estimate_step_cost
from srmc.adaptation.preconditioner import move_to_transform
from srmc.adaptation.step_size import choose_initial_step_size, has_singular_bound
from srmc.adaptation.trajectory import has_local_step_size, set_trajectory_tuning
from srmc.engine.executor import Executor
from srmc.engine.state import SamplerState
from srmc.targets.layout import MAX_DESCRIBED_NAME_COUNT, Layout
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION
from srmc.transforms.triangular import MAX_BASIS_DIMENSION, TriangularMap

MIN_DRAW_COUNT, MAX_DRAW_COUNT = 128, 192  # For a fit, over all chains.
MIN_STEP_COUNT = 16  # In a window that is fitted.
MAX_NONSTATIONARY_STEP_COUNT = 64  # After it, a preconditioner that does not converge no longer delays the fit.
MAX_DRIFT_STEP_COUNT = 128  # Nor does a drift, which is then probably that of a scale along a funnel.
MAX_FIT_COUNT, MAX_ATTEMPT_COUNT = 3, 3
RETRY_STEP_FACTOR, MIN_RETRY_SAVING = 2, 10  # After a failed fit.
MAX_MISFIT_RATIO, MIN_MISFIT = 2, 0.3  # In the next window to that at the fitted draws, for the fit to be final.
SCREENED_PAIR_COUNT, MIN_NONLINEARITY = 32, 0.3  # Of the whitened score at the midpoints of pairs of draws.
MIN_LINEAR_MISFIT = 0.2  # The variance of the median whitened coordinate plus its score.
# Above this nonlinearity, which doubles by that dimension, a fit needs no promise to save its own time.
CLEAR_NONLINEARITY, COSTLY_DIMENSION = 0.7, 128
STRONG_NONLINEARITY, MIN_RELIABLE_STEP_COUNT, MIN_SAVING = 1.4, 64, 2  # The saving is in costs of a fit.
NOMINAL_GRADIENT_COUNT, NOMINAL_AUTOCORRELATION_TIME = 2, 1.5  # Of a draw with a map.
# The time per effective draw with the map to that without. If the chains mix well, it may cost a little more,
# since it also reaches necks that the window has not shown.
MAX_COST_RATIO, MAX_MIXING_COST_RATIO, MAX_MIXING_TIME = 0.6, 1.2, 4.0
# Of a scale parameter in a note: the sum of its squared coefficients, and the ratio of that to the largest.
MIN_NAMED_STRENGTH, MIN_NAMED_STRENGTH_RATIO = 0.3, 0.1


class LearningResult(NamedTuple):
    learning: "MapLearning | None"  # None once it has finished.
    sampler: SamplerState
    window_length: int | None = None  # For the next window, if the chains have moved to other coordinates.


@dataclass(frozen=True)
class MapLearning:
    fit_count: int = 0
    baseline: Mixing | None = None  # Without a map.
    attempt_count: int = 1
    is_accepted: bool = False  # The last fit has mixed faster than the baseline.
    min_step_count: int = 0  # For the next attempt, if warm-up should wait for it.

    def update(self, sampler: SamplerState, window: Window, executor: Executor, step_limit: float) -> LearningResult:
        """Warm-up has `step_limit` steps left, in which a new fit must be tested."""
        if sampler.transform and not self.fit_count:  # It is inherited, perhaps from other data.
            is_valid = not window.is_drifting and self._has_generalized(sampler, window)
            return LearningResult(None, sampler) if is_valid else _discard_map(self, sampler, window, executor)
        # The map was fitted far from the target's mass.
        if self.fit_count and window.is_drifting and sampler.step_count < MAX_DRIFT_STEP_COUNT:
            return _discard_map(self._retry(), sampler, window, executor)
        can_fit = self.fit_count < MAX_FIT_COUNT and step_limit >= _choose_window_length(sampler)
        can_fit &= self._can_use_window(window, sampler.step_count)
        if self.fit_count and (not can_fit or self._has_generalized(sampler, window)):
            if self.is_accepted or self._is_faster(window):
                return LearningResult(replace(self, is_accepted=True), sampler)
            return _discard_map(None, sampler, window, executor)
        if not can_fit or sampler.step_count < self.min_step_count or has_singular_bound(window.target, sampler):
            return LearningResult(self, sampler)
        indices = np.unique(np.linspace(0, window.records.draw_count - 1, MAX_DRAW_COUNT).astype(int))
        draws = window.get_unconstrained_draws(indices)
        if not self.fit_count and not self.min_step_count:
            nonlinearity = _measure_nonlinearity(window, draws)
            if not (nonlinearity > MIN_NONLINEARITY or _has_residual_correlation(window)):
                return LearningResult(None, sampler)
            if not _is_worth_fitting(window, nonlinearity):  # A longer window may yet show slow mixing.
                return LearningResult(self, sampler)
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):  # A fit that overflows is discarded.
            learned = self._fit_map(sampler, window, draws)
            moved = learned and _restart_tuning(move_to_transform(sampler, learned, window, executor))
            if learned and moved and all(np.isfinite(array).all() for array in moved.states.point):
                baseline = self.baseline or Mixing.measure(window)
                learning = MapLearning(self.fit_count + 1, baseline, self.attempt_count)
                return LearningResult(learning, moved, _choose_window_length(sampler))
        if not self.fit_count:
            return LearningResult(self._postpone(sampler, window), sampler)
        if self.is_accepted or self._is_faster(window):
            return LearningResult(None, sampler)
        return _discard_map(None, sampler, window, executor)

    def _retry(self) -> "MapLearning | None":
        """Later draws may be nearer to the target's mass."""
        return MapLearning(attempt_count=self.attempt_count + 1) if self.attempt_count < MAX_ATTEMPT_COUNT else None

    def _postpone(self, sampler: SamplerState, window: Window) -> "MapLearning | None":
        """A fit may fail because the chains do not agree yet. If they are slow, that is worth a longer warm-up."""
        dimension, retry = window.preconditioner.dimension, self._retry()
        is_slow = _estimate_saving(window) > MIN_RETRY_SAVING * estimate_fit_cost(dimension)
        if not (retry and is_slow and dimension <= MAX_BASIS_DIMENSION):
            return None
        return replace(retry, min_step_count=RETRY_STEP_FACTOR * sampler.step_count)

    def _can_use_window(self, window: Window, step_count: int) -> bool:
        records, is_late = window.records, step_count >= MAX_NONSTATIONARY_STEP_COUNT
        is_settled = not window.is_drifting or step_count >= MAX_DRIFT_STEP_COUNT
        is_settled &= window.has_converged or is_late or self.fit_count > 0
        length = len(records) * records.stride
        has_draws = length >= MIN_STEP_COUNT and length * records.array.shape[1] >= MIN_DRAW_COUNT
        return is_settled and has_draws and bool(np.ptp(records["position"], (1, 2)).all())

    def _has_generalized(self, sampler: SamplerState, window: Window) -> bool:
        from srmc.learning.map_fit import measure_misfit

        assert isinstance(sampler.transform, TriangularMap)
        w = window.preconditioner.unwhiten(window.positions)
        scores = window.preconditioner.unwhiten_score(window.scores)
        return measure_misfit(sampler.transform, w, scores) < MAX_MISFIT_RATIO * sampler.transform.misfit + MIN_MISFIT

    def _fit_map(self, sampler: SamplerState, window: Window, draws: np.ndarray) -> TriangularMap | None:
        from srmc.learning.map_fit import learn_map  # It imports Numba.

        rng = np.random.default_rng([*sampler.chains.prng_seed[0], self.fit_count])
        return learn_map(window.target.without_transform(), draws, rng)

    def _is_faster(self, window: Window) -> bool:
        assert self.baseline
        mixing, variances = Mixing.measure(window), window.unconstrained_positions.var((0, 1))
        time, baseline_time = (each.compute_autocorrelation_time(variances) for each in (mixing, self.baseline))
        cost = time * estimate_step_cost(window.target, mixing.gradients_per_step)
        baseline_cost = baseline_time * estimate_step_cost(window.target, self.baseline.gradients_per_step, 0)
        is_safer = time < MAX_MIXING_TIME or self.baseline.divergence_rate > mixing.divergence_rate
        return cost < (MAX_MIXING_COST_RATIO if is_safer else MAX_COST_RATIO) * baseline_cost


def _discard_map(
    learning: MapLearning | None, sampler: SamplerState, window: Window, executor: Executor
) -> LearningResult:
    sampler = _restart_tuning(move_to_transform(sampler, None, window, executor))
    return LearningResult(learning, sampler, _choose_window_length(sampler))


def _measure_nonlinearity(window: Window, draws: np.ndarray) -> float:
    """It is 0 for a normal target, whose score is affine."""
    indices = np.linspace(0, len(draws) - 1, 2 * SCREENED_PAIR_COUNT).astype(int)
    ends = draws[indices.reshape(2, SCREENED_PAIR_COUNT)]
    dimension = window.preconditioner.dimension
    ends[1, :, dimension:] = ends[0, :, dimension:]
    first, second, middle = np.split(window.target.evaluate_probes(np.concatenate([*ends, ends.mean(0)]))[1], 3)
    deviations = window.preconditioner.whiten_score((first + second) / 2 - middle)
    return float(np.sqrt(np.square(deviations).mean(0).max()))


def _has_residual_correlation(window: Window) -> bool:
    """A sparse map can whiten a normal target for which a low-rank preconditioner does not suffice."""
    is_low_rank = window.preconditioner.dimension > MAX_DENSE_DIMENSION
    return is_low_rank and bool(np.median(np.var(window.positions + window.scores, (0, 1))) > MIN_LINEAR_MISFIT)


def _is_worth_fitting(window: Window, nonlinearity: float) -> bool:
    dimension, records = window.preconditioner.dimension, window.records
    if window.second_half["divergent"].any() or nonlinearity > CLEAR_NONLINEARITY * (1 + dimension / COSTLY_DIMENSION):
        return True
    # A short window mostly shows the errors of an earlier preconditioner.
    is_reliable = nonlinearity > STRONG_NONLINEARITY or len(records) * records.stride >= MIN_RELIABLE_STEP_COUNT
    return is_reliable and _estimate_saving(window) > MIN_SAVING * estimate_fit_cost(dimension)


def _estimate_saving(window: Window) -> float:
    """Of a good map, in a run of nominal length."""
    target, mixing = window.target, Mixing.measure(window)
    time = mixing.compute_autocorrelation_time(window.unconstrained_positions.var((0, 1)))
    mapped_cost = estimate_step_cost(target, NOMINAL_GRADIENT_COUNT, TYPICAL_MAP_COST * target.schema.dimension)
    cost = time * estimate_step_cost(target, mixing.gradients_per_step)
    return NOMINAL_DRAW_COUNT * (cost - NOMINAL_AUTOCORRELATION_TIME * mapped_cost)


def _restart_tuning(sampler: SamplerState) -> SamplerState:
    refresh_count = 0.0 if has_local_step_size(sampler) else None
    sampler = set_trajectory_tuning(sampler, max_posterior_sd=1.0, momentum_refresh_count=refresh_count)
    return sampler.with_states(step_size=choose_initial_step_size(sampler))


def _choose_window_length(sampler: SamplerState) -> int:
    return max(MIN_STEP_COUNT, -(-MAX_DRAW_COUNT // sampler.chain_count))


def describe_map(layout: Layout, transform: TriangularMap) -> str:
    names = list(layout.shapes)
    variables = np.repeat(np.arange(len(names)), [columns.stop - columns.start for columns in layout.slices.values()])
    layers = filter(None, [transform, transform.centering])
    children, parents, coefficients = map(
        np.concatenate, zip(*(each.list_scale_terms() for each in layers), strict=True)
    )
    keys, indices = np.unique(variables[children] * len(names) + variables[parents], return_inverse=True)
    strengths = np.bincount(indices, coefficients**2, len(keys))
    limit = max(MIN_NAMED_STRENGTH, MIN_NAMED_STRENGTH_RATIO * strengths.max(initial=0))
    pairs = (divmod(keys[index], len(names)) for index in np.argsort(-strengths) if strengths[index] > limit)
    clauses = [f"{names[child]} scales with {names[parent]}" for child, parent in pairs if child != parent]
    details = "; ".join(clauses[:MAX_DESCRIBED_NAME_COUNT])
    return f"Warm-up learned a reparameterization{details and ': '}{details}."
