"""The Metropolis-Hastings GAN (Turner et al., arXiv:1811.11357), an independence sampler.

It is not a `Kernel`, because it uses no gradient and may start at a real sample, which has no latent. The constants are
empirical.
"""

from bisect import bisect_left

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.gan.batching import BatchedFunction
from srmc.gan.networks import validate_logits, validate_samples
from srmc.gan.proposals import PILOT_SIZE, PriorProposals
from srmc.gan.samples import Samples
from srmc.gan.target import LatentTarget
from srmc.validation import require_integer

MAX_PROPOSALS_PER_CHAIN = 2000  # Unless `steps` is passed.
# The fraction of the target that the chains have not reached: the goal of the default `steps`, and the warning level.
TARGET_MISSING_MASS, MAX_MISSING_MASS = 0.001, 0.01
PILOT_DRAWS_PER_STEP, MAX_PILOT_SIZE = 32, 2**16  # The pilot must cover more of the logits' tail than one chain does.
PROPOSAL_BATCH_SIZE = 4 * PILOT_SIZE  # Proposals drawn at one time, over all chains and several steps.


def metropolis_hastings(
    target: LatentTarget, n: int, *, steps: int | None = None, real: ArrayLike | None = None, seed: int | None = None
) -> Samples:
    """Run n chains whose proposals are independent generated samples, and return their final states.

    It needs no gradient.

    Args:
        steps: per chain. The default is the estimated mixing time, up to 2,000.
        real: real samples to use cyclically as initial states. A chain that accepts no proposal is restarted from a
            generated sample, so no real sample is returned.
    """
    if steps is not None:
        require_integer("steps", steps)
    proposals = PriorProposals(target, n, seed)
    real_logits = None if real is None else np.resize(_compute_real_logits(proposals, real, n), n)
    step_count, missing_mass = _choose_step_count(proposals, n, steps)

    latents, logits = np.empty((n, *target.latent_shape), proposals.dtype), np.empty(n)
    is_pending = np.ones(n, bool)
    accept_counts = []  # An array for each set of chains that is run.
    if real_logits is not None:
        logits = real_logits
        accept_counts.append(_run_chains(proposals, latents, logits, step_count))
        is_pending = accept_counts[0] == 0
    if pending_count := int(is_pending.sum()):
        pending_latents, pending_logits = proposals.draw_initial_states(pending_count)
        accept_counts.append(_run_chains(proposals, pending_latents, pending_logits, step_count))
        latents[is_pending], logits[is_pending] = pending_latents, pending_logits
    all_accept_counts = np.concatenate(accept_counts)
    acceptance_rate = all_accept_counts.sum() / (len(all_accept_counts) * step_count)

    warning = None
    if missing_mass > MAX_MISSING_MASS:
        warning = (
            f"After {step_count:,} steps the chains miss about {missing_mass:.0%} of the target, in regions of low "
            "generator density. Increase `steps`, calibrate the logit, or use `srmc.gan.refine`."
        )
    return proposals.build_result(latents, logits, acceptance_rate, step_count, warning)


def _run_chains(proposals: PriorProposals, latents: np.ndarray, logits: np.ndarray, step_count: int) -> np.ndarray:
    """Update `latents` and `logits` in place, and return the number of accepted proposals of each chain."""
    chain_count = len(logits)
    accept_counts = np.zeros(chain_count, int)
    steps_per_chunk = max(1, PROPOSAL_BATCH_SIZE // chain_count)
    for first_step in range(0, step_count, steps_per_chunk):
        chunk_length = min(steps_per_chunk, step_count - first_step)
        chunk_latents, chunk_logits = proposals.draw_batch(chunk_length * chain_count)
        steps = zip(np.split(chunk_latents, chunk_length), np.split(chunk_logits, chunk_length), strict=True)
        for proposal_latents, proposal_logits in steps:
            is_accepted = proposal_logits + proposals.rng.standard_exponential(chain_count) > logits
            latents[is_accepted] = proposal_latents[is_accepted]
            logits[is_accepted] = proposal_logits[is_accepted]
            accept_counts += is_accepted
    return accept_counts


def _choose_step_count(proposals: PriorProposals, chain_count: int, requested_count: int | None) -> tuple[int, float]:
    """Return the step count, and the fraction of the target that the chains will not have reached after it."""
    _, logits = proposals.draw_pilot(int(np.clip(chain_count, PILOT_SIZE, MAX_PILOT_SIZE)))
    while True:
        weights, rejection_probabilities = _estimate_rejection_probabilities(logits)
        step_count = requested_count or _estimate_mixing_time(weights, rejection_probabilities)
        extra_draw_count = min(PILOT_DRAWS_PER_STEP * step_count, MAX_PILOT_SIZE) - len(logits)
        if extra_draw_count <= 0:
            return step_count, weights @ rejection_probabilities**step_count
        _, extra_logits = proposals.draw_batch(max(extra_draw_count, PILOT_SIZE))
        logits = np.r_[logits, extra_logits]


def _estimate_mixing_time(weights: np.ndarray, rejection_probabilities: np.ndarray) -> int:
    """The target mass that rejects t consecutive proposals approximates the mass not reached after t steps."""

    def has_mixed(step_count: int) -> bool:
        return weights @ rejection_probabilities**step_count <= TARGET_MISSING_MASS

    return 1 + bisect_left(range(1, MAX_PROPOSALS_PER_CHAIN), True, key=has_mixed)


def _estimate_rejection_probabilities(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For draws from the prior, return the normalized importance weight of each, and its rejection probability."""
    weights = np.sort(np.exp(logits - logits.max()))
    weights = weights[weights > 0]
    acceptance_sums = np.cumsum(weights) / weights + np.arange(len(weights))[::-1]
    return weights / weights.sum(), np.maximum(1 - acceptance_sums / len(logits), 0)


def _compute_real_logits(proposals: PriorProposals, real: ArrayLike, max_count: int) -> np.ndarray:
    samples = validate_samples("real", real)
    target, sample_type = proposals.target, proposals.sample_type
    if samples.shape[1:] != sample_type.shape:
        raise InputError(
            f"real must contain samples of shape {sample_type.shape} along its first axis, got shape {samples.shape}."
        )
    compute_logits = BatchedFunction.from_function(
        target.logit, sample_type.shape, proposals.dtype, target.batch, sample_type.dtype
    )
    return validate_logits(compute_logits(samples[:max_count]))
