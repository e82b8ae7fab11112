"""The warm-up of a ladder: rounds of parallel tempering, each of which moves the temperatures and refits them.

The constants are empirical. `benchmarks.tempering` measures the accuracy and the time that they give.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from srmc.adaptation.base import MAX_MEASURED_SERIES_COUNT
from srmc.adaptation.preconditioner_fit import fit_preconditioner
from srmc.adaptation.stage import RobbinsMonroRates, StageResult, WindowRunner
from srmc.engine.state import SamplerState
from srmc.estimators.mcse import compute_autocorrelation_time
from srmc.modes.mixture import MAX_MODE_COUNT, LaplaceApproximation, stack_modes
from srmc.modes.search import ModeSearch
from srmc.recording.findings import Findings, TemperatureLadder
from srmc.recording.records import RecordBatch, TransitionStatus
from srmc.targets import Target
from srmc.tempering import replicas, schedule
from srmc.tempering.config import ParallelTempering, TemperedTransitions, TemperingConfig, choose_step_count
from srmc.tempering.state import AnnealingSchedule
from srmc.tempering.transitions import TemperedTransition
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION, Preconditioner

ROUND_LENGTHS, ROUND_CHAIN_COUNT = (16, 16, 16, 24, 32, 64, 128, 256, 512, 1024), 4  # More chains get shorter rounds.
ROUND_RATES = RobbinsMonroRates(1.5, 4, 0.03)
ROUND_MAX_ELEMENTS = 2**23  # Bounds the memory of a round.
MIN_ROUND_COUNT, MIN_ROUND_TRIP_COUNT = 6, 10  # For convergence.
MAX_BARRIER_STEP_RATIO, BARRIER_STEP_TOLERANCE = 2, 0.1  # Of the largest step to the mean, in an even ladder.
INITIAL_TEMPERATURE_COUNT = 8  # If the barrier cannot be predicted.
MAX_PREDICTED_TEMPERATURE_COUNT = 40  # The prediction is far too high for a reference with several modes.
# Early rounds overestimate the barrier, and each ladder size is compiled, so the size changes only if it is far off.
FIXED_SIZE_ROUND_COUNT, MAX_EXCESS_SIZE_RATIO = 2, 1.6
CONTINUOUS_BETA_SCALE, DISCRETE_BETA_SCALE = 1e-3, 0.1  # Until one is measured.
MIN_BETA_SCALE, MAX_BETA_SCALE, MIN_REFERENCE_DRAW_COUNT = 1e-30, 1e3, 5
MIN_SUPPORTED_FRACTION = 0.01  # Of the reference's draws. It is a floor for a divisor.
MAX_SCAN_COUNT, MIN_ROUND_TRIPS_PER_DRAW, MAX_AUTOCORRELATION_TIME = 16, 0.03, 3  # They set the scans per draw.
RANDOM_START_COUNT, STARTS_PER_ROUND, CANDIDATES_PER_START, MAX_OPTIMIZER_STEPS = 96, 12, 16, 60  # Of the mode search.
MAX_LOG_MASS_GAP = 7.0  # A new mode that is lighter than the heaviest by more than this does not prolong warm-up.


@dataclass(frozen=True)
class LadderWarmup:
    config: TemperingConfig  # Without its reference.
    remaining_scan_count: int | None  # None lets it stop at convergence.
    initial_preconditioner: Preconditioner | None = None  # Of the mode that the chains start in.
    beta_scale: float = CONTINUOUS_BETA_SCALE  # Below this β, the tempered density hardly differs from the reference.
    modes: tuple[LaplaceApproximation, ...] = ()
    round_count: int = 0

    label = "Tuning the ladder"

    def restore_states(self, sampler: SamplerState) -> Self:
        return self

    @np.errstate(all="ignore")
    def advance(self, sampler: SamplerState, findings: Findings, runner: WindowRunner) -> StageResult:
        warmup, target = self, runner.executor.get_target(sampler)
        if self.initial_preconditioner is None:
            sampler, log_density = replicas.estimate_initial_phase_log_density(sampler, runner.executor)
            findings = replace(findings, initial_phase_log_density=log_density)
            warmup, sampler = self._initialize(target, sampler)
        length = self._choose_round_length(sampler.chain_count)
        sampler, findings, statistics, series = _run_round(sampler, findings, length, runner)
        remaining = self.remaining_scan_count and self.remaining_scan_count - length
        warmup = replace(warmup, round_count=self.round_count + 1, remaining_scan_count=remaining)

        ladder, log_ratios = replicas.get_ladder(sampler), statistics["log_ratio"][..., 0]
        # Where the reference extends beyond the target's support, no temperature improves the first swap.
        is_supported, swap_rates = np.isfinite(log_ratios), statistics["swaps"].mean((0, 1))
        swap_rates[0] /= max(is_supported.mean(), MIN_SUPPORTED_FRACTION)
        barrier = schedule.compute_cumulative_barrier(1 - swap_rates)
        preconditioners = [ladder.get_preconditioner(index) for index in range(len(swap_rates))]
        positions, scores = (np.moveaxis(statistics[name], 2, 0) for name in ("position", "score"))
        has_new_mode = False
        if warmup.round_count > 1:
            draws = np.array([each.unwhiten(z) for each, z in zip(preconditioners, positions, strict=True)])
            warmup, has_new_mode = warmup._find_modes(target, sampler, draws)
        size = warmup._choose_ladder_size(barrier)
        trip_count = statistics["round_trips"].mean() * length * sampler.chain_count
        has_converged = size == len(barrier) and not has_new_mode and warmup._has_converged(barrier, trip_count)
        if remaining == 0 or (remaining is None and (has_converged or warmup.round_count >= len(ROUND_LENGTHS))):
            time = np.nan_to_num(compute_autocorrelation_time(series)).max() * (3 / 4) * length / series.shape[2]
            return warmup._finish(sampler, findings, statistics, barrier, time)

        if is_supported.sum() >= MIN_REFERENCE_DRAW_COUNT:
            warmup = replace(warmup, beta_scale=_estimate_beta_scale(log_ratios[is_supported]))
        if replicas.fits_preconditioners(sampler):
            preconditioners = [
                fit_preconditioner(*arguments, trust_scores=target.backend.has_gradient)[0]
                for arguments in zip(preconditioners, positions, scores, strict=True)
            ]
        betas = schedule.space_betas(ladder.betas, barrier, size, warmup.beta_scale)
        sampler = replicas.move_replicas(sampler, betas, preconditioners, stack_modes(list(warmup.modes)))
        return StageResult(warmup, sampler, findings)

    def _initialize(self, target: Target, sampler: SamplerState) -> tuple[Self, SamplerState]:
        beta_scale = DISCRETE_BETA_SCALE if target.parameters.discrete else CONTINUOUS_BETA_SCALE
        warmup = replace(self, initial_preconditioner=sampler.preconditioner, beta_scale=beta_scale)
        warmup = warmup._find_modes(target, sampler, sampler.get_flat_positions()[None, None])[0]
        size, betas = INITIAL_TEMPERATURE_COUNT, (barrier := np.array([0.0, 1.0]))
        if (predicted := replicas.predict_barrier(target, sampler)) is not None:
            size = min(schedule.choose_temperature_count(predicted[-1]), MAX_PREDICTED_TEMPERATURE_COUNT)
            betas, barrier = schedule.PREDICTED_BETAS, predicted
        betas = schedule.space_betas(betas, barrier, self.config.rungs or size, beta_scale)
        return warmup, replicas.create_replicas(target, sampler, self.config, betas, stack_modes(list(warmup.modes)))

    def _choose_round_length(self, chain_count: int) -> int:
        length = ROUND_LENGTHS[min(self.round_count, len(ROUND_LENGTHS) - 1)]
        length = max(length * ROUND_CHAIN_COUNT // max(chain_count, ROUND_CHAIN_COUNT), ROUND_LENGTHS[0])
        remaining = self.remaining_scan_count
        return length if remaining is None or remaining >= 2 * length else remaining

    def _choose_ladder_size(self, barrier: np.ndarray) -> int:
        size, ideal = len(barrier), schedule.choose_temperature_count(barrier[-1])
        is_near = size / MAX_EXCESS_SIZE_RATIO <= ideal <= size or self.round_count < FIXED_SIZE_ROUND_COUNT
        return self.config.rungs or (size if is_near else ideal)

    def _has_converged(self, barrier: np.ndarray, round_trip_count: float) -> bool:
        steps = np.diff(barrier)
        is_even = steps.max() < MAX_BARRIER_STEP_RATIO * steps.mean() + BARRIER_STEP_TOLERANCE
        return is_even and self.round_count >= MIN_ROUND_COUNT and round_trip_count >= MIN_ROUND_TRIP_COUNT

    def _find_modes(self, target: Target, sampler: SamplerState, draws: np.ndarray) -> tuple[Self, bool]:
        """Maximize from draws (replica, ..., d) that lie in no known mode. Also returns whether a find matters."""
        preconditioner, modes = self.initial_preconditioner, list(self.modes)
        is_searchable = target.backend.has_gradient and not target.parameters.discrete
        if not (self.config.jumps and is_searchable and preconditioner and draws.shape[-1] <= MAX_DENSE_DIMENSION):
            return self, False
        rng = np.random.default_rng([*sampler.chains.prng_seed[0], self.round_count])
        search = ModeSearch(target, preconditioner, rng)
        starts = [] if self.round_count else [search.select_starts(search.draw_probes(), RANDOM_START_COUNT)]
        start_count = STARTS_PER_ROUND * self.round_count  # So that the search stays a small part of each round.
        for subset in draws[-1], draws[len(draws) // 2 :], draws:
            candidates = rng.permutation(subset.reshape(-1, draws.shape[-1]))[: CANDIDATES_PER_START * start_count]
            is_known = np.any([mode.contains(candidates) for mode in modes] or [np.zeros(len(candidates))], 0)
            starts.append(preconditioner.whiten(candidates[~is_known][:start_count]))
        z = np.concatenate(starts)
        found = search.find_modes(z, modes, MAX_OPTIMIZER_STEPS, MAX_MODE_COUNT) if len(z) else []
        min_log_mass = max((mode.log_mass for mode in modes + found), default=0) - MAX_LOG_MASS_GAP
        return replace(self, modes=(*modes, *found)), any(mode.log_mass > min_log_mass for mode in found)

    def _finish(
        self,
        sampler: SamplerState,
        findings: Findings,
        statistics: dict[str, np.ndarray],
        barrier: np.ndarray,
        autocorrelation_time: float,
    ) -> StageResult:
        ladder, config = replicas.get_ladder(sampler), self.config
        betas = ladder.betas
        log_weights = (np.diff(betas) * statistics["log_ratio"][..., :-1]).reshape(-1, len(betas) - 1)
        offsets = np.nan_to_num(np.logaddexp.reduce(log_weights) - np.log(len(log_weights)), neginf=0, posinf=0)
        ladder = ladder._replace(modes=stack_modes(list(self.modes)), log_ratio_offsets=offsets)
        if isinstance(config, TemperedTransitions):
            betas = schedule.space_betas(betas, barrier, choose_step_count(config, barrier[-1]) + 1, self.beta_scale)
            indices = schedule.find_nearest_betas(ladder.betas[1:], betas).astype(np.int32)
            sampler = replace(
                sampler, transition=TemperedTransition(ladder, config.jumps, AnnealingSchedule(betas, indices))
            )
        elif isinstance(config, ParallelTempering):
            trip_rate = max(statistics["round_trips"].mean(), MIN_ROUND_TRIPS_PER_DRAW / MAX_SCAN_COUNT)
            required = max(autocorrelation_time / MAX_AUTOCORRELATION_TIME, MIN_ROUND_TRIPS_PER_DRAW / trip_rate)
            scan_count = int(config.scans or min(np.ceil(required), MAX_SCAN_COUNT))
            sampler = replace(sampler, transition=replicas.build_parallel_transition(config, ladder, scan_count))
        outcome = TemperatureLadder(betas, float(barrier[-1]), len(self.modes), float(offsets.sum()))
        return StageResult(None, replicas.share_step_sizes(sampler), replace(findings, ladder=outcome))


def _run_round(
    sampler: SamplerState, findings: Findings, length: int, runner: WindowRunner
) -> tuple[SamplerState, Findings, dict[str, np.ndarray], np.ndarray]:
    """From the last three quarters, return the statistics, each (chain, scan, ...), and some series of the target."""
    target, has_invalid_state = runner.executor.get_target(sampler), findings.has_invalid_replica_state

    def select_columns(records: RecordBatch) -> np.ndarray:
        nonlocal has_invalid_state
        assert records.statistics is not None
        has_invalid_state |= bool(records.has_status(TransitionStatus.INVALID_DISCRETE_STATE).any())
        outputs = records["outputs"][:: len(records["outputs"]) // MAX_MEASURED_SERIES_COUNT + 1]
        return np.concatenate([records.statistics, records["log_density"][None], outputs], dtype=float)

    sampler, buffer = runner.run(sampler, length, ROUND_RATES, ROUND_MAX_ELEMENTS, select_columns)
    layout = sampler.transition.get_statistics_layout(target.schema)
    assert layout
    columns, series = np.split(buffer.filled[..., buffer.filled.shape[2] // 4 :], [layout.columns.size])
    statistics = layout.columns.split(np.moveaxis(columns, 0, -1))
    is_too_narrow = findings.is_reference_too_narrow or bool(statistics["uncovered"].any())
    findings = replace(findings, is_reference_too_narrow=is_too_narrow, has_invalid_replica_state=has_invalid_state)
    return sampler, sampler.transition.update_findings(findings, target, sampler), statistics, series


def _estimate_beta_scale(log_ratios: np.ndarray) -> float:
    """The β at which the weights of the reference's draws begin to vary."""
    spread = max(np.ptp(np.quantile(log_ratios, [0.5, 0.95])), 1 / MAX_BETA_SCALE)
    return float(np.clip(0.5 / spread, MIN_BETA_SCALE, MAX_BETA_SCALE))
