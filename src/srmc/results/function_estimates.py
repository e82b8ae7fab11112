"""`fit.estimate(f)`: a user's function at the stored draws, and the estimate of its mean."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from srmc.diagnostics.diagnosis import Diagnosis
from srmc.diagnostics.tail_probes import find_switch_points
from srmc.errors import InputError
from srmc.estimators.mcse import Estimate
from srmc.estimators.methods import Method, Polynomial, estimate_mean
from srmc.estimators.unseen_mass import append_switch_probes
from srmc.recording.records import RecordBatch
from srmc.recording.trace import Trace
from srmc.results.trees import build_draw_tree, split_scalars
from srmc.runtime.batching import map_in_batches
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.memory import require_memory
from srmc.targets.layout import Layout, build_layout, unflatten_from_paths
from srmc.targets.numpy_functions import COMPARED_DRAW_COUNT, NumpyFunction, runs_without_jax, try_tracing
from srmc.targets.outputs import concatenate_arrays, flatten_result
from srmc.tracing.index_check import check_indices
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION
from srmc.types import Array, PyTree


class _DrawFunction(NamedTuple):
    compute_row: TracedFunction | Callable[[np.ndarray], np.ndarray]  # From the kept outputs of one draw.
    layout: Layout  # This and the next are of the result.
    tree_structure: PyTree

    def apply(self, outputs: np.ndarray) -> np.ndarray:
        """From (output, point) to (result entry, point)."""
        if isinstance(self.compute_row, TracedFunction):
            return map_in_batches(TracedFunction.__call__, self.compute_row, outputs.T).T
        with np.errstate(all="ignore"):
            return np.array([*map(self.compute_row, outputs.T)]).reshape(-1, self.layout.size).T


def estimate_function_mean(
    diagnosis: Diagnosis, records: RecordBatch, f: Callable[[PyTree], PyTree] | None, method: Method
) -> Estimate:
    """`f=None` is the identity, with each angle cut opposite its mean."""
    inputs, outputs = diagnosis.inputs, records["outputs"]
    function = _build_draw_function((lambda x: x) if f is None else f, inputs.trace, outputs[:, 0])
    require_memory(8 * function.layout.size * records.draw_count, "f at every draw")
    outputs = outputs.reshape(len(outputs), -1)
    values, probes, estimates = function.apply(outputs), inputs.findings.tail_probes, inputs.estimates
    if probes is not None:
        has_constant = bool((values == values[:, :1]).all(1).any())
        probes = _apply_at_probes(function, inputs.trace, outputs, probes[: len(outputs)], has_constant)
    series = np.ascontiguousarray(values).reshape(-1, *records.array.shape[1:])
    if f is None and np.isfinite(estimates.angle_bounds).any():
        series, probes = estimates.unwrap_angles(series, estimates.kept_indices[: len(series)]), None
    controls = estimates.control_variate_inputs
    if controls and method != Polynomial() and len(controls.score) > MAX_DENSE_DIMENSION:
        # These may be preconditioned so that each coordinate obeys Stein's identity alone. Other methods mix them.
        controls = controls._replace(position=records["position"].astype(float), score=records["score"].astype(float))
    regions = (region for region in inputs.findings.missed_regions if region.mean_shift is not None)
    value, error = estimate_mean(series, controls, method, probes, max((region.mass for region in regions), default=0))
    error[:] = np.nan if diagnosis.has_unknown_mcse else error
    parts = (split_scalars(function.layout, part) for part in (value, error))
    return Estimate(*(unflatten_from_paths(function.tree_structure, part) for part in parts))


def _build_draw_function(f: Callable[[PyTree], PyTree], trace: Trace, examples: np.ndarray) -> _DrawFunction:
    """`examples` is (output, draw)."""
    if not callable(f):
        raise InputError(f"f must be a function of one draw, got {f!r}.")
    example = examples[:, 0]
    structure: list[PyTree] = []

    def build_draw(row: Array) -> PyTree:
        return build_draw_tree(trace.schema, trace.schema.cast_outputs(trace.kept_outputs.split(row)))

    def apply_to_row(_: list[jax.Array], row: jax.Array) -> jax.Array:
        arrays, tree_structure = flatten_result("f", f(build_draw(row)))
        structure[:] = build_layout(arrays), tree_structure
        return concatenate_arrays([*arrays.values()], example.dtype)

    with use_dtype(example.dtype):
        traced = try_tracing(lambda: trace_function(apply_to_row, [], example))
        if traced:
            check_indices("f", traced, example)
            function = _DrawFunction(traced, *structure)
        if not traced or runs_without_jax(f, build_draw(example)):
            host = NumpyFunction("f", f, build_draw(example), example.dtype)
            examples = examples[:, :COMPARED_DRAW_COUNT]
            if not (traced and host.matches_rows([*map(build_draw, examples.T)], function.apply(examples).T)):
                function = _DrawFunction(
                    lambda row: host.compute_row(build_draw(row)), host.layout, host.tree_structure
                )
    if not function.layout.size:
        raise InputError("f must return at least one number.")
    return function


def _apply_at_probes(
    function: _DrawFunction, trace: Trace, outputs: np.ndarray, probes: np.ndarray, has_constant: bool
) -> np.ndarray:
    values = function.apply(probes)
    if not (has_constant and isinstance(function.compute_row, TracedFunction)):
        return values
    integers = trace.kept_outputs.get_columns(name for name in trace.kept_names if name in trace.schema.dtypes)
    extremes = np.unique([outputs.argmin(1), outputs.argmax(1)])[: probes.shape[1]]
    draws = np.c_[outputs[:, :: outputs.shape[1] // probes.shape[1] + 1], outputs[:, extremes]].T
    points = find_switch_points(function.compute_row, draws, ~np.isin(np.arange(len(outputs)), integers))
    # A line in the constrained space can leave the support.
    points = points[((points >= probes.min(1)) & (points <= probes.max(1))).all(1)]
    return append_switch_probes(values, function.apply(points.astype(outputs.dtype).T)) if len(points) else values
