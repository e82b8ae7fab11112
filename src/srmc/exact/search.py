"""A* sampling (Maddison, Tarlow and Minka, 2014) and OS* (Dymetman, Bouchard and Carter, 2012).

Both transform a Poisson process. Trials arrive with the envelope as intensity, and each is mapped to a target time,
such that the mapped process has the target as intensity. Its first n points are then independent draws, and the time
of the last is distributed as Gamma(n) / Z. The negative log of a target time is the Gumbel value of the papers.

The constants are empirical. `benchmarks/exact.py` measures the resulting cost.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from srmc.estimators.mcse import Estimate
from srmc.exact.arguments import create_rng, validate_draw_count
from srmc.exact.bounds import BoundFunction, Lipschitz, build_bound
from srmc.exact.budget import EvaluationBudget
from srmc.exact.density import BatchedDensity, LogDensity
from srmc.exact.measures import Gaussian, validate_domain
from srmc.exact.partition import Partition
from srmc.types import PyTree

BASE_BATCH_SIZE = 256  # Trials in the first batches, or the square root of the draw count if that is smaller.
BATCH_GROWTH_DIVISOR = 16  # A batch has at least the evaluation count so far divided by this.
MAX_BATCH_SIZE, MAX_BATCH_DIVISOR = 2**18, 8  # Trials, or the draw count divided by the second if that is larger.
DRAW_COPY_COUNT = 4  # Of each point and its two times, for the memory check.
SUGGESTED_FIX = "The cost grows rapidly with the dimension and the looseness of `bound`. `srmc.sample` needs no bound."


@dataclass(frozen=True, eq=False)
class ExactDraws:
    """The result of `astar` and `os_star`.

    Attributes:
        draws: independent draws, shaped (draw, d).
        log_evidence: the log of the density's integral over the domain. Its standard error is about 1 / √draws.
        evaluations: the total number of evaluations of the density and the bound.
        bound_evaluations: the number of evaluations of the bound.
    """

    draws: np.ndarray = field(repr=False)
    log_evidence: Estimate
    evaluations: int
    bound_evaluations: int


def astar(
    log_density: LogDensity,
    low: ArrayLike = -np.inf,
    high: ArrayLike = np.inf,
    *,
    bound: BoundFunction | Lipschitz | None = None,
    prior: Gaussian | None = None,
    data: PyTree = None,
    draws: int = 1000,
    seed: int | None = None,
    max_evaluations: int | None = None,
) -> ExactDraws:
    """Return exact, independent draws from a low-dimensional density, by A* sampling.

    Args:
        log_density: `log_density(x)`, or `log_density(x, data)` if `data` is passed, written with `jax.numpy`.
            x has the shape (d,), also when d is 1.
        low, high: the corners of the domain, a hyperrectangle. They may be infinite if there is a `prior`.
        bound: None for interval arithmetic; `lipschitz(L)`; or `bound(low, high)`, written with `jax.numpy`, which
            is at least the log density on that hyperrectangle. It may take the data as a third argument.
        prior: `gaussian(mean, sd)`. The target is then this prior times exp(log_density), and the bound applies to
            `log_density` alone.
        data: as in `srmc.sample`.
        draws: the number of draws.
        seed: makes the result bit-identical on the same machine and version.
        max_evaluations: of the density and the bound in total. The default is ten million plus 100 per draw.

    Raises:
        InputError: if an argument is invalid, or the density has no finite bound.
        BrokenBound: if the log density exceeds its bound at an evaluated point.
        OutOfBudget: if `max_evaluations` or the memory limit is reached.
    """
    return _sample(run_astar, log_density, low, high, bound, prior, data, draws, seed, max_evaluations)


def os_star(
    log_density: LogDensity,
    low: ArrayLike = -np.inf,
    high: ArrayLike = np.inf,
    *,
    bound: BoundFunction | Lipschitz | None = None,
    prior: Gaussian | None = None,
    data: PyTree = None,
    draws: int = 1000,
    seed: int | None = None,
    max_evaluations: int | None = None,
) -> ExactDraws:
    """Return exact, independent draws by OS*, which refines a rejection envelope. The arguments are as for `astar`."""
    return _sample(run_os_star, log_density, low, high, bound, prior, data, draws, seed, max_evaluations)


def _sample(
    run_search: Callable[[Partition, int], tuple[np.ndarray, float]],
    log_density: LogDensity,
    low: ArrayLike,
    high: ArrayLike,
    bound: BoundFunction | Lipschitz | None,
    prior: Gaussian | None,
    data: PyTree,
    draw_count: int,
    seed: int | None,
    max_evaluations: int | None,
) -> ExactDraws:
    from scipy.special import digamma, polygamma

    low, high, measure = validate_domain(low, high, prior)
    validate_draw_count(draw_count, DRAW_COPY_COUNT * (len(low) + 2))
    rng = create_rng(seed)
    budget = EvaluationBudget.from_arguments(max_evaluations, draw_count, SUGGESTED_FIX)
    density = BatchedDensity.from_function(log_density, measure.compute_split_points(low, high), data)
    partition = Partition(density, build_bound(bound, density, low, high), measure, low, high, budget, rng)
    points, log_time = run_search(partition, int(draw_count))
    log_evidence = Estimate(float(digamma(draw_count) - log_time), float(np.sqrt(polygamma(1, draw_count))))
    return ExactDraws(points, log_evidence, budget.evaluation_count, budget.bound_evaluation_count)


def run_astar(partition: Partition, draw_count: int) -> tuple[np.ndarray, float]:
    """Return the draws, and the log target time of the last.

    A trial's target time is its arrival time multiplied by the ratio of the envelope to the density. The search keeps
    the `draw_count` earliest, and ends when no future arrival can precede them.
    """
    points, log_target_times = np.empty((0, partition.dimension)), np.empty(0)
    log_cutoff = np.inf  # The largest of the `draw_count` smallest log target times so far.
    while True:
        cell_indices, log_times = partition.draw_trials(_choose_batch_size(partition, draw_count))
        # A split lowers the upper bound, so a child's first arrivals fall in a period that its parent has covered.
        is_new = log_times + partition.upper_bounds[cell_indices] > partition.explored_log_times[cell_indices]
        is_needed = is_new & (log_times < log_cutoff)
        cell_indices, log_times = cell_indices[is_needed], log_times[is_needed]
        trial_points, log_densities = partition.evaluate_trials(cell_indices)
        log_gaps = partition.upper_bounds[cell_indices] - log_densities
        trial_log_target_times = log_times + log_gaps
        is_candidate = trial_log_target_times < log_cutoff
        points = np.concatenate([points, trial_points[is_candidate]])
        log_target_times = np.concatenate([log_target_times, trial_log_target_times[is_candidate]])
        if len(log_target_times) >= draw_count:
            earliest = np.argpartition(log_target_times, draw_count - 1)[:draw_count]
            points, log_target_times = points[earliest], log_target_times[earliest]
            log_cutoff = log_target_times[-1]
        if log_cutoff <= partition.log_time:
            return points[np.argsort(log_target_times)], log_cutoff
        partition.budget.remaining_draw_count = draw_count - int(np.sum(log_target_times <= partition.log_time))
        is_rejected = log_gaps > partition.rng.standard_exponential(len(cell_indices))
        partition.record_rejections(cell_indices[is_rejected])


def run_os_star(partition: Partition, draw_count: int) -> tuple[np.ndarray, float]:
    """Return the draws, and the log target time of the last. An accepted trial's target time is its arrival time."""
    budget, accepted_points = partition.budget, []
    while True:
        cell_indices, log_times = partition.draw_trials(_choose_batch_size(partition, draw_count))
        points, log_densities = partition.evaluate_trials(cell_indices)
        log_gaps = partition.upper_bounds[cell_indices] - log_densities
        is_rejected = log_gaps > partition.rng.standard_exponential(len(cell_indices))
        accepted_indices = np.flatnonzero(~is_rejected)[: budget.remaining_draw_count]
        accepted_points.append(points[accepted_indices])
        budget.remaining_draw_count -= len(accepted_indices)
        if not budget.remaining_draw_count:
            return np.concatenate(accepted_points), log_times[accepted_indices[-1]]
        partition.record_rejections(cell_indices[is_rejected])


def _choose_batch_size(partition: Partition, draw_count: int) -> int:
    """Return a trial count that amortizes the overhead of a batch, but lets later trials benefit from the splits."""
    budget = partition.budget
    completed_count = draw_count - budget.remaining_draw_count
    preferred_size = max(
        len(partition) * partition.min_rejections_before_split // 2,
        completed_count // 2,
        budget.density_evaluation_count // BATCH_GROWTH_DIVISOR,
        min(math.isqrt(draw_count), BASE_BATCH_SIZE),
    )
    # An overestimate, since it uses the acceptance rate so far, which splits increase.
    required_trial_count = budget.remaining_draw_count * (budget.density_evaluation_count + 1) // (completed_count + 1)
    max_size = min(
        max(budget.remaining_draw_count, required_trial_count // 2),
        max(MAX_BATCH_SIZE, draw_count // MAX_BATCH_DIVISOR),
        budget.remaining_evaluation_count,
    )
    return max(1, min(preferred_size, max_size))
