"""Metropolis-Hastings moves from a learned proposal, arranged so that many calls share a batch.

Independent proposals do not depend on the state, so a batch holds all of them up to the next local move. That move is
t-preconditioned Crank-Nicolson (Grumitt, Karamanis and Seljak 2024) around one of the mixture's components.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from srmc.surrogate.mixture import DEGREES_OF_FREEDOM
from srmc.surrogate.proposal import Proposal
from srmc.surrogate.weights import compute_log_sum

BLOCK_LENGTH = 16  # Moves per chain that share a random stream.
MIN_LOCAL_STEP = 0.1  # The step is log-uniform from this to 1, so it needs no tuning. Empirical.


class Chains(NamedTuple):
    """Each field has a leading chain axis, or two leading axes (move, chain)."""

    positions: np.ndarray
    log_densities: np.ndarray
    log_ratios: np.ndarray  # Of the target's density to the proposal's.


class Moves(NamedTuple):
    states: Chains  # After each move.
    proposals: Chains  # A log density may be NaN or +inf. The log ratio of a local move is NaN.
    acceptance: np.ndarray
    integral: float  # This and the next are those of `proposal.Draws`.
    innovations: np.ndarray


def run_block(
    evaluate: Callable[[np.ndarray], np.ndarray],
    proposal: Proposal,
    local_period: int,
    chains: Chains,
    moves: range,
    rng: np.random.Generator,
) -> Moves:
    """Make `moves`, which index a block. Their random numbers do not depend on which others are made."""
    chain_count, dimension = chains.positions.shape
    is_local = np.arange(BLOCK_LENGTH) % local_period == 0
    independent, integral, terms = proposal.draw(rng, (~is_local).sum() * chain_count)
    positions, log_proposals = np.zeros((BLOCK_LENGTH, chain_count, dimension)), np.zeros((BLOCK_LENGTH, chain_count))
    positions[~is_local] = independent.reshape(-1, chain_count, dimension)
    log_proposals[~is_local] = proposal.compute_log_density(independent).reshape(-1, chain_count)
    innovations = np.zeros((BLOCK_LENGTH, chain_count, 1 + dimension))
    innovations[~is_local] = terms.reshape(-1, chain_count, 1 + dimension)
    uniforms, local_seeds = rng.random(log_proposals.shape), rng.integers(2**63, size=BLOCK_LENGTH)
    values, states, acceptance = np.zeros_like(uniforms), [], []
    for move in moves:
        if is_local[move]:
            positions[move], log_correction = _propose_locally(
                proposal, chains.positions, np.random.default_rng(local_seeds[move])
            )
            log_proposals[move] = proposal.compute_log_density(positions[move])
        if is_local[move] or move == moves.start:
            batch = slice(move, min(move + local_period - move % local_period, moves.stop))
            values[batch] = evaluate(positions[batch].reshape(-1, dimension)).reshape(-1, chain_count)
        new = Chains(positions[move], values[move], values[move] - log_proposals[move])
        log_odds = (
            new.log_densities - chains.log_densities + log_correction
            if is_local[move]
            else new.log_ratios - chains.log_ratios
        )
        acceptance.append(np.where(np.isfinite(new.log_ratios), np.exp(np.minimum(log_odds, 0)), 0))
        is_accepted = uniforms[move] < acceptance[-1]
        chains = Chains(*(np.where(is_accepted, a.T, b.T).T for a, b in zip(new, chains, strict=True)))
        states.append(chains)
    log_ratios = np.where(np.isfinite(values), values - log_proposals, -np.inf)
    log_ratios[is_local] = np.nan
    proposals = Chains(*(array[moves.start : moves.stop] for array in (positions, values, log_ratios)))
    return Moves(
        Chains(*map(np.array, zip(*states, strict=True))),
        proposals,
        np.array(acceptance),
        integral,
        innovations[moves.start : moves.stop],
    )


def _propose_locally(
    proposal: Proposal, positions: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the proposals, and the log of the reverse transition's density over the forward one's.

    The component is drawn given the position, so the move is reversible for the whole mixture.
    """
    (count, dimension), rows = positions.shape, np.arange(len(positions))
    steps = MIN_LOCAL_STEP ** rng.random((count, 1))
    noise = rng.standard_normal(positions.shape) / np.sqrt(rng.chisquare(DEGREES_OF_FREEDOM + dimension, (count, 1)))
    proposed, best_keys = positions.copy(), np.full(count, -np.inf)
    for mode, log_mass in zip(proposal.modes, proposal.log_masses, strict=True):
        linked, log_jacobians = mode.link.apply(positions)
        offsets = mode.mixture.compute_offsets(linked)
        keys = mode.mixture.compute_component_log_densities(offsets) + log_jacobians + log_mass
        keys += rng.gumbel(size=keys.shape)
        labels = keys.argmax(0)
        z = offsets[labels, :, rows]
        z = np.sqrt(1 - steps**2) * z + steps * np.sqrt(DEGREES_OF_FREEDOM + np.square(z).sum(1, keepdims=True)) * noise
        moved = mode.link.invert(
            mode.mixture.centers[labels] + np.einsum("nij,nj->ni", mode.mixture.factors[labels], z)
        )
        proposed = np.where((keys.max(0) > best_keys)[:, None], moved, proposed)
        best_keys = np.maximum(keys.max(0), best_keys)
    parts = [mode.compute_log_mixture(np.r_[positions, proposed]) for mode in proposal.modes]
    old, new = compute_log_sum(proposal.log_masses[:, None] + parts).reshape(2, -1)
    return proposed, old - new
