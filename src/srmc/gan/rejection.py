"""Discriminator rejection sampling (Azadi et al., arXiv:1810.06758). The constants are empirical."""

import math

import numpy as np

from srmc.errors import InputError
from srmc.gan.proposals import PILOT_SIZE, PriorProposals
from srmc.gan.samples import Samples
from srmc.gan.target import LatentTarget
from srmc.validation import require_in_range, require_integer

EPSILON = 1e-6  # In units of the logit. It keeps F finite at the bound.
BOUND_TOLERANCE = 1e-5  # The relative rounding error by which a logit may exceed `bound`.
MIN_ACCEPTED_COUNT = 30  # Without `bound`, the largest logit is almost always accepted, so it must be one of many.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = PILOT_SIZE // 8, 2**16  # Proposals. The maximum grows with the accepted count.
COUNT_LIMIT_Z_SCORE, COUNT_LIMIT_OFFSET = 4, 10  # An upper confidence limit on a Poisson count k is k + z·√k + offset.


def reject(
    target: LatentTarget,
    n: int,
    *,
    bound: float | None = None,
    gamma: float = 0.0,
    percentile: float | None = None,
    max_evaluations: int = 10**8,
    seed: int | None = None,
) -> Samples:
    """Draw n samples by accepting generated ones with probability sigmoid(F - γ). It needs no gradient.

    F = logit - M - log(1 - exp(logit - M - 1e-6)), where M is the maximum logit. At γ = 0 the sampler is exact.

    Args:
        bound: M, if it is known. The default is the largest logit so far. Whenever that increases, the accepted
            samples are retested with their original random numbers.
        gamma: γ. A negative value increases the acceptance rate, and biases the samples toward the generator.
        percentile: sets γ to this percentile of F in a pilot sample, such as 95. This also changes the target.
        max_evaluations: `InputError` is raised as soon as the acceptance rate shows that n samples would need more.
    """
    require_in_range("gamma", gamma, -math.inf)
    require_integer("max_evaluations", max_evaluations)
    if bound is not None:
        require_in_range("bound", bound, -math.inf)
    if percentile is not None:
        require_in_range("percentile", percentile, 0, 100)
        if gamma:
            raise InputError("Pass gamma or percentile, not both: percentile sets gamma.")
    proposals = PriorProposals(target, n, seed)
    latents, logits = proposals.draw_pilot()
    percentile_logit = None if percentile is None else np.percentile(logits[np.isfinite(logits)], percentile)
    required_count = max(n, MIN_ACCEPTED_COUNT) if bound is None else n
    max_logit, noise = -math.inf, np.empty(0)
    while True:
        max_logit = max(max_logit, logits.max())
        if bound is not None and max_logit > bound + BOUND_TOLERANCE * (1 + abs(bound)):
            raise InputError(f"A logit of {max_logit:.7g} is above bound={bound}. Increase `bound`, or omit it.")
        upper_bound = max_logit if bound is None else bound
        shift = gamma if percentile_logit is None else _compute_log_odds(percentile_logit, upper_bound)
        # Logistic noise is below x with probability sigmoid(x).
        noise = np.r_[noise, proposals.rng.logistic(size=len(logits) - len(noise))]
        is_accepted = noise < _compute_log_odds(logits, upper_bound) - shift
        latents, logits, noise = latents[is_accepted], logits[is_accepted], noise[is_accepted]

        evaluation_count, accepted_count = proposals.evaluation_count, len(logits)
        max_log_odds = _compute_log_odds(max_logit, upper_bound) - shift
        attainable_count = _estimate_attainable_count(accepted_count, evaluation_count, max_evaluations, max_log_odds)
        acceptance_rate = accepted_count / evaluation_count
        if accepted_count >= required_count:
            return proposals.build_result(latents[:n], logits[:n], acceptance_rate, 0)
        if accepted_count >= n and required_count > attainable_count:
            warning = (
                f"Only {accepted_count} proposals were accepted, so the largest observed logit may be far below the "
                "maximum. Use `srmc.gan.refine`."
            )
            return proposals.build_result(latents[:n], logits[:n], acceptance_rate, 0, warning)
        if n > attainable_count:
            raise InputError(
                f"Rejection sampling accepted {accepted_count:,} of {evaluation_count:,} proposals, so {n:,} samples "
                f"would need more than max_evaluations={max_evaluations:,}. Use `srmc.gan.refine`, calibrate the "
                "logit, or increase `max_evaluations`."
            )

        expected_proposal_count = math.ceil((required_count - accepted_count) * evaluation_count / (accepted_count + 1))
        # The batch size grows with the accepted count, so that retesting costs no more than drawing.
        max_batch_size = min(evaluation_count, max(MAX_BATCH_SIZE, accepted_count), max_evaluations - evaluation_count)
        new_latents, new_logits = proposals.draw_batch(
            min(max(expected_proposal_count, MIN_BATCH_SIZE), max_batch_size)
        )
        latents, logits = np.concatenate([latents, new_latents]), np.r_[logits, new_logits]


def _estimate_attainable_count(
    accepted_count: int, evaluation_count: int, max_evaluations: int, max_log_odds: float | np.ndarray
) -> float:
    """Return an upper confidence limit on the accepted count at `max_evaluations`, or 0 if that has been reached."""
    if evaluation_count >= max_evaluations:
        return 0
    count_limit = accepted_count + COUNT_LIMIT_Z_SCORE * math.sqrt(accepted_count) + COUNT_LIMIT_OFFSET
    max_acceptance_probability = math.exp(min(float(max_log_odds), 0))
    return min(count_limit / evaluation_count, max_acceptance_probability) * max_evaluations


def _compute_log_odds(logits: np.ndarray | float, upper_bound: float) -> np.ndarray:
    """Return the paper's F, the log odds of acceptance at γ = 0."""
    log_ratio = np.minimum(logits - upper_bound, 0)
    return log_ratio - np.log(-np.expm1(log_ratio - EPSILON))
