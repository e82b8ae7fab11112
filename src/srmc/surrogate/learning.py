"""Adaptive importance sampling: rounds that draw from a mode's proposal, and refit it. The constants are empirical."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from srmc.surrogate.fitting import Points, fit_mode, flatten_weights
from srmc.surrogate.frontier import probe_frontier
from srmc.surrogate.link import Link
from srmc.surrogate.mixture import StudentMixture
from srmc.surrogate.proposal import ModeProposal, Proposal
from srmc.surrogate.regression import compute_typical_depth
from srmc.surrogate.search import Basin, Search
from srmc.surrogate.walls import Box, Evaluate
from srmc.surrogate.weights import compute_log_sum

BATCH_MULTIPLE = 64  # So that a round fills a pool of workers.
MIN_ROUND_SIZE, POINTS_PER_DIMENSION, POINTS_PER_COEFFICIENT = 128, 24, 0.75
ROUND_GROWTH, MAX_ROUND_COUNT = 1 / 3, 14  # The former is relative to all points so far.
MAX_MINOR_SHARE, MINOR_ROUND_COUNT = 0.05, 4
LOG_WEIGHT_DECAY = 0.5  # Per round.
MIN_CLIPPED_ESS_FRACTION = 1 / 8
SUFFICIENT_EFFICIENCY = 0.75
# More rounds stop paying when the points, times the efficiency, reach this.
BREAK_EVEN_POINT_COUNT = 800
# The novelty of a fit is its mass where the last round's density was lower by this log ratio.
MIN_NOVEL_LOG_RATIO, MAX_NOVELTY, NOVELTY_POINT_COUNT, MIN_NOVELTY_SHARE = 2.0, 0.005, 1000, 0.05
MAX_LOG_MASS_GAP, MIN_MODE_SHARE, MAX_NEGLIGIBLE_NOVELTY = 20.0, 1e-4, 0.3
MAX_MODE_COUNT, MIN_SEARCHED_SHARE = 16, 0.02  # A lighter mode has no search around it.
MAX_UNREPEATED_PEAK_COUNT, MIN_PEAK_RATIO = 2, 0.15
TYPICAL_DRAW_COUNT, MIN_PROBED_SHARE, MAX_FRONTIER_DEPTH = 2048, 0.003, 8.0
MIN_FRONTIER_LOG_RATIO = 3.0  # Of the target to the proposal, beyond that of `_is_covered`.
MAX_MASS_DROP, MIN_EFFICIENCY = 3.0, 1e-3
MAX_COORDINATE = 1e50  # Only an improper density draws a proposal this far, and its moments would soon overflow.
MAX_MASS_GROWTH = 0.3  # In its log, since the last round. More means that the proposal is still climbing.
EXTRA_SHARE = 0.02  # Of the proposals, for each mode.


class LearnedMode(NamedTuple):
    proposal: ModeProposal
    log_mass: float
    efficiency: float  # The ESS per draw of importance sampling, as the last round measured it.
    positions: np.ndarray  # This and the next are of the last round. The weights sum to the mass.
    log_weights: np.ndarray
    is_peak: bool = True  # As in `Basin`.


class LearnedProposal(NamedTuple):
    proposal: Proposal
    efficiency: float
    positions: np.ndarray  # A weighted sample of the target.
    log_weights: np.ndarray
    skipped_peak: np.ndarray | None  # Of a mode beyond the limit on their number.


def learn_proposal(
    evaluate: Evaluate,
    starts: np.ndarray,
    prior_draws: np.ndarray,
    bound_counts: np.ndarray,
    rng: np.random.Generator,
    effort: int = 1,
) -> LearnedProposal | None:
    """Search for modes, and learn each one that the earlier ones do not cover. Return None if no draw has density.

    The arguments are those of `Search`. `effort` multiplies its probes and ascents.
    """
    search = Search(evaluate, bound_counts, prior_draws, rng, effort, Box.create_unbounded(len(bound_counts)))
    search = search.find_walls(starts[0])
    modes: list[LearnedMode] = []
    while True:
        peak_count = _count_peaks(modes)
        modes, skipped = _learn_basins(search, search.find_basins(starts), modes, bound_counts)
        # Where there are many modes, one search finds only some, so it is repeated while it finds new ones.
        if skipped is not None or not _count_peaks(modes) > max(peak_count, MAX_UNREPEATED_PEAK_COUNT):
            break
    if not modes:
        return None
    modes = [mode for mode, share in zip(modes, _compute_shares(modes), strict=True) if share > MIN_MODE_SHARE]
    proposals, _, efficiencies, positions, log_weights, _ = zip(*modes, strict=True)
    masses = _compute_shares(modes)
    shares = (masses + EXTRA_SHARE) / (masses + EXTRA_SHARE).sum()
    efficiency = 1 / np.sum(masses**2 / shares / efficiencies)
    proposal = Proposal(list(proposals), np.log(shares))
    return LearnedProposal(proposal, float(efficiency), np.concatenate(positions), np.concatenate(log_weights), skipped)


def _learn_basins(
    search: Search, basins: list[Basin], modes: list[LearnedMode], bound_counts: np.ndarray
) -> tuple[list[LearnedMode], np.ndarray | None]:
    """Return `modes` with the new ones, and the peak of any mode that the limit on their number excludes."""
    attempt_count = len(modes)
    while basins:
        basin, known = basins.pop(0), _combine_modes(modes)
        margin = 0 if basin.is_peak else MIN_FRONTIER_LOG_RATIO
        if _is_covered(known, basin.peak[None], np.array([basin.log_density - margin]))[0]:
            continue
        if (attempt_count := attempt_count + 1) > MAX_MODE_COUNT * search.effort:
            if basin.is_peak:
                return modes, basin.peak
            continue
        mixture = StudentMixture.fit(basin.peak + basin.offsets, 1, search.rng)
        first = ModeProposal(Link(0 * bound_counts, basin.peak), search.walls, mixture)
        if mode := _learn_mode(search.evaluate_positions, first, known, bound_counts, search.rng):
            modes = [*modes, mode._replace(is_peak=basin.is_peak)]
            if (share := _compute_shares(modes)[-1]) > MIN_PROBED_SHARE:
                basins = basins + _search_around(search, modes, share > MIN_SEARCHED_SHARE and basin.is_peak)
    return modes, None


def _compute_shares(modes: list[LearnedMode]) -> np.ndarray:
    log_masses = np.array([mode.log_mass for mode in modes])
    return np.exp(log_masses - compute_log_sum(log_masses))


def _count_peaks(modes: list[LearnedMode]) -> int:
    """Of those with a fair part of the heaviest one's mass."""
    shares = _compute_shares(modes)
    return sum(
        mode.is_peak and share > MIN_PEAK_RATIO * shares.max() for mode, share in zip(modes, shares, strict=True)
    )


