"""The warm-up of a density with no gradient: search for its modes, learn a proposal, and choose the moves.

It is one function of the seed and of the evaluated log densities. So a checkpoint stores only those, and a resumed run
repeats the computation without the calls. The constants are empirical.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from srmc.adaptation.preconditioner_fit import fit_new_preconditioner
from srmc.adaptation.schedule import WindowedWarmup
from srmc.adaptation.stage import StageResult, WindowRunner
from srmc.engine.independence import IndependenceTransition, place_chains
from srmc.engine.state import SamplerState
from srmc.errors import InputError
from srmc.estimators.mcse import compute_autocorrelation_time
from srmc.recording.findings import Findings, MissedRegion
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.workers import split_range
from srmc.surrogate.learning import LearnedProposal, learn_proposal
from srmc.surrogate.search import FIRST_PROBE_COUNT, PROBE_COUNT
from srmc.surrogate.weights import clip_weights, resample
from srmc.targets import Target
from srmc.targets.bounds import count_bounds
from srmc.targets.reference_check import draw_from_reference
from srmc.transforms import Preconditioner

MAX_DIMENSION = 50  # The regression has d²/2 coefficients, and a fit takes seconds at this size.
MAX_START_COUNT = 8
MAX_BATCH_SIZE = 256  # Calls between two opportunities for a checkpoint.
TEMPERING_EFFORT = 8
LOCAL_PERIOD = 8  # Four chains then make batches of 32 calls.
# Of the proposal: for one move per draw, and for two. Below the second, a pilot run measures the mixing.
HIGH_EFFICIENCY, MIN_EFFICIENCY = 0.6, 0.3
PILOT_MOVE_COUNT, PILOT_LOCAL_PERIOD = 512, 2
TARGET_AUTOCORRELATION_TIME = 3  # In draws.
MAX_MOVES_PER_DIMENSION = 4  # Per draw.
MIN_INDEPENDENT_JUMP_RATIO = 0.5  # To the squared jump of a local move, for local moves to stay rare.
PENALTY_RATIO = 1e4
MAX_NAN_DISTANCE = 4.0  # In sds, beyond the typical set.
TYPICAL_POINT_COUNT = 1024


@dataclass(frozen=True)
class ProposalLearning:
    extra_step_count: int | None  # The argument `warmup`.
    has_starts: bool
    is_tempered: bool
    positions: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # With the next, all calls so far.
    log_densities: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def label(self) -> str:
        return "Learning a proposal"

    def restore_states(self, sampler: SamplerState) -> Self:
        return self

    def advance(self, sampler: SamplerState, findings: Findings, runner: WindowRunner) -> StageResult:
        target, log = runner.executor.get_target(sampler), _EvaluationLog(self, sampler, runner)
        rng = np.random.default_rng(np.asarray(sampler.chains.prng_seed[0]))
        with use_dtype(target.dtype):
            bound_counts = count_bounds(target.parameters.resolve(target.init), target.schema.unconstrained_layout)
        bound_counts, effort = bound_counts * (target.transform is None), TEMPERING_EFFORT if self.is_tempered else 1
        with np.errstate(all="ignore"):
            starts = sampler.get_flat_positions()[:MAX_START_COUNT]
            if not self.has_starts:
                center = sampler.preconditioner.center[None]
                starts = center if np.isfinite(log.evaluate(center)[0]) else starts[:1]
            prior_draws = _draw_prior(target, rng, 2 * PROBE_COUNT * effort)
            learned = learn_proposal(log.evaluate, starts, prior_draws, bound_counts, rng, effort)
            if learned is None:
                note = "No proposal could be learned, so the kernel is Slice, and there is no search for other modes."
                return StageResult(
                    WindowedWarmup(self.extra_step_count, False, False), log.sampler, findings.add_note(note)
                )
            sampler = _start_chains(target, log.sampler, learned, rng)
            if learned.efficiency < MIN_EFFICIENCY:
                sampler = _choose_moves(sampler, learned, runner)
            # The proposal avoids such points, so the draws may never meet one.
            if (position := log.find_nearest_nan(sampler.preconditioner)) is not None:
                findings = replace(findings, nonfinite_density_location=target.describe(position))
        if self.extra_step_count:
            sampler = runner.record(sampler, self.extra_step_count, np.zeros_like)[0]
        if (mode_count := len(learned.proposal.modes)) > 1:
            findings = findings.add_note(
                f"The search found {mode_count} modes or arms of a ridge, and the chains move between them."
            )
        if learned.skipped_peak is not None:
            region = MissedRegion(1 / (mode_count + 1), target.describe(learned.skipped_peak), is_mode=True)
            findings = replace(findings, missed_regions=(region,))
        return StageResult(None, sampler, findings)


class _EvaluationLog:
    """Answers from the stored calls where it can, and offers a checkpoint after each batch of new ones."""

    def __init__(self, stage: ProposalLearning, sampler: SamplerState, runner: WindowRunner) -> None:
        self.sampler, self._stage, self._runner = sampler, stage, runner
        self._known = dict(zip(map(np.ndarray.tobytes, stage.positions), stage.log_densities, strict=True))

    def find_nearest_nan(self, preconditioner: Preconditioner) -> np.ndarray | None:
        """A position near the mass at which the log density was NaN or +inf, if there was one."""
        positions = self._stage.positions[~(self._stage.log_densities < np.inf)]
        distances = np.linalg.norm(preconditioner.whiten(positions), axis=1) - math.sqrt(preconditioner.dimension)
        return positions[distances.argmin()] if np.any(distances < MAX_NAN_DISTANCE) else None

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        keys = [row.tobytes() for row in positions]
        new = positions[np.array([key not in self._known for key in keys], bool) & np.isfinite(positions).all(1)]
        for part in split_range(len(new), math.ceil(len(new) / MAX_BATCH_SIZE)):
            values = self._runner.executor.get_target().evaluate(new[part])[0]
            self._known.update(zip(map(np.ndarray.tobytes, new[part]), values, strict=True))
            self._stage = replace(
                self._stage,
                positions=np.r_[self._stage.positions.reshape(-1, new.shape[1]), new[part]],
                log_densities=np.r_[self._stage.log_densities, values],
            )
            self.sampler = self._runner.executor.collect_evaluations(self.sampler)
            self._runner.on_state(self._stage, self.sampler)
        values = np.array([self._known.get(key, -np.inf) for key in keys], float)
        # A penalty such as -1e100 is a boundary. It is told from a steep density by the density at the start.
        floor = -PENALTY_RATIO * max(np.abs(self.sampler.states.point.log_density).max(), PENALTY_RATIO)
        return np.where((values > floor) & (values < np.inf), values, -np.inf)


def _draw_prior(target: Target, rng: np.random.Generator, count: int) -> np.ndarray:
    """Flat positions from tempering's reference or from the prior. There are none if both are unknown."""
    rows = []
    with use_dtype(target.dtype):
        if target.reference and not np.any(target.reference.is_default):
            rows = [*draw_from_reference(target.reference, target.parameters)]
        elif target.batch_density and (draws := target.batch_density.draw_prior(rng, count)):
            for index in range(count):
                with suppress(InputError):  # It has been rounded onto a bound, or the user's support is narrower.
                    position = target.parameters.unconstrain({name: each[index] for name, each in draws.items()})
                    rows.append(target.from_unconstrained(position[None])[0])
    rows = [row for row in rows if np.isfinite(row).all()]
    return np.reshape(rows if len(rows) > FIRST_PROBE_COUNT else [], (-1, target.schema.dimension))


