"""Initial positions at which the log density and its gradient are finite. The constants are empirical."""

import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import MAX_DESCRIBED_NAME_COUNT
from srmc.targets.target import Target

# The jitter of successive attempts, in unconstrained units. Dispersed initial positions let R-hat detect
# non-convergence, whereas exact ones move as little as possible. Both sequences end with a wide search.
_WIDE_RADII = (*[2.0] * 12, *[10.0] * 8)
_DISPERSED_RADII = (0.5, 0.5, 0.5, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-5, 1e-8, 0.0, *_WIDE_RADII)
_EXACT_RADII = (0.0, 1e-6, 1e-6, 1e-3, 1e-3, 0.1, 0.1, *[0.5] * 4, *_WIDE_RADII)
# Unconstrained values that are tried for each parameter, to name the cause of a non-finite log density.
_TRIAL_VALUES = (0.5, 1.0, -1.0, 30.0, -30.0, 1e3, -1e3, 1e6)
MAX_ASCENT_STEP = 0.5  # In unconstrained units.
MAX_ASCENT_STEP_COUNT = 200
MIN_ASCENT_GAIN = 1e5  # Of log density in one step. The kernels handle a smaller gradient.
STEP_GROWTH_FACTOR, STEP_SHRINK_FACTOR = 2, 0.25  # After an accepted step, and after a rejected one.


def find_initial_positions(
    target: Target, requested_positions: np.ndarray, is_exact: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return flat positions near `requested_positions` at which the log density and the score are finite.

    With `is_exact`, a position moves only if necessary, and a chain never copies the position of another.
    """
    positions = requested_positions.copy()
    pending = np.arange(len(positions))
    for attempt, radius in enumerate(_EXACT_RADII if is_exact else _DISPERSED_RADII):
        resampled_fraction = radius if radius < 1 and not is_exact else 0
        positions[pending] = _jitter_positions(target, requested_positions[pending], radius, resampled_fraction, rng)
        positions[pending] = _increment_counts(target, positions[pending], 2**attempt - 1)
        pending = pending[~_is_finite(*target.evaluate(positions[pending]))]
        if not len(pending):
            return positions
    succeeded = np.setdiff1d(np.arange(len(positions)), pending)
    if is_exact or not len(succeeded):
        chain_index = int(pending[0]) if is_exact else None
        raise InputError(_describe_nonfinite_position(target, requested_positions[pending[0]], chain_index))
    positions[pending] = positions[np.resize(succeeded, len(pending))]
    return positions


def ascend_steep_gradients(target: Target, positions: np.ndarray, scores: np.ndarray) -> np.ndarray | None:
    """Run gradient ascent from each position while its gradient is extreme. Return None if none is extreme.

    Under an exp link the initial log density can be -1e40. A leapfrog step from there overflows unless it is too short
    to move, whereas these steps have a bounded length and never decrease the log density.
    """
    positions, scores = positions.copy(), scores.copy()
    step_sizes = np.full(len(positions), MAX_ASCENT_STEP)
    log_densities = None
    for _ in range(MAX_ASCENT_STEP_COUNT):
        score_norms = np.abs(scores).max(1, initial=0)
        active = np.flatnonzero(step_sizes * score_norms > MIN_ASCENT_GAIN)
        if not len(active):
            break
        if log_densities is None:
            log_densities = target.evaluate(positions)[0]
        proposals = positions[active]
        proposals[:, : scores.shape[1]] += scores[active] / score_norms[active, None] * step_sizes[active, None]
        proposal_log_densities, proposal_scores = target.evaluate(proposals)
        is_accepted = proposal_log_densities > log_densities[active]
        is_accepted &= _is_finite(proposal_log_densities, proposal_scores)
        accepted = active[is_accepted]
        positions[accepted] = proposals[is_accepted]
        log_densities[accepted] = proposal_log_densities[is_accepted]
        scores[accepted] = proposal_scores[is_accepted]
        factors = np.where(is_accepted, STEP_GROWTH_FACTOR, STEP_SHRINK_FACTOR)
        step_sizes[active] = np.minimum(step_sizes[active] * factors, MAX_ASCENT_STEP)
    return None if log_densities is None else positions


def _is_finite(log_densities: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return np.isfinite(log_densities) & np.isfinite(scores).all(1)


def _jitter_positions(
    target: Target, positions: np.ndarray, radius: float, resampled_fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Move each continuous coordinate by up to `radius`, and resample some discrete variables, in place."""
    dimension, layout = target.schema.dimension, target.parameters.flat_layout
    positions[:, :dimension] += rng.uniform(-radius, radius, (len(positions), dimension))
    for name, support in target.parameters.enumerable.items():
        one_hot = layout.split(positions)[name]
        resampled = support.to_one_hot(rng.integers(support.level_count, size=one_hot[:, 0].shape))
        is_resampled = rng.random(one_hot[:, :1].shape) < resampled_fraction
        positions[:, layout.slices[name]] = np.where(is_resampled, resampled, one_hot).reshape(len(positions), -1)
    return positions


def _increment_counts(target: Target, positions: np.ndarray, increment: int) -> np.ndarray:
    """Add `increment` to each count, in place. A latent count must often exceed an observed one."""
    for name, support in target.parameters.counts.items():
        columns = target.parameters.flat_layout.slices[name]
        positions[:, columns] = np.minimum(positions[:, columns] + increment, support.level_count - 1)
    return positions


def _describe_nonfinite_position(target: Target, position: np.ndarray, chain_index: int | None) -> str:
    (log_density,), (score,) = target.evaluate(position[None])
    layout = target.schema.unconstrained_layout
    names = [name for name, columns in layout.slices.items() if _restores_finite_density(target, position, columns)]
    names = names or [name for name, gradient in layout.split(score).items() if not np.isfinite(gradient).all()]
    if np.isfinite(log_density):
        symptom = "gradient of the log density is NaN or infinite"
    else:
        symptom = f"log density is {log_density}"
    if target.program:
        default_fix = " Pass `init`, or declare the bounds in the `parameters` block."
    elif layout.size:
        default_fix = " Pass an initial position inside the support, and declare bounds with `support=`."
    else:
        default_fix = " Pass an initial state with nonzero probability."
    chain = "" if chain_index is None else f" of chain {chain_index}"
    suspects = f" Check {', '.join(names[:MAX_DESCRIBED_NAME_COUNT])}." if names else ""
    return (
        f"The {symptom} at the initial position{chain} ({target.describe_failure(position)}), and no finite position "
        f"was found nearby.{suspects}{target.data.describe_nan_data() or default_fix}"
    )


def _restores_finite_density(target: Target, position: np.ndarray, parameter_slice: slice) -> bool:
    """Whether changing only `position[parameter_slice]` can make the log density and the score finite."""
    trials = np.tile(position, (len(_TRIAL_VALUES), 1))
    trials[:, parameter_slice] = np.array(_TRIAL_VALUES)[:, None]
    return bool(_is_finite(*target.evaluate(trials)).any())
