"""Whether a target reproduces stored values up to rounding. The constants are empirical."""

from collections.abc import Callable

import numpy as np

from srmc.engine.state import get_draw_positions
from srmc.recording.trace import Trace
from srmc.runtime.dtypes import use_dtype
from srmc.targets.supports import Interval
from srmc.targets.target import ROUNDING_EXPONENT, Target
from srmc.transforms import Preconditioner

MAX_CHECKED_DENSITY_COUNT, MAX_CHECKED_CALL_COUNT = 1024, 256  # With a gradient, and without one.
MAX_PERTURBATION_COUNT, PERTURBATION_ULPS, PERTURBATION_MARGIN = 32, 8, 4
BOUND_ROUNDING_ULPS, MAX_RESOLVED_ERROR = 64, 1e-3  # A value with a larger relative error is not compared.


def reproduces_draws(target: Target, preconditioner: Preconditioner, trace: Trace) -> bool:
    """Whether `target` gives the recorded log density, outputs and tracked quantities at the examined draws."""
    if not trace.has_examined_records or (target.parameters.discrete and not trace.schema.discrete_layout.size):
        return True
    records, continuous = trace.get_examined_records(), slice(trace.schema.dimension)
    indices, log_densities = np.arange(records.draw_count), records["log_density"].reshape(-1, 1)
    outputs = np.concatenate([records["outputs"], records["tracked"]]).reshape(-1, len(indices)).T
    # A changed bound shows first at the draws of lowest density.
    count = MAX_CHECKED_DENSITY_COUNT if target.backend.has_gradient else MAX_CHECKED_CALL_COUNT
    subset = np.union1d(np.argsort(log_densities, None)[: count // 2], indices[:: -(-2 * len(indices) // count)])
    if target.batch_density and target.batch_density.has_blobs:  # Each output then costs a call.
        indices, outputs = subset, outputs[subset]
    # A program's other outputs may be random functions of a position's exact bits. The probes compare those.
    columns = slice(target.parameters.layout.size if target.program else None)
    for evaluate, checked, expected in [
        (lambda positions: target.evaluate_outputs(positions)[:, columns], indices, outputs[:, columns]),
        (lambda positions: target.evaluate(positions)[0][:, None], subset, log_densities[subset]),
    ]:
        positions = get_draw_positions(target, preconditioner, records, checked)
        rounding = np.zeros_like(positions)
        rounding[:, continuous] = np.finfo(target.dtype).eps * (np.abs(positions[:, continuous]) + preconditioner.scale)
        if not _matches_within_rounding(evaluate, positions, rounding, expected, target):
            return False
    return True


@np.errstate(all="ignore")
def compute_bound_allowance(target: Target, positions: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The rounding error of `expected` at positions whose constrained values are too near a bound to resolve.

    A stored run may have been evaluated there without the extrapolation of `targets/singular_bounds.py`.
    """
    depths, limits = np.zeros(len(positions)), np.finfo(target.dtype)
    with use_dtype(target.dtype):
        supports = target.parameters.resolve(target.init)
    positions = target.to_unconstrained(positions)
    for name, support in supports.items():
        if support.has_log_coordinates:
            depth = np.abs(positions[:, target.schema.unconstrained_layout.slices[name]]).max(1, initial=0)
            # A positive number keeps its relative precision until it underflows.
            is_positive = isinstance(support, Interval) and support.high is None and not np.any(support.low)
            depths = np.maximum(depths, depth + is_positive * np.log(limits.tiny) / 2)
    relative_errors = BOUND_ROUNDING_ULPS * limits.eps * np.exp(depths)[:, None]
    return np.where(relative_errors > MAX_RESOLVED_ERROR, np.inf, relative_errors * (1 + np.abs(expected)))


@np.errstate(all="ignore")
def find_mismatches(
    values: np.ndarray, expected: np.ndarray, dtype: np.dtype, allowance: np.ndarray | float = 0.0
) -> np.ndarray:
    """Where they differ by more than rounding error, relative to the largest finite value of each column."""
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(0)
    tolerance = float(np.finfo(dtype).eps) ** ROUNDING_EXPONENT * scale + allowance
    is_close = (np.abs(values - expected) <= tolerance) | np.isinf(tolerance)
    return ~(is_close | (values == expected) | (np.isnan(values) & np.isnan(expected)))


def _matches_within_rounding(
    evaluate: Callable[[np.ndarray], np.ndarray],
    positions: np.ndarray,
    rounding: np.ndarray,
    expected: np.ndarray,
    target: Target,
) -> bool:
    """A comparison or a cancellation magnifies the `rounding` error of `positions`, so its effect is measured."""
    values, generator = evaluate(positions), np.random.default_rng(0)
    allowance = compute_bound_allowance(target, positions, expected)
    for _ in range(MAX_PERTURBATION_COUNT):
        if not (is_suspect := find_mismatches(values, expected, target.dtype, allowance).any(1)).any():
            return True
        shifts = (
            generator.uniform(-PERTURBATION_ULPS, PERTURBATION_ULPS, rounding[is_suspect].shape) * rounding[is_suspect]
        )
        with np.errstate(all="ignore"):
            changes = np.abs(evaluate(positions[is_suspect] + shifts) - values[is_suspect])
            allowance[is_suspect] = np.fmax(allowance[is_suspect], PERTURBATION_MARGIN * changes)
    return False