def _search_around(search: Search, modes: list[LearnedMode], seeks_neighbors: bool) -> list[Basin]:
    """Return any continuations of the last mode, and any other modes near it."""
    mode, known = modes[-1], _combine_modes(modes)
    draws = mode.proposal.draw(search.rng, TYPICAL_DRAW_COUNT)
    candidates = mode.proposal.assess(draws)
    log_densities = candidates.predicted + candidates.log_jacobians
    depth, median = compute_typical_depth(draws.shape[1]), np.median(log_densities)
    if not np.isfinite(median):
        return []
    draws = draws[log_densities > median - depth]
    min_log_density = median - MAX_FRONTIER_DEPTH
    basins = [
        basin
        for basin in probe_frontier(search.evaluate_positions, draws, search.rng)
        if basin.log_density > min_log_density
    ]
    basins.sort(key=lambda basin: -basin.log_density)
    return basins + (
        search.find_neighbors(draws, partial(_is_denser, known, median - depth / 2)) if seeks_neighbors else []
    )


def _combine_modes(modes: list[LearnedMode]) -> Proposal:
    """Its density approximates the target's, on the same scale."""
    return Proposal([mode.proposal for mode in modes], np.array([mode.log_mass for mode in modes]))


def _is_denser(known: Proposal, level: float, position: np.ndarray) -> bool:
    return bool(known.compute_log_density(position[None])[0] > level)


