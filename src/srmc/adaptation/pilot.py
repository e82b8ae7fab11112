"""The pilot run at the end of warm-up, which fixes one step size for all chains.

Its untilted draws also calibrate repellence, and show whether the default kernel needs a fallback. The constants are
empirical.
"""

from dataclasses import dataclass, replace

import numpy as np

from srmc.adaptation.fallback import FALLBACK_KERNEL, fall_back_after_pilot
from srmc.adaptation.stage import RobbinsMonroRates, StageResult, WarmupStage, WindowRunner
from srmc.adaptation.step_size import (
    choose_shared_step_size,
    has_singular_bound,
    limit_log_coordinate_step,
    lower_target_acceptance,
)
from srmc.adaptation.trajectory import add_work_per_draw, has_local_step_size
from srmc.engine.state import SamplerState
from srmc.recording.findings import Findings

PILOT_DRAW_COUNT, MIN_PILOT_LENGTH = 400, 48  # Over all chains, and in steps per chain.
REFERENCE_AUTOCORRELATION_TIME, MAX_LENGTH_FACTOR = 3, 20  # Slower chains get a proportionally longer pilot.
TUNED_RATES, UNTUNED_RATES = RobbinsMonroRates(0.6, 6, 0.03), RobbinsMonroRates(3, 6, 0.03)
HIGH_TARGET_ACCEPT = 0.95  # Above it, acceptance can exceed the target by so little that the rate is doubled.
MIN_STABLE_ACCEPTANCE = 1e-20  # An energy error of 46, which is an instability that has not yet diverged.


@dataclass(frozen=True)
class PilotRun:
    """A stage of warm-up. It repeats after each change that it makes to the sampler."""

    final_step_count: int | None  # Where warm-up must end, if the user has fixed that.
    allows_kernel_fallback: bool
    autocorrelation_time: float  # This and the next are of the last window.
    has_diverged: bool

    label = "Warm-up"

    def advance(self, sampler: SamplerState, findings: Findings, runner: WindowRunner) -> StageResult:
        target, is_automatic = runner.executor.get_target(sampler), self.final_step_count is None
        can_fall_back = self.allows_kernel_fallback and sampler.kernel != FALLBACK_KERNEL and not findings.is_improper
        can_fall_back &= target.schema.dimension > 0
        factor = np.clip(self.autocorrelation_time / REFERENCE_AUTOCORRELATION_TIME, 1, MAX_LENGTH_FACTOR)
        length = max(MIN_PILOT_LENGTH, int(PILOT_DRAW_COUNT / sampler.chain_count * factor))
        if self.final_step_count is not None:
            remaining = self.final_step_count - sampler.step_count
            can_fall_back &= remaining >= 2 * MIN_PILOT_LENGTH
            length = remaining // 2 if can_fall_back else remaining
        rates = TUNED_RATES if sampler.step_count else UNTUNED_RATES
        if sampler.target_accept > HIGH_TARGET_ACCEPT:
            rates = replace(rates, initial=2 * rates.initial)
        sampler, pilot = runner.record(sampler, length, rates)
        if not target.schema.dimension:
            return StageResult(None, sampler, findings, pilot)

        tuned = pilot.select_draws(slice(len(pilot) // 4, None))
        is_local = has_local_step_size(sampler) and not has_singular_bound(target, sampler)
        if sampler.kernel.step_size is None:
            sampler = sampler.with_states(step_size=choose_shared_step_size(tuned["step_size"], is_local))
        if is_automatic and (lowered := lower_target_acceptance(target, sampler, findings, tuned)):
            return StageResult(self, *lowered)
        is_unstable = self.has_diverged or tuned["divergent"].any() or tuned["acceptance"].min() < MIN_STABLE_ACCEPTANCE
        limited = limit_log_coordinate_step(target, sampler) if is_unstable and not is_local else None
        sampler = limited or sampler
        if limited and is_automatic:
            sampler, pilot = runner.record(sampler, length, np.zeros_like)
            tuned = pilot
        if can_fall_back and not findings.is_nonsmooth and (robust := fall_back_after_pilot(sampler, tuned)):
            return StageResult(self, robust, findings)
        if is_automatic or sampler.step_count == self.final_step_count:
            is_regular = not (findings.is_nonsmooth or findings.is_improper)
            return StageResult(None, add_work_per_draw(sampler, tuned) if is_regular else sampler, findings, pilot)
        return StageResult(self, sampler, findings)

    def restore_states(self, sampler: SamplerState) -> WarmupStage:
        return self
