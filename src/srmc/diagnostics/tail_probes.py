"""Evaluates the reported quantities beyond the draws, to learn the scale of what no draw has shown."""

import numpy as np

from srmc.engine.state import get_draw_positions
from srmc.estimators.unseen_mass import append_switch_probes, inflate_draws
from srmc.recording.records import RecordBatch
from srmc.targets import Target
from srmc.tracing.switches import MAX_RELEVANT_EXTRAPOLATION, find_crossings
from srmc.tracing.traced_function import TracedFunction
from srmc.transforms import Preconditioner


def compute_tail_probes(
    target: Target,
    preconditioner: Preconditioner,
    records: RecordBatch,
    indices: np.ndarray,
    kept_names: list[str],
    has_boundary: bool,
) -> np.ndarray:
    """Return (quantity, probe): the kept outputs, then the tracked quantities, at the draws `indices` when inflated."""
    schema, draws = target.schema, get_draw_positions(target, preconditioner, records, indices)
    z = inflate_draws(records["position"].reshape(schema.dimension, -1), indices)
    probes = get_draw_positions(target, preconditioner, records, indices, z.T)
    if has_boundary:  # A quantity need not be defined where the density is zero.
        is_outside = ~np.isfinite(target.evaluate(probes)[0])
        probes[is_outside] = draws[is_outside]
    tracked_columns = schema.output_layout.size + np.arange(schema.tracked_layout.size)
    columns = np.r_[schema.output_layout.get_columns(kept_names), tracked_columns]
    values = target.evaluate_outputs(probes)[:, columns].T

    derived = np.concatenate([records["outputs"][target.parameters.layout.size :], records["tracked"]])
    if has_boundary or np.ptp(derived, (1, 2)).all():
        return values
    is_continuous = np.arange(draws.shape[1]) < schema.dimension
    points = find_switch_points(target.compute_outputs, draws.astype(target.dtype), is_continuous)
    return append_switch_probes(values, target.evaluate_outputs(points)[:, columns].T) if len(points) else values


def find_switch_points(function: TracedFunction, draws: np.ndarray, is_continuous: np.ndarray) -> np.ndarray:
    """Points just beyond the switches near the draws. A constant quantity may be an event too narrow for the probes."""
    crossings = find_crossings(function, draws, is_continuous)
    return crossings.outer[crossings.extrapolation < MAX_RELEVANT_EXTRAPOLATION] if crossings else draws[:0]
