"""Checks of the target's shape: impropriety, rounding, funnels and heavy tails.

Unless a comment gives another source, the constants are empirical. `benchmarks.reliability` measures their rates of
false positives and false negatives.
"""

from collections.abc import Iterator

import numpy as np

from srmc.adaptation.schedule import MAX_LOG_DENSITY
from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.diagnostics.problems import Problem, format_names
from srmc.estimators import geometry, tails
from srmc.targets.bounds import get_count_names
from srmc.targets.supports import MAX_COUNT

IDENTITY_TOLERANCE = 1e-3  # Relative. A value this near its coordinate has no support that maps it.
OVERFLOW_LOG_FRACTION = 1 / 3  # Of the log of the largest float. A coordinate beyond that has escaped.
OVERFLOW_COUNT_FRACTION = 0.1  # Of the largest count. Any declared bound is below that.
MIN_DECAY_EXPONENT = 0.2  # Of a tail that counts as decaying, in -position·score.
MAX_ROUNDING_PER_SD, MAX_LOG_DENSITY_ROUNDING = 0.02, 0.05
MAX_FLATNESS, MIN_FLATNESS_LENGTH = 0.01, 16  # The length is in draws per chain.
MAX_NAMED_COORDINATE_COUNT, MIN_NAMED_LOADING = 5, 0.1  # Of a flat direction. The loading is relative to the largest.
MAX_FUNNEL_SLOPE, MAX_FUNNEL_SLOPE_AFTER_FAILURE = 0.9, 0.4  # E-folds of the scores per sd.
MIN_FUNNEL_STEP_COUNT = 400  # Over all chains.
FUNNEL_LENGTH, HIGH_DIMENSION, HIGH_DIMENSION_FUNNEL_LENGTH = 256, 100, 32  # Draws per chain. They bound the cost.
MIN_MODE_MASS = 0.01  # Of a missed mode that rules out the diagnosis of a funnel.


def check_unbounded_growth(inputs: DiagnosticInputs) -> Problem | None:
    """Look for a parameter that has reached the limit of the floating-point numbers, or of its support."""
    counts = inputs.schema.output_layout.get_columns(
        {*get_count_names(inputs.schema.supports)} & {*inputs.schema.discrete_layout.shapes}
    )
    if len(overflowed := counts[inputs.series[counts].max((1, 2)) > MAX_COUNT * OVERFLOW_COUNT_FRACTION]):
        return Problem(
            "improper",
            f"{inputs.get_label(overflowed[0])} exceeded {MAX_COUNT * OVERFLOW_COUNT_FRACTION:.1e}: its density is "
            "improper, or its tail is too heavy. Give it a proper prior, or set `high` in `srmc.integer`.",
        )
    if not inputs.schema.dimension:
        return None
    final = inputs.records.select_draws(slice(-1, None))
    outputs = final["outputs"][..., 0]
    coordinates = inputs.coordinate_indices[: len(outputs)]
    position, score = (array[:, 0].T[coordinates] for array in inputs.result.unwhiten(final))
    is_mapped = ~np.isclose(outputs, position, IDENTITY_TOLERANCE, 0)
    log_limit = OVERFLOW_LOG_FRACTION * np.log(np.finfo(outputs.dtype).max)
    # A density that is singular at a bound, as Gamma(0.01) is, has a very long tail there, but one that decays.
    is_decaying = is_mapped & (position * score < -MIN_DECAY_EXPONENT) & np.isfinite(outputs)
    is_far = np.abs(position) > np.where(is_mapped, log_limit, np.exp(log_limit))
    if (has_escaped := (coordinates >= 0) & (is_far & ~is_decaying).any(1)).any():
        index = int(has_escaped.argmax())
    elif inputs.records["log_density"].max() > MAX_LOG_DENSITY:
        index = int(np.abs(outputs).max(1).argmax())
    else:
        return None
    return Problem(
        "improper",
        f"{inputs.get_label(index)} diverged to {outputs[index, np.abs(position[index]).argmax()]:.3g}: the density is "
        "improper, or unbounded in that direction. Give it a proper prior, and check the sign of the log density.",
    )


