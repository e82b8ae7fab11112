"""Restart the chains that warm-up has left where the target has no mass.

Such a chain has scores that are orders of magnitude larger than the others', so it also ruins the shared
preconditioner. The constants are empirical.
"""

from dataclasses import replace

import jax
import numpy as np

from srmc.engine.state import SamplerState
from srmc.modes.barriers import has_barrier
from srmc.recording.records import RecordBatch
from srmc.targets import Target
from srmc.transforms import Preconditioner

# A straggler's log density is below the best chain's by more than the sum of these, after allowing for volume.
MIN_GAP, MIN_GAP_PER_DIMENSION = 100.0, 3.0
# The same, if a window has enough draws per dimension for each chain's covariance.
MIN_DENSE_GAP, MIN_DENSE_GAP_PER_DIMENSION, DENSE_DRAWS_PER_DIMENSION = 12.0, 0.5, 3
INFLATION_FACTORS, INFLATED_DRAW_COUNT = 3.0 ** np.arange(1, 8), 9
MAX_LOG_SCALE_RATIO = 20.0  # Per coordinate. It is assumed between two modes if there are no scores to estimate it.
MIN_STEPS_IN_OTHER_BASIN = 128  # For a chain to reach a mode of its own, before it is compared with the others.
SEGMENT_POINT_COUNT, MIN_BARRIER_DEPTH = 17, 1.0


def find_stragglers(target: Target, sampler: SamplerState, records: RecordBatch) -> np.ndarray:
    """Return a mask of the chains to restart, given their latest draws."""
    is_straggler = _has_negligible_mass(target, records)
    is_straggler |= _has_negligible_normal_mass(target, sampler.preconditioner, records)
    if is_straggler.any() and sampler.step_count < MIN_STEPS_IN_OTHER_BASIN:
        # Restarting a chain that is approaching another mode would hide that mode from R-hat.
        positions, dimension = sampler.get_flat_positions(), target.schema.dimension
        best_position = positions[np.median(records["log_density"], axis=1).argmax()]
        for chain in np.flatnonzero(is_straggler):
            segment = np.linspace(positions[chain], best_position, SEGMENT_POINT_COUNT)
            segment[:, dimension:] = positions[chain, dimension:]
            is_straggler[chain] = not has_barrier(np.fmax(target.evaluate(segment)[0], -np.inf), MIN_BARRIER_DEPTH)
    return is_straggler


def restart_stragglers(sampler: SamplerState, is_straggler: np.ndarray) -> SamplerState:
    """Copy the state of another chain to each straggler, which keeps its own random stream."""
    sources = np.arange(sampler.chain_count)
    sources[is_straggler] = np.resize(sources[~is_straggler], is_straggler.sum())
    chains = jax.tree.map(lambda leaf: leaf[sources], sampler.chains)
    return replace(sampler, chains=chains._replace(prng_seed=sampler.chains.prng_seed))


def _has_negligible_mass(target: Target, records: RecordBatch) -> np.ndarray:
    """Return a mask of the chains whose region has negligible mass relative to that of the best chain.

    A low log density is not enough, since a wide mode or the mouth of a funnel compensates for it in volume.
    """
    log_density = np.median(records["log_density"], axis=1)
    best_chain = log_density.argmax()
    gap = log_density[best_chain] - log_density - MIN_GAP - MIN_GAP_PER_DIMENSION * len(target.initial_position)
    if not target.backend.has_gradient or gap.max() <= 0:
        return gap > MAX_LOG_SCALE_RATIO * target.schema.dimension
    with np.errstate(all="ignore"):
        # The width of a region along a coordinate is about the reciprocal of its typical score.
        log_scores = np.log(np.median(np.abs(records["score"]), axis=2))
        log_scale_ratios = np.nan_to_num(log_scores[:, [best_chain]] - log_scores, posinf=MAX_LOG_SCALE_RATIO)
    return gap > np.maximum(log_scale_ratios, 0).sum(0)


def _has_negligible_normal_mass(target: Target, preconditioner: Preconditioner, records: RecordBatch) -> np.ndarray:
    """The same from a normal approximation of each chain's region, which resolves much smaller gaps.

    The draws and the scores each give a volume. A chain gets the larger one, and the best chain the smaller.
    """
    dimension, log_density = target.schema.dimension, np.median(records["log_density"], axis=1)
    gaps = log_density.max() - log_density - MIN_DENSE_GAP - MIN_DENSE_GAP_PER_DIMENSION * dimension
    has_estimate = target.backend.has_gradient and len(records) >= DENSE_DRAWS_PER_DIMENSION * dimension
    if target.parameters.discrete or not (has_estimate and gaps.max() > 0):
        return np.zeros(len(gaps), bool)
    with np.errstate(all="ignore"):
        vectors = np.array([records.get_vectors(name) for name in ("position", "score")], float)
        means = vectors.mean(2, keepdims=True)
        vectors -= means
        log_volumes = np.linalg.slogdet(vectors.swapaxes(2, 3) @ vectors / len(records))[1] * [[0.5], [-0.5]]
        log_volumes -= log_volumes[:, log_density.argmax()].min()
        is_negligible = gaps > np.maximum(log_volumes.max(0), 0)
        # In a rough region both volumes are those of one well. Inflated draws then show more mass than it has.
        for chain in np.flatnonzero(is_negligible):
            z = means[0, chain] + INFLATION_FACTORS[:, None, None] * vectors[0, chain, -INFLATED_DRAW_COUNT:]
            values = target.evaluate_probes(preconditioner.unwhiten(z.reshape(-1, dimension)))[0]
            changes = np.median(np.fmax(values, -np.inf).reshape(len(z), -1), axis=1) - log_density[chain]
            is_negligible[chain] = np.max(changes + dimension * np.log(INFLATION_FACTORS)) < 0
    return is_negligible
