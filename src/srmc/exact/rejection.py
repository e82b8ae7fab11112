"""Accept-reject sampling with a proposal that changes at each trial, and estimates that use the rejected points."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from srmc.errors import InputError
from srmc.estimators.mcse import MIN_DRAW_COUNT, Estimate
from srmc.exact.arguments import create_rng, validate_draw_count
from srmc.exact.batching import evaluate_rows
from srmc.exact.bound_check import check_bound
from srmc.exact.budget import EvaluationBudget
from srmc.exact.density import BatchedDensity, LogDensity
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.memory import get_memory_limit
from srmc.tracing.index_check import check_indices
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.tracing.user_functions import accepts_argument_count, call_user_function
from srmc.types import PyTree
from srmc.validation import require_integer

ELEMENTS_PER_DRAW = 16  # For the memory check before the dimension is known. Empirical.
BYTES_PER_RECORD_COLUMN = 16  # A float64, and its copy when the records are concatenated.
SUGGESTED_FIX = (
    "Acceptance is guaranteed only if the sum of the scales diverges. A proposal closer to the target allows larger "
    "scales."
)


class TrialRecords(NamedTuple):
    """Proposed points (trial, d), with the log density, acceptance probability and outcome of each."""

    points: np.ndarray
    log_density: np.ndarray
    acceptance: np.ndarray
    is_accepted: np.ndarray


@dataclass(frozen=True, eq=False)
class AcceptedDraws:
    """The result of `accept_reject`.

    Attributes:
        draws: independent draws, shaped (draw, d).
        trials: the trial count of each draw.
        tried: the records of all trials.
        evaluations: of the log density.
    """

    draws: np.ndarray = field(repr=False)
    trials: np.ndarray = field(repr=False)
    tried: TrialRecords = field(repr=False)
    evaluations: int

    def estimate(self, f: Callable[[jax.Array], ArrayLike] | None = None) -> Estimate:
        """Estimate E f(x) from all trials, weighted by acceptance probability. f takes one draw and defaults to x.

        This removes the variance of the accept decisions, for any sequence of proposals. The weights are at most 1.
        """
        has_weight = self.tried.acceptance > 0
        points, weights = self.tried.points[has_weight], self.tried.acceptance[has_weight]
        values = points if f is None else _evaluate_function(f, points)
        mean = np.average(values, 0, weights)
        draw_count = len(self.draws)
        if draw_count < MIN_DRAW_COUNT:
            return Estimate(mean, np.nan * mean)
        sum_variance = np.tensordot(weights**2, (values - mean) ** 2, 1) * draw_count / (draw_count - 1)
        return Estimate(mean, np.sqrt(sum_variance) / weights.sum())


def accept_reject(
    log_density: LogDensity,
    proposal: Callable[..., tuple[Any, float]],
    *,
    data: PyTree = None,
    draws: int = 1000,
    seed: int | None = None,
    max_trials: int = 100_000,
    max_evaluations: int | None = None,
) -> AcceptedDraws:
    """Return exact, independent draws by accept-reject sampling. Each trial is one batch over the pending draws.

    Args:
        log_density, data, draws, seed, max_evaluations: as for `astar`.
        proposal: `proposal(trial)`, for trial = 1, 2, ..., returns a frozen SciPy distribution g, or any object with
            `rvs` and `logpdf`, and a scalar `log_scale`, such that log_scale + log_density ≤ log g everywhere.
            An adaptive proposal takes a second argument: the previous trial's `TrialRecords`, or None at trial 1.
        max_trials: per draw.
    """
    validate_draw_count(draws, ELEMENTS_PER_DRAW)
    rng = create_rng(seed)
    budget = EvaluationBudget.from_arguments(max_evaluations, draws, SUGGESTED_FIX)
    require_integer("max_trials", max_trials)
    if not (callable(proposal) and (accepts_argument_count(proposal, 1) or accepts_argument_count(proposal, 2))):
        raise InputError(f"proposal must be a function of the trial number, got {proposal!r}.")
    is_adaptive = not accepts_argument_count(proposal, 1)
    memory_limit = get_memory_limit()
    pending_indices = np.arange(draws)
    records: list[TrialRecords] = []
    accepted_indices = []  # For each trial, the draws that it completed.
    for trial in range(1, max_trials + 1):
        budget.add_evaluations(density_count=len(pending_indices))
        previous_records = records[-1] if records else None
        envelope = proposal(trial, previous_records) if is_adaptive else proposal(trial)
        points, upper_bounds = _draw_proposals(envelope, len(pending_indices), rng)
        if not records:
            density = BatchedDensity.from_function(log_density, points[0], data)
            dimension = points.shape[1]
        if points.shape[1] != dimension:
            raise InputError(f"proposal has dimension {points.shape[1]} at trial {trial}, but {dimension} at trial 1.")
        column_count = dimension + len(TrialRecords._fields) - 1
        if BYTES_PER_RECORD_COLUMN * column_count * budget.evaluation_count > memory_limit:
            raise budget.build_memory_error(f"{budget.evaluation_count:,} trials")
        log_densities = density(points)
        suggested_fix = f"Decrease the log_scale of trial {trial}, or widen its proposal."
        check_bound(points, log_densities, upper_bounds, suggested_fix)
        acceptance_probabilities = np.exp(np.minimum(log_densities - upper_bounds, 0))
        is_accepted = rng.random(len(points)) < acceptance_probabilities
        records.append(TrialRecords(points, log_densities, acceptance_probabilities, is_accepted))
        accepted_indices.append(pending_indices[is_accepted])
        pending_indices = pending_indices[~is_accepted]
        budget.remaining_draw_count = len(pending_indices)
        if not budget.remaining_draw_count:
            return _build_result(records, accepted_indices)
    raise budget.build_limit_error("max_trials", max_trials)


def _build_result(records: list[TrialRecords], accepted_indices: list[np.ndarray]) -> AcceptedDraws:
    all_records = TrialRecords(*map(np.concatenate, zip(*records, strict=True)))
    trial_counts = np.repeat(np.arange(1, len(records) + 1), list(map(len, accepted_indices)))
    # Sort by draw index. In the order of acceptance, the position of a draw would depend on its proposal.
    order = np.argsort(np.concatenate(accepted_indices))
    draws = all_records.points[all_records.is_accepted][order]
    return AcceptedDraws(draws, trial_counts[order], all_records, len(all_records.points))


def _draw_proposals(envelope: tuple[Any, float], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Validate what `proposal` returned. Return points (count, d), and the upper bound on the log density at each."""
    is_pair = isinstance(envelope, tuple) and len(envelope) == 2
    distribution, log_scale = envelope if is_pair else (envelope, math.nan)
    if isinstance(log_scale, np.ndarray | jax.Array) and log_scale.ndim == 0:
        log_scale = log_scale.item()
    is_finite = isinstance(log_scale, Real) and math.isfinite(log_scale)
    if not (hasattr(distribution, "rvs") and hasattr(distribution, "logpdf") and is_finite):
        raise InputError(
            "proposal must return a distribution with `rvs` and `logpdf`, and a finite log scale, "
            f"such as `scipy.stats.norm(0, 2), -1.5`, got {envelope!r}."
        )
    variates = distribution.rvs(size=count, random_state=rng)
    points = np.asarray(variates, float).reshape(count, -1)
    log_proposal = np.ravel(distribution.logpdf(variates))
    if len(log_proposal) != count or not (np.isfinite(points).all() and (log_proposal > -np.inf).all()):
        raise InputError("The proposal must draw finite points, and its `logpdf` must return one value per point.")
    return points, log_proposal - log_scale


def _evaluate_function(f: Callable[[jax.Array], ArrayLike], points: np.ndarray) -> np.ndarray:
    if not (callable(f) and accepts_argument_count(f, 1)):
        raise InputError(f"f must be a function of one draw, got {f!r}.")
    with use_dtype("float64"):
        point_type = jax.ShapeDtypeStruct(points.shape[1:], float)
        traced = trace_function(lambda _, x: jnp.asarray(call_user_function("f", f, x), float), [], point_type)
        check_indices("f", traced, points[0])
    return evaluate_rows(TracedFunction.__call__, traced, points)