def _is_covered(known: Proposal, positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    return known.compute_log_density(positions) > log_densities - 1


def _learn_mode(
    evaluate: Evaluate, mode: ModeProposal, known: Proposal, bound_counts: np.ndarray, rng: np.random.Generator
) -> LearnedMode | None:
    """Return None if its mass is negligible beside that of the `known` modes, or infinite."""
    dimension, explorer, log_known_mass = len(bound_counts), mode, compute_log_sum(known.log_masses)
    points = Points(np.zeros((0, dimension)), np.zeros(0), np.zeros(0))
    learned = None
    for round_index in range(MAX_ROUND_COUNT):
        count = _choose_round_size(dimension, len(points.positions))
        positions = explorer.draw(rng, count)
        if not np.abs(positions).max() < MAX_COORDINATE:
            return None
        values = evaluate(positions)
        mode = mode._replace(walls=mode.walls.release(positions[np.isfinite(values)]))
        log_proposals = np.where(_is_covered(known, positions, values), np.inf, explorer.compute_log_density(positions))
        log_weights = np.fmax(values - log_proposals - math.log(count), -np.inf)
        log_mass = float(compute_log_sum(log_weights))
        if not (learned or log_mass > log_known_mass - MAX_LOG_MASS_GAP - dimension):
            return None
        efficiency = np.exp(2 * log_mass - compute_log_sum(log_weights + values - mode.compute_log_density(positions)))

        log_jacobians = mode.link.apply(positions)[1]
        linked_values, min_ess = values - log_jacobians, min(2 * dimension, MIN_CLIPPED_ESS_FRACTION * count)
        flattened = flatten_weights(
            linked_values, log_proposals - log_jacobians, linked_values.max(), dimension, min_ess
        )
        points = points._replace(log_weights=points.log_weights - LOG_WEIGHT_DECAY)
        points = Points(
            *map(np.concatenate, zip(points, (positions, values, np.fmax(flattened, -np.inf)), strict=True))
        )
        fit = fit_mode(mode, points, bound_counts, lambda *arguments: _is_covered(known, *arguments), rng)
        log_ratios = fit.proposal.compute_log_density(fit.draws) - explorer.compute_log_density(fit.draws)
        mode, explorer, novelty = fit.proposal, fit.explorer, np.mean(log_ratios > MIN_NOVEL_LOG_RATIO)
        change = log_mass - learned.log_mass if learned else math.inf
        if learned and change < -MAX_MASS_DROP:  # The round went to a spurious peak, so it says little of the mass.
            learned = learned._replace(log_mass=learned.log_mass - 1, efficiency=MIN_EFFICIENCY)
            continue
        learned = LearnedMode(mode, log_mass, float(np.clip(efficiency, MIN_EFFICIENCY, 1)), positions, log_weights)
        share = math.exp(log_mass - np.logaddexp(log_mass, log_known_mass))
        if change > MAX_MASS_GROWTH:
            continue
        if share < MAX_MINOR_SHARE and round_index >= MINOR_ROUND_COUNT:
            break
        if share < MIN_MODE_SHARE and novelty < MAX_NEGLIGIBLE_NOVELTY:
            return None
        if _has_converged(len(points.positions), share, efficiency, novelty):
            break
    return learned


def _choose_round_size(dimension: int, point_count: int) -> int:
    minimum = max(
        MIN_ROUND_SIZE, POINTS_PER_DIMENSION * dimension, POINTS_PER_COEFFICIENT * math.comb(dimension + 2, 2)
    )
    return BATCH_MULTIPLE * math.ceil(max(minimum, ROUND_GROWTH * point_count) / BATCH_MULTIPLE)


def _has_converged(point_count: int, share: float, efficiency: float, novelty: float) -> bool:
    """`share` is the mode's fraction of the mass found so far. A minor mode needs less accuracy."""
    is_stable = novelty * max(share, MIN_NOVELTY_SHARE) < MAX_NOVELTY * max(1, point_count / NOVELTY_POINT_COUNT)
    return is_stable and (
        efficiency > SUFFICIENT_EFFICIENCY or point_count * efficiency > share * BREAK_EVEN_POINT_COUNT
    )
