"""What the default kernel does on hard geometry: a higher target acceptance, and then NUTS.

The constants are empirical. `benchmarks.reliability.hard_inputs` has the targets that need them.
"""

from dataclasses import replace

from srmc.adaptation.step_size import MAX_FAILING_CHAIN_FRACTION
from srmc.adaptation.trajectory import has_local_step_size
from srmc.engine.state import SamplerState
from srmc.kernels import NUTS
from srmc.recording.records import RecordBatch, TransitionStatus

FALLBACK_KERNEL = NUTS()
FALLBACK_TARGET_ACCEPT = 0.97
BOUNDARY_TARGET_ACCEPT = 0.7  # A trajectory that crosses a hard boundary is rejected at any step size.
MIN_BOUNDARY_FRACTION = 0.02  # Of the pilot's steps, for a hard boundary to count.
MIN_MEAN_ACCEPTANCE = 0.5  # Below it, a chain counts as failing.
MIN_CHAIN_ACCEPTANCE = 0.01  # One chain below it is enough.
MAX_REFINED_DIVERGENCE_RATE = 0.02  # In a chain with a local step size. A few divergences are not worth a fallback.


def fall_back_at_boundary(sampler: SamplerState) -> SamplerState:
    return replace(_use_fallback_kernel(sampler), target_accept=BOUNDARY_TARGET_ACCEPT)


def fall_back_after_pilot(sampler: SamplerState, records: RecordBatch) -> SamplerState | None:
    """Return a more robust sampler, or None if the pilot shows no need for one."""
    if not _has_failing_chains(sampler, records):
        return None
    # A shorter step comes first, since it compiles nothing. NUTS keeps the part of a trajectory before a hard boundary.
    if records.has_status(TransitionStatus.NONFINITE_DENSITY).mean() > MIN_BOUNDARY_FRACTION:
        return fall_back_at_boundary(sampler)
    if sampler.target_accept == FALLBACK_TARGET_ACCEPT:
        return _use_fallback_kernel(sampler)
    return replace(sampler, target_accept=FALLBACK_TARGET_ACCEPT)


def _use_fallback_kernel(sampler: SamplerState) -> SamplerState:
    return replace(sampler, kernel=FALLBACK_KERNEL).with_states(tuning=None)


def _has_failing_chains(sampler: SamplerState, records: RecordBatch) -> bool:
    acceptance = records["acceptance"].mean(1)
    max_rate = MAX_REFINED_DIVERGENCE_RATE if has_local_step_size(sampler) else 0
    is_failing = (records["divergent"].mean(1) > max_rate) | (acceptance < MIN_MEAN_ACCEPTANCE)
    return bool(is_failing.mean() > MAX_FAILING_CHAIN_FRACTION or acceptance.min() < MIN_CHAIN_ACCEPTANCE)
