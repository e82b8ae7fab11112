"""The first stage of warm-up: short windows, each followed by the adaptations, until they have converged.

Unless a comment gives another source, the constants are empirical. `benchmarks.speed` measures what they cost.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from srmc.adaptation.base import MAX_MEASURED_SERIES_COUNT, Adaptation, Window, compute_max_autocorrelation_time
from srmc.adaptation.coupling import CouplingAdaptation
from srmc.adaptation.fallback import fall_back_at_boundary
from srmc.adaptation.map_learning import MapLearning, describe_map
from srmc.adaptation.pilot import PilotRun
from srmc.adaptation.preconditioner import PreconditionerAdaptation, replace_transform
from srmc.adaptation.stage import MIN_WINDOW_LENGTH, RobbinsMonroRates, StageResult, WindowRunner
from srmc.adaptation.step_size import lower_target_acceptance
from srmc.adaptation.stragglers import find_stragglers, restart_stragglers
from srmc.adaptation.trajectory import TrajectoryAdaptation, has_trajectory_tuning
from srmc.engine.executor import Executor
from srmc.engine.state import SamplerState
from srmc.estimators.geometry import find_flattest_direction
from srmc.estimators.mcse import compute_autocorrelation_time
from srmc.recording.findings import Findings
from srmc.recording.placeholder import restore_tree
from srmc.recording.records import RecordBatch, TransitionStatus
from srmc.targets import Target
from srmc.targets.initialization import ascend_steep_gradients
from srmc.targets.layout import Layout
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION
from srmc.transforms.triangular import TriangularMap
from srmc.types import PyTree

WINDOW_RATES = RobbinsMonroRates(3, 3, 0.1)
WINDOW_FRACTION = 0.7  # Of a warm-up of fixed length. The pilot takes the rest.
MIN_WINDOW_DRAW_COUNT = 64  # Over all chains.
WINDOWS_PER_DOUBLING = 4  # While the chains are not stationary. A warm start gets as many windows to become so.
MAX_DRIFT_Z_SCORE = 3
# Warm-up ends when a window has this many draws, per dimension if the preconditioner is dense, and in effect.
FINAL_DRAW_COUNT, FINAL_DRAWS_PER_DIMENSION, FINAL_EFFECTIVE_DRAW_COUNT = 256, 3, 40
FINAL_AUTOCORRELATION_TIMES, DISCRETE_AUTOCORRELATION_TIMES = 5, 8  # That its last window must span.
MAX_WARMUP_STEPS, MAX_WARMUP_GRADIENTS = 1000, 15_000  # Per chain. It ends anyway once it has spent both.
MIN_NONFINITE_FRACTION, BOUNDARY_WINDOW_COUNT = 0.05, 3  # Of the steps, in consecutive windows: a hard boundary.
MAX_FLATNESS, IMPROPER_WINDOW_COUNT = 1e-7, 5  # A flat direction in consecutive windows: an improper density.
MAX_LOG_DENSITY = 1e20  # Above it, the density is unbounded.
MAX_OVERFLOWING_LOG_DENSITY = 1e6  # It also is above this, if the gradient has overflowed.


@dataclass(frozen=True)
class WindowedWarmup:
    requested_step_count: int | None  # None lets it stop at convergence.
    allows_kernel_fallback: bool
    is_warm_start: bool
    window_length: int = MIN_WINDOW_LENGTH
    nonstationary_window_count: int = 0
    nonfinite_window_count: int = 0  # This and the next count consecutive windows.
    flat_direction_window_count: int = 0
    autocorrelation_time: float = 1.0  # Of the median coordinate.
    has_diverged: bool = False  # In the second half of the last window.
    adaptation_states: dict[str, PyTree] = field(default_factory=dict)
    learning: MapLearning | None = None  # Until it has finished.

    label = "Warm-up"

    @property
    def is_improper(self) -> bool:
        return self.flat_direction_window_count >= IMPROPER_WINDOW_COUNT

    def advance(self, sampler: SamplerState, findings: Findings, runner: WindowRunner) -> StageResult:
        warmup, target = self, runner.executor.get_target(sampler)
        layout = target.schema.unconstrained_layout
        if not sampler.step_count:
            warmup, sampler = self._initialize(target, sampler)
            if warmup._count_remaining_steps(sampler) < warmup.window_length:
                return warmup._finish(sampler, findings, layout)
        remaining = warmup._count_remaining_steps(sampler)
        length = int(remaining) if remaining < 2 * warmup.window_length else warmup.window_length
        sampler, records = runner.record(sampler, length, WINDOW_RATES)
        if not target.schema.dimension:
            warmup, has_converged = replace(warmup, window_length=2 * warmup.window_length), _has_mixed(records, length)
        elif _is_unbounded(records):
            warmup, has_converged = replace(warmup, flat_direction_window_count=IMPROPER_WINDOW_COUNT), False
        else:
            warmup, sampler, findings, has_converged = warmup._adapt(sampler, findings, records, runner.executor)
        sampler = runner.executor.collect_evaluations(sampler)
        can_stop = has_converged or warmup.is_improper or _is_budget_exhausted(sampler)
        if length == remaining or (self.requested_step_count is None and can_stop):
            return warmup._finish(sampler, findings, layout)
        return StageResult(warmup, sampler, findings)

    def restore_states(self, sampler: SamplerState) -> Self:
        states = {
            name: restore_tree(self.adaptation_states.get(name), adaptation.init(sampler)[0], "state of the adaptation")
            for name, adaptation in self._create_adaptations(sampler).items()
        }
        return replace(self, adaptation_states=states)

    def _create_adaptations(self, sampler: SamplerState, trusts_scores: bool = True) -> dict[str, Adaptation]:
        """In the order in which they run."""
        adaptations: dict[str, Adaptation] = {}
        flags = self.is_warm_start, self.is_improper
        if sampler.kernel.uses_preconditioner:
            adaptations["preconditioner"] = PreconditionerAdaptation(trusts_scores, *flags)
        if has_trajectory_tuning(sampler):
            adaptations["trajectory"] = TrajectoryAdaptation(self.allows_kernel_fallback, *flags)
        if any(block.coupling for block in sampler.blocks):
            adaptations["coupling"] = CouplingAdaptation()
        if (adaptation := sampler.kernel.create_adaptation()) is not None:
            adaptations["kernel"] = adaptation
        return adaptations

    def _initialize(self, target: Target, sampler: SamplerState) -> tuple[Self, SamplerState]:
        if self.requested_step_count != 0:
            scores = sampler.preconditioner.unwhiten_score(np.asarray(sampler.states.point.score, float))
            if (positions := ascend_steep_gradients(target, sampler.get_flat_positions(), scores)) is not None:
                sampler = sampler.with_positions(target, positions, sampler.preconditioner)
        states = {}
        for name, adaptation in self._create_adaptations(sampler).items():
            states[name], sampler = adaptation.init(sampler)
        length = max(MIN_WINDOW_LENGTH, MIN_WINDOW_DRAW_COUNT // sampler.chain_count)
        return replace(self, window_length=length, adaptation_states=states), sampler

    def _finish(self, sampler: SamplerState, findings: Findings, layout: Layout) -> StageResult:
        for name, adaptation in self._create_adaptations(sampler).items():
            sampler = adaptation.finalize(self.adaptation_states[name], sampler)
        if isinstance(sampler.transform, TriangularMap):
            findings = findings.add_note(describe_map(layout, sampler.transform))
        step_count = self.requested_step_count
        pilot = PilotRun(step_count, self.allows_kernel_fallback, self.autocorrelation_time, self.has_diverged)
        return StageResult(None if step_count == 0 else pilot, sampler, replace(findings, is_improper=self.is_improper))

    def _count_remaining_steps(self, sampler: SamplerState) -> float:
        if self.requested_step_count is None:
            return np.inf
        return int(WINDOW_FRACTION * self.requested_step_count) - sampler.step_count

    def _adapt(
        self, sampler: SamplerState, findings: Findings, records: RecordBatch, executor: Executor
    ) -> tuple[Self, SamplerState, Findings, bool]:
        """Apply all that one window shows. The last result is whether no further window is needed."""
        sampler, window = _open_window(executor.get_target(sampler), sampler, records)
        second_half = window.second_half
        is_nonfinite = second_half.has_status(TransitionStatus.NONFINITE_DENSITY).mean() > MIN_NONFINITE_FRACTION
        nonfinite_count = self.nonfinite_window_count + 1 if is_nonfinite else 0
        warmup = replace(
            self, nonfinite_window_count=nonfinite_count, has_diverged=bool(second_half["divergent"].any())
        )
        if not window.is_drifting:
            # During drift, a non-finite log density is usually overflow and not a hard boundary.
            if nonfinite_count >= BOUNDARY_WINDOW_COUNT and self.allows_kernel_fallback:
                sampler = fall_back_at_boundary(sampler)
            lowered = lower_target_acceptance(window.target, sampler, findings, second_half)
            sampler, findings = lowered or (sampler, findings)
        elif self.is_warm_start and self.nonstationary_window_count < WINDOWS_PER_DOUBLING:
            warmup = replace(warmup, nonstationary_window_count=self.nonstationary_window_count + 1)
            return warmup, sampler, findings, False
        warmup, sampler, window = warmup._run_adaptations(sampler, window, executor)
        if warmup.learning and not (nonfinite_count or warmup.flat_direction_window_count or findings.is_nonsmooth):
            step_limit = 0 if _is_budget_exhausted(sampler) else warmup._count_remaining_steps(sampler)
            learning, sampler, length = warmup.learning.update(sampler, window, executor, step_limit)
            warmup = replace(warmup, learning=learning)
            if length:
                return replace(warmup, window_length=length, is_warm_start=False), sampler, findings, False
        warmup, has_converged = warmup._choose_next_window(window, sampler.chain_count)
        is_waiting = warmup.learning is not None and sampler.step_count < warmup.learning.min_step_count
        return warmup, sampler, findings, has_converged and not is_waiting

    def _run_adaptations(
        self, sampler: SamplerState, window: Window, executor: Executor
    ) -> tuple[Self, SamplerState, Window]:
        # Scores say nothing of a hard boundary.
        trusts_scores = window.target.backend.has_gradient and not self.nonfinite_window_count
        states, transform = dict(self.adaptation_states), None
        for name, adaptation in self._create_adaptations(sampler, trusts_scores).items():
            result = adaptation.update(states[name], sampler, window)
            states[name], sampler, transform = result.state, result.sampler, result.transform or transform
            has_converged = window.has_converged and bool(result.has_converged)
            window = window.update(sampler.preconditioner, has_converged)
        if transform:
            sampler = replace_transform(sampler, transform, window, executor)
        records = window.records
        is_flat = self.is_improper or (
            trusts_scores
            and not window.has_converged
            and find_flattest_direction(records["position"], records["score"])[0] < MAX_FLATNESS
        )
        flat_count = self.flat_direction_window_count + 1 if is_flat else 0
        return replace(self, adaptation_states=states, flat_direction_window_count=flat_count), sampler, window

    def _choose_next_window(self, window: Window, chain_count: int) -> tuple[Self, bool]:
        length, dimension = self.window_length, window.preconditioner.dimension
        if not window.is_stationary:
            count = self.nonstationary_window_count + 1
            length *= 1 if count % WINDOWS_PER_DOUBLING else 2
            return replace(self, window_length=length, nonstationary_window_count=count, is_warm_start=False), False
        if self.is_warm_start:
            return replace(self, window_length=2 * length), True
        # The median coordinate stands for the preconditioner. The slowest may still drift along a ridge.
        time = float(np.median(window.autocorrelation_times[1:]))
        dense_draw_count = FINAL_DRAWS_PER_DIMENSION * dimension * (dimension <= MAX_DENSE_DIMENSION)
        has_draws = length * chain_count >= max(FINAL_DRAW_COUNT, dense_draw_count, FINAL_EFFECTIVE_DRAW_COUNT * time)
        is_final = has_draws and length >= FINAL_AUTOCORRELATION_TIMES * compute_max_autocorrelation_time(
            window.records
        )
        return replace(self, window_length=2 * length, autocorrelation_time=time), bool(is_final)


def _open_window(target: Target, sampler: SamplerState, records: RecordBatch) -> tuple[SamplerState, Window]:
    """Restart any stragglers, drop their draws, and test the others for drift."""
    half = len(records) // 2
    is_straggler = find_stragglers(target, sampler, records.select_draws(slice(half, None)))
    if is_drifting := bool(is_straggler.any()):
        sampler, records = restart_stragglers(sampler, is_straggler), records.select_chains(~is_straggler)
    with np.errstate(all="ignore"):
        change = records["log_density"][:, half:].mean(1) - records["log_density"][:, :half].mean(1)
        # At stationarity the log density is at worst a random walk, with steps of about sqrt(d / 2).
        change_sd = np.sqrt((target.schema.dimension / 2 + 1) * len(records) / 3)
        is_drifting |= bool(np.abs(change).max() > MAX_DRIFT_Z_SCORE * change_sd)
    return sampler, Window(target, records, sampler.preconditioner, sampler.preconditioner, is_drifting)


def _is_unbounded(records: RecordBatch) -> bool:
    has_overflowed = not np.isfinite(records["score"]).all()
    return bool(records["log_density"].max() > (MAX_OVERFLOWING_LOG_DENSITY if has_overflowed else MAX_LOG_DENSITY))


def _has_mixed(records: RecordBatch, step_count: int) -> bool:
    """For a target without continuous parameters. A drifting log density shows as a long autocorrelation time."""
    outputs = records["outputs"][:: len(records["outputs"]) // MAX_MEASURED_SERIES_COUNT + 1]
    series = np.concatenate([records["log_density"][None], outputs])
    times = np.nan_to_num(compute_autocorrelation_time(series - series.mean(2, keepdims=True))) * records.stride
    return bool(step_count >= DISCRETE_AUTOCORRELATION_TIMES * max(times[0], np.median(times), 2))


def _is_budget_exhausted(sampler: SamplerState) -> bool:
    gradients_per_chain = max(sampler.gradient_count / sampler.chain_count, sampler.step_count)
    has_spent_gradients = not sampler.preconditioner.dimension or gradients_per_chain >= MAX_WARMUP_GRADIENTS
    return sampler.step_count >= MAX_WARMUP_STEPS and has_spent_gradients
