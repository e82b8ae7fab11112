"""Signs that the draws lack a mode, or weight the modes wrongly."""

from collections.abc import Iterator

import numpy as np

from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.diagnostics.problems import Problem, format_names
from srmc.estimators import tails
from srmc.estimators.marginals import QUANTILES
from srmc.estimators.mcse import MIN_DRAW_COUNT, compute_autocorrelation_time
from srmc.estimators.unseen_mass import compute_moment_shifts, compute_unseen_mass
from srmc.recording.findings import MissedRegion
from srmc.targets.bounds import get_count_names
from srmc.targets.supports import MAX_CATEGORY_COUNT
from srmc.tempering.summary import MAX_EVIDENCE_Z_SCORE, compute_evidence_z_score, is_reference_too_narrow

MIN_ROUND_TRIP_COUNT = 40  # Empirical: with fewer, the MCSE of a mode's weight is itself unreliable.
MAX_TAIL_SHIFT = 10.0  # In MCSEs. Empirical: every run misses a little of each tail, which only raises the MCSE.
NARROW_REFERENCE = Problem("reference", "The target has mass where the reference has none. Use a wider reference.")
TEMPERING_FIX = "use `tempering=srmc.ParallelTempering()`"
COUNT_FIX = f"marginalize the counts, or bound each to {MAX_CATEGORY_COUNT:,} values and {TEMPERING_FIX}"


def check_missed_regions(inputs: DiagnosticInputs) -> Iterator[Problem]:
    """Report each region that the search found if it would move a reported value by more than the value's MCSE."""
    reported: set[int] = set()
    for region in inputs.findings.missed_regions:
        indices = _find_shifted_quantities(inputs, region)
        # The search can find one long tail in several directions.
        if not len(indices) or (not region.is_mode and reported.issuperset(indices.tolist())):
            continue
        reported.update(indices.tolist())
        names = inputs.get_labels(indices)
        effect = f"holds roughly {_format_percent(region.mass)} of the mass and would change {format_names(names)}"
        if region.is_mode:
            fix = COUNT_FIX if get_count_names(inputs.schema.supports) else TEMPERING_FIX
            message = f"The draws missed a mode at {region.location}, which {effect}: {fix}."
            yield Problem("missed_mode", message, names)
        else:
            fix = f"take more draws, or {TEMPERING_FIX}"
            yield Problem("missed_mass", f"The draws missed a tail at {region.location}, which {effect}: {fix}.", names)


def check_discrete_modes(inputs: DiagnosticInputs) -> Iterator[Problem]:
    findings, schema, records = inputs.findings, inputs.schema, inputs.records
    # Relabeling changes a variable's mean by up to this mass, and its MCSE is at least the unseen mass.
    if findings.relabeled_mass > 2 * compute_unseen_mass(inputs.trace.total_step_count):
        yield Problem(
            "missed_mode",
            "The draws missed the states with every discrete variable relabeled, or every spin flipped, which hold "
            f"roughly {_format_percent(findings.relabeled_mass)} of the mass: {TEMPERING_FIX}.",
        )
    if not schema.dimension or inputs.tempering or findings.immobile_variables or len(records) < MIN_DRAW_COUNT:
        return
    for name in schema.discrete_layout.shapes:
        if not np.ptp(records["outputs"][schema.output_layout.slices[name]], 2).any():
            yield Problem(
                "missed_mode",
                f"{name} never moved. Either its value has nearly all the mass, or the continuous parameters hold it "
                f"there: marginalize it, or {TEMPERING_FIX}.",
            )


def check_tempering(inputs: DiagnosticInputs) -> Iterator[Problem]:
    if not (summary := inputs.tempering):
        return
    log_densities = inputs.records["log_density"]
    if inputs.findings.initial_phase_log_density > log_densities.max() + log_densities.std():
        yield Problem(
            "missed_mode",
            "Chains that start at `init` stay at a higher density than any draw has. Tempering has lost that phase, "
            "as it can at a first-order transition, so its weight is unknown.",
        )
    if is_reference_too_narrow(summary):
        yield NARROW_REFERENCE
    elif summary.round_trips < MIN_ROUND_TRIP_COUNT:
        lowest = int(summary.swaps.argmin())
        yield Problem(
            "few_trips",
            f"Only {summary.round_trips} round trips joined the reference and the target, too few to estimate the "
            f"weights of the modes or the evidence. The barrier is {summary.barrier:.1f}, and the lowest acceptance "
            f"is {summary.swaps[lowest]:.2f}, at β = {summary.betas[lowest]:.3g}. Take more draws, or give a reference "
            "closer to the target. A sharp phase transition can prevent round trips altogether.",
        )
    elif compute_evidence_z_score(summary) > MAX_EVIDENCE_Z_SCORE:
        yield Problem(
            "missed_mode",
            "The stepping-stone evidence exceeds what the draws account for, so the replicas at lower β have visited "
            "mass that the draws lack. Take more draws, or give a reference.",
        )


def _find_shifted_quantities(inputs: DiagnosticInputs, region: MissedRegion) -> np.ndarray:
    """The indices of the quantities that `region` would move too far, the most affected first."""
    series = inputs.series
    if region.mean_shift is None:
        return np.arange(len(series))
    sd, max_shift = series.std((1, 2), dtype=float), 1 if region.is_mode else MAX_TAIL_SHIFT
    # No MCSE is below what the unseen mass changes, so a negligible region is dismissed without the estimates' cost.
    unseen_mass = compute_unseen_mass(inputs.trace.total_step_count)
    min_errors = compute_moment_shifts(sd, unseen_mass, np.ptp(series, (1, 2)) / 2, sd**2)
    if not any((shift > max_shift * min_errors[name]).any() for name, shift in region.compute_shifts(sd).items()):
        return np.zeros(0, int)
    indices, table = inputs.estimates.reported_indices, inputs.estimates.unadjusted_moments
    tail_indices = np.array([inputs.tail_indices.get(index, np.inf) for index in indices.tolist()])
    shifts = region.compute_shifts(table["sd"].value, indices)
    ratios = [
        np.where(tail_indices < min_tail_index, 0, shifts[name] / table[name].error)
        for name, min_tail_index in [("mean", tails.MIN_TAIL_INDEX_FOR_MEAN_MCSE), ("sd", tails.MAX_HEAVY_INDEX)]
    ]
    level, ess = min(QUANTILES.values()), series[0].size / np.fmax(compute_autocorrelation_time(series[indices]), 1)
    ratios.append(region.compute_level_shifts(sd[indices], indices) / np.sqrt(level * (1 - level) / ess))
    max_ratios = np.nan_to_num(ratios).max(0)
    return indices[np.argsort(-max_ratios)[: np.sum(max_ratios > max_shift)]]


def _format_percent(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.2g}'):g}%"