def _start_chains(
    target: Target, sampler: SamplerState, learned: LearnedProposal, rng: np.random.Generator
) -> SamplerState:
    log_weights = clip_weights(learned.log_weights, 2 * sampler.chain_count)
    points = resample(learned.positions, log_weights, TYPICAL_POINT_COUNT, rng)
    sampler = replace(
        sampler,
        preconditioner=fit_new_preconditioner(points[None], 0 * points[None], trust_scores=False),
        transition=IndependenceTransition(
            learned.proposal, LOCAL_PERIOD, 1 if learned.efficiency > HIGH_EFFICIENCY else 2
        ),
    )
    positions = rng.choice(points, sampler.chain_count)
    return place_chains(sampler, positions, target.evaluate(positions)[0])


def _choose_moves(sampler: SamplerState, learned: LearnedProposal, runner: WindowRunner) -> SamplerState:
    """Run a pilot that alternates the two moves. Favor the one that jumps farther, and make enough for each draw."""
    sampler = replace(sampler, transition=IndependenceTransition(learned.proposal, PILOT_LOCAL_PERIOD, 1))
    sampler, records = runner.record(sampler, PILOT_MOVE_COUNT, np.zeros_like)
    ranks = records["position"].reshape(sampler.preconditioner.dimension, -1).argsort(1).argsort(1)
    ranks = ranks.reshape(records["position"].shape).astype(float)
    jumps = np.square(np.diff(ranks))
    independent, local = (jumps[..., parity::2].mean((1, 2)).min() for parity in (0, 1))
    period = LOCAL_PERIOD if independent > MIN_INDEPENDENT_JUMP_RATIO * local else PILOT_LOCAL_PERIOD
    time = np.nan_to_num(compute_autocorrelation_time(ranks), nan=PILOT_MOVE_COUNT).max()
    move_count = np.clip(time / TARGET_AUTOCORRELATION_TIME, 1, MAX_MOVES_PER_DIMENSION * len(ranks))
    return replace(
        sampler, transition=IndependenceTransition(learned.proposal, period, 2 ** round(math.log2(move_count)))
    )
