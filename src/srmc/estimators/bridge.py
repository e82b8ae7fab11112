"""Bridge sampling (Meng and Wong 1996) between a target and a normalized proposal."""

import numpy as np

from srmc.estimators.mcse import Estimate, compute_autocorrelation_time, estimate_sample_mean
from srmc.estimators.unseen_mass import compute_unseen_mass

MAX_RELIABLE_ERROR = 0.3  # Empirical: with less overlap, a few terms decide the estimate, and its error is too low.
MAX_ITERATION_COUNT, TOLERANCE = 200, 1e-9  # Of the fixed point, in log evidence.


@np.errstate(all="ignore")
def estimate_bridge(draw_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray, are_coupled: bool) -> Estimate:
    """Return the log of the target's integral. A log ratio is of the target's density to the proposal's.

    Args:
        draw_log_ratios: at draws of the target, shaped (chain, draw).
        proposal_log_ratios: at independent draws of the proposal.
        are_coupled: whether the chains were made from those proposals, so that the two errors may add up.
    """
    time = np.fmax(compute_autocorrelation_time(draw_log_ratios[None].astype(float))[0], 1)
    odds = draw_log_ratios.size / time / len(proposal_log_ratios)
    value = float(np.median(draw_log_ratios))
    for _ in range(MAX_ITERATION_COUNT):
        proposal_terms = 1 / (odds + np.exp(value - proposal_log_ratios))
        draw_terms = 1 / (odds * np.exp(draw_log_ratios - value) + 1)
        value += (change := np.log(proposal_terms.mean() / draw_terms.mean()))
        if not abs(change) > TOLERANCE:
            break
    errors = [
        proposal_terms.std() / proposal_terms.mean() / len(proposal_terms) ** 0.5,
        estimate_sample_mean(draw_terms[None]).error[0] / draw_terms.mean(),
    ]
    error = sum(errors) if are_coupled else np.hypot(*errors)
    return Estimate(value, float(np.maximum(error, compute_unseen_mass(draw_log_ratios.size, time))))
