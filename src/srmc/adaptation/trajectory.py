"""The adaptation of `TrajectoryTuning`: the integration time, the step limit, momentum refreshes and repeats.

The constants are empirical.
"""

from bisect import bisect
from dataclasses import dataclass

import numpy as np

from srmc.adaptation.base import Adaptation, Window, WindowResult, compute_max_autocorrelation_time
from srmc.adaptation.preconditioner_fit import estimate_max_sd
from srmc.engine.state import SamplerState
from srmc.kernels.base import MAX_LEAPFROG_STEPS, TrajectoryTuning
from srmc.recording.records import RecordBatch
from srmc.types import PyTree

# Long trajectories are wasted before the preconditioner fits, so their limit starts low and grows when it binds.
INITIAL_LEAPFROG_STEPS = 8.0
NONSTATIONARY_GROWTH, STATIONARY_GROWTH = 1.5, 4
MAX_LOG_DENSITY_AUTOCORRELATION_TIME = 12.0  # In steps. Above it, each step gets more momentum refreshes.
REFRESH_MARGIN, MAX_REFRESH_COUNT = 1.5, 7
MAX_REFINEMENT_COUNT = 3.0
REQUIRED_AUTOCORRELATION_TIME = 4.0  # In draws, of the slowest coordinate. Repeats lower a longer one to it.
# A misfit is the variance of a whitened coordinate plus its score. Each of the latter two adds a repeat.
MAX_NORMAL_MISFIT, REPEAT_MISFITS = 0.002, (0.03, 0.7)
MAX_SUSPECTED_GRADIENTS = 20  # Per draw, with those repeats. Longer trajectories need none.
NONNORMAL_STEP_SIZE = 0.95  # Two such steps make a trajectory.
MAX_REPEAT_COUNT, MAX_GRADIENTS_PER_DRAW = 16, 1024  # The latter is what Stan's deepest tree costs.


@dataclass(frozen=True)
class TrajectoryAdaptation(Adaptation):
    allows_refreshes: bool
    is_warm_start: bool
    is_improper: bool

    def init(self, sampler: SamplerState) -> tuple[PyTree, SamplerState]:
        step_limit = MAX_LEAPFROG_STEPS if self.is_warm_start else INITIAL_LEAPFROG_STEPS
        return None, set_trajectory_tuning(sampler, max_leapfrog_steps=step_limit)

    def update(self, state: PyTree, sampler: SamplerState, window: Window) -> WindowResult:
        tuning, changes = sampler.states.tuning, {}
        if sampler.kernel.uses_preconditioner and not (self.is_warm_start and window.has_converged):
            changes["max_posterior_sd"] = max(estimate_max_sd(window.positions), 1.0) if window.is_stationary else 1.0
        step_limit = float(tuning.max_leapfrog_steps[0])
        if not self.is_improper and np.mean(window.second_half["gradients"]) > step_limit / 2:
            growth = STATIONARY_GROWTH if window.is_stationary else NONSTATIONARY_GROWTH
            changes["max_leapfrog_steps"] = min(growth * step_limit, MAX_LEAPFROG_STEPS)
        if tuning.max_refinement_count is not None:  # During drift, instability is no sign of the target's geometry.
            changes["max_refinement_count"] = 0.0 if window.is_drifting or self.is_improper else MAX_REFINEMENT_COUNT
        if self.allows_refreshes and window.is_stationary and not self.is_warm_start:
            time = window.autocorrelation_times[0]
            if time > MAX_LOG_DENSITY_AUTOCORRELATION_TIME:
                current = 0 if tuning.momentum_refresh_count is None else tuning.momentum_refresh_count[0]
                required = np.ceil(REFRESH_MARGIN * (1 + current) * time / MAX_LOG_DENSITY_AUTOCORRELATION_TIME) - 1
                changes["momentum_refresh_count"] = float(min(required, MAX_REFRESH_COUNT))
        return WindowResult(state, set_trajectory_tuning(sampler, **changes))

    def finalize(self, state: PyTree, sampler: SamplerState) -> SamplerState:
        return sampler if self.is_improper else set_trajectory_tuning(sampler, max_leapfrog_steps=MAX_LEAPFROG_STEPS)


def add_work_per_draw(sampler: SamplerState, records: RecordBatch) -> SamplerState:
    """Give each draw more steps and trajectories if some coordinate is not normal or mixes slowly in `records`."""
    if not has_local_step_size(sampler) or sampler.states.tuning.repeat_count is None:
        return sampler
    misfit = float(np.nan_to_num(np.var(records["position"] + records["score"], (1, 2)).max()))
    if misfit > MAX_NORMAL_MISFIT:  # The mean acceptance says little of the tails, where a long step is rejected.
        sampler = sampler.with_states(step_size=np.minimum(sampler.states.step_size, NONNORMAL_STEP_SIZE))
    count = float(sampler.states.tuning.repeat_count[0])
    gradient_count = float(records["gradients"].mean()) / count
    measured_count = count * compute_max_autocorrelation_time(records) / REQUIRED_AUTOCORRELATION_TIME
    # A pilot is too short to show the rare, slow excursions of a target that is not normal.
    suspected_count = min(1 + bisect(REPEAT_MISFITS, misfit), MAX_SUSPECTED_GRADIENTS / gradient_count)
    new_count = min(max(measured_count, suspected_count), MAX_GRADIENTS_PER_DRAW / gradient_count, MAX_REPEAT_COUNT)
    return set_trajectory_tuning(sampler, repeat_count=max(count, float(round(new_count))))


def has_trajectory_tuning(sampler: SamplerState) -> bool:
    return isinstance(sampler.states.tuning, TrajectoryTuning)


def has_local_step_size(sampler: SamplerState) -> bool:
    return has_trajectory_tuning(sampler) and sampler.states.tuning.max_refinement_count is not None


def set_trajectory_tuning(sampler: SamplerState, **fields: float | None) -> SamplerState:
    """It has no effect on a kernel without trajectories."""
    if not has_trajectory_tuning(sampler):
        return sampler
    return sampler.with_states(tuning=sampler.states.tuning._replace(**fields))