def check_rounding(inputs: DiagnosticInputs) -> Problem | None:
    if not inputs.schema.dimension:
        return None
    preconditioner, dtype, records = inputs.result.preconditioner, inputs.trace.dtype, inputs.records
    epsilon, magnitude = np.finfo(dtype).eps, np.abs(records["log_density"]).min()
    spacing = epsilon * np.abs(preconditioner.unwhiten(records["position"][:, 0, -1].astype(float)))
    # Frozen chains have measured no scale, so it is taken to be at most 1.
    relative_spacing = spacing / (np.minimum(preconditioner.scale, 1) if inputs.frozen_chains else preconditioner.scale)
    fix = 'Use dtype="float64"' if dtype == "float32" else "Center and rescale the parameters and the data"
    if relative_spacing.max() > MAX_ROUNDING_PER_SD:
        name = inputs.schema.unconstrained_layout.get_label(int(relative_spacing.argmax()))
        return Problem("precision", f"The precision of {dtype} is too coarse for the spread of {name}. {fix}.")
    if epsilon * magnitude > MAX_LOG_DENSITY_ROUNDING:
        return Problem("precision", f"At {magnitude:.3g}, the log density is beyond the precision of {dtype}. {fix}.")
    return None


def check_geometry(inputs: DiagnosticInputs, has_failed: bool) -> Problem | None:
    """Look for a shape that explains a failed convergence check, or that is extreme enough to report without one."""
    if not (inputs.schema.dimension and inputs.result.has_gradient):
        return None
    return (_check_flat_direction(inputs) if has_failed else None) or _check_funnel(inputs, has_failed)


def check_heavy_tails(inputs: DiagnosticInputs) -> Iterator[Problem]:
    indices = inputs.tail_indices
    if names := [inputs.get_label(i) for i, index in indices.items() if index < tails.MIN_TAIL_INDEX_FOR_MEAN_MCSE]:
        yield Problem(
            "heavy_tails",
            f"The tails of {format_names(names)} are so heavy (index {min(indices.values()):.1f}) that the mean or its "
            "MCSE may not exist, so no MCSE is given. Use the quantiles, which remain valid.",
            names,
        )


def _check_flat_direction(inputs: DiagnosticInputs) -> Problem | None:
    records, preconditioner = inputs.records, inputs.result.preconditioner
    if inputs.findings.stein_violation or len(records) < MIN_FLATNESS_LENGTH:
        return None
    # The linear map would spread a flat direction over all coordinates.
    position = preconditioner.linear_map.apply(records.get_vectors("position"))
    score = preconditioner.linear_map.apply(records.get_vectors("score"), invert=True)
    flatness, loadings = geometry.find_flattest_direction(np.moveaxis(position, -1, 0), np.moveaxis(score, -1, 0))
    if not (flatness < MAX_FLATNESS or inputs.findings.is_improper):
        return None
    direction, sizes, layout = preconditioner.scale * loadings, np.abs(loadings), inputs.schema.unconstrained_layout
    named = np.sort(
        np.argsort(-sizes)[: min(MAX_NAMED_COORDINATE_COUNT, np.sum(sizes > MIN_NAMED_LOADING * sizes.max()))]
    )
    text = ", ".join(f"{layout.get_label(index)} {direction[index] / direction[named[0]]:+.2g}" for index in named)
    return Problem(
        "improper",
        f"The density is flat along the direction ({text}): it is improper, or that combination is unidentified. "
        "Give it a proper prior, or remove a parameter.",
    )


def _check_funnel(inputs: DiagnosticInputs, has_failed: bool) -> Problem | None:
    # Modes of different widths look like a funnel.
    if any(region.is_mode and region.mass > MIN_MODE_MASS for region in inputs.findings.missed_regions):
        return None
    if inputs.tempering and not inputs.trace.events.divergence_count:
        return None
    if (
        inputs.result.kernel.uses_local_metric and not has_failed
    ) or inputs.trace.total_step_count < MIN_FUNNEL_STEP_COUNT:
        return None
    length = FUNNEL_LENGTH if inputs.schema.dimension < HIGH_DIMENSION else HIGH_DIMENSION_FUNNEL_LENGTH
    records = inputs.records.select_draws(slice(None, None, -(-len(inputs.records) // length)))
    slope, axis = geometry.find_funnel_axis(records["position"], records["score"])
    if not slope > (MAX_FUNNEL_SLOPE_AFTER_FAILURE if has_failed else MAX_FUNNEL_SLOPE):
        return None
    return Problem(
        "funnel",
        f"The target is a funnel: {inputs.schema.unconstrained_layout.get_label(axis)} sets the scale of other "
        "parameters, and the chains miss its neck. No learned reparameterization has removed it. Use the default "
        "`reparameterize`, `warmup` and `kernel` on a CPU, or give that scale a prior that excludes tiny values.",
    )
