"""Corrections of the step size, which `Kernel.tune` adapts for each chain. The constants are empirical."""

import math
from dataclasses import replace

import numpy as np

from srmc.adaptation.trajectory import has_local_step_size
from srmc.engine.state import SamplerState, get_draw_positions
from srmc.recording.findings import Findings
from srmc.recording.records import RecordBatch, TransitionStatus
from srmc.runtime.dtypes import use_dtype
from srmc.targets import Target
from srmc.targets.gradient_check import find_mismatch
from srmc.transforms.triangular import TriangularMap

MIN_RELATIVE_STEP_SIZE = 0.05  # Of the step size for a standard normal. Below it, the step size has collapsed.
MIN_TARGET_ACCEPT, TARGET_ACCEPT_REDUCTION = 0.1, 0.8
CHECKED_DRAW_COUNT = 32
DIMENSIONS_PER_MISFIT = 10
MAX_FAILING_CHAIN_FRACTION = 0.05  # Among thousands of chains, some always diverge or stall.
MAX_STEP_SIZE_REDUCTION = 4  # For the sake of the chains that end in a funnel's neck.
MAX_LOG_COORDINATE_STEP = 0.6  # In unconstrained units. Leapfrog is then stable where exp(coordinate) is up to 11.
MAX_REGULAR_LOG_SD = 5.0  # Gamma(0.2) has this.


def choose_initial_step_size(sampler: SamplerState) -> float:
    """The default kernel is exact for a normal, so under a learned map its misfit takes the role of the dimension."""
    dimension, transform = sampler.preconditioner.dimension, sampler.transform
    if isinstance(transform, TriangularMap) and has_local_step_size(sampler):
        dimension = min(dimension, math.ceil(1 + DIMENSIONS_PER_MISFIT * transform.misfit))
    return sampler.kernel.get_initial_step_size(dimension)


def lower_target_acceptance(
    target: Target, sampler: SamplerState, findings: Findings, records: RecordBatch
) -> tuple[SamplerState, Findings] | None:
    """At a discontinuity or a wrong gradient, no step size reaches the target acceptance. Returns None elsewhere."""
    initial_step_size = sampler.kernel.get_initial_step_size(target.schema.dimension)
    if (
        sampler.kernel.step_size
        or not target.backend.has_gradient
        or sampler.target_accept < MIN_TARGET_ACCEPT
        or np.median(np.asarray(sampler.states.step_size)) > MIN_RELATIVE_STEP_SIZE * initial_step_size
    ):
        return None
    if not (findings.is_nonsmooth or records.has_status(TransitionStatus.NONFINITE_GRADIENT).any()):
        indices = np.arange(0, records.draw_count, -(-records.draw_count // CHECKED_DRAW_COUNT))
        if find_mismatch(target, get_draw_positions(target, sampler.preconditioner, records, indices)) is None:
            return None
    target_accept = TARGET_ACCEPT_REDUCTION * min(sampler.target_accept, float(records["acceptance"].mean()))
    sampler = replace(sampler, target_accept=target_accept).with_states(step_size=initial_step_size)
    return sampler, replace(findings, is_nonsmooth=True)


def choose_shared_step_size(step_sizes: np.ndarray, is_local: bool) -> float:
    """The median over chains of (chain, draw), or less if that would freeze a chain that ends in a neck.

    If `is_local`, the kernel shortens its own step there.
    """
    median = np.exp(np.median(np.log(step_sizes).mean(1)))
    smallest_final = np.quantile(step_sizes[:, -1], MAX_FAILING_CHAIN_FRACTION, method="lower")
    # Leapfrog is unstable at about twice a tuned step size.
    return float(
        median if is_local or 2 * smallest_final > median else max(smallest_final, median / MAX_STEP_SIZE_REDUCTION)
    )


def compute_max_log_sd(target: Target, sampler: SamplerState) -> float:
    """The largest sd of a coordinate that is the log of the distance to a bound."""
    with use_dtype(target.dtype):
        supports = target.parameters.resolve(target.init)
    names = (name for name, support in supports.items() if support.has_log_coordinates)
    sds = sampler.preconditioner.compute_marginal_sds()[target.schema.unconstrained_layout.get_columns(names)]
    return float(sds.max(initial=0))


def has_singular_bound(target: Target, sampler: SamplerState) -> bool:
    """Such a tail ends in an edge that is too sharp for a learned map or a local step size."""
    return not target.learned_map and compute_max_log_sd(target, sampler) > MAX_REGULAR_LOG_SD


def limit_log_coordinate_step(target: Target, sampler: SamplerState) -> SamplerState | None:
    """Shorten the step if it spans too much of a log coordinate. Returns None if it does not.

    The log of Gamma(0.01) has a tail of scale 100, which sets the preconditioner, and an edge of scale 1. Few
    trajectories reach that edge, so the mean acceptance probability does not reveal it.
    """
    if not sampler.kernel.uses_leapfrog or sampler.kernel.step_size is not None:
        return None
    step_size = np.asarray(sampler.states.step_size)[0]
    if (coordinate_step := step_size * compute_max_log_sd(target, sampler)) <= MAX_LOG_COORDINATE_STEP:
        return None
    return sampler.with_states(step_size=float(step_size * MAX_LOG_COORDINATE_STEP / coordinate_step))
