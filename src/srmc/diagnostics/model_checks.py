"""The checks that evaluate the model. They record what they find in `Findings`. The constants are empirical."""

from dataclasses import replace
from functools import partial

import numpy as np

from srmc.diagnostics.mode_search import (
    estimate_relabeled_mass,
    get_suspect_proposals,
    search_count_modes,
    search_missed_regions,
)
from srmc.diagnostics.tail_probes import compute_tail_probes
from srmc.engine.state import SamplerState, get_draw_positions
from srmc.recording.findings import Findings
from srmc.recording.records import RecordBatch
from srmc.recording.trace import EventCounts, Trace
from srmc.targets import Target
from srmc.targets.discontinuity_check import choose_directions, find_discontinuity
from srmc.targets.gradient_check import find_mismatch
from srmc.targets.reparameterization import find_unreachable_location
from srmc.tracing.switches import MAX_RELEVANT_EXTRAPOLATION, Crossings, find_crossings

PATH_DRAW_COUNT = 24  # That the gradient check joins by segments. As many extreme draws are added.
MIN_PROBE_COUNT, MAX_PROBE_COUNT, PROBE_MAX_ELEMENTS = 32, 256, 2**18  # Draws that tail and switch probes start from.
MIN_SEARCH_LENGTH = 16  # Draws per chain. Fewer say too little of the mode that they are in.
MAX_CHECKED_STATE_COUNT, MAX_NAMED_VARIABLE_COUNT = 256, 8  # For each discrete parameter, and in a message.


@np.errstate(all="ignore")
def check_pilot(findings: Findings, target: Target, sampler: SamplerState, pilot: RecordBatch) -> Findings:
    """Look for defects that make repellence invalid. A smooth density is spared the costly checks until the end."""
    findings = _locate_nonfinite_values(findings, target, sampler, EventCounts().add(pilot))
    return _check_smoothness(findings, target, sampler, pilot, None) if findings.is_nonsmooth else findings


@np.errstate(all="ignore")
def check_draws(findings: Findings, target: Target, sampler: SamplerState, trace: Trace) -> Findings:
    records, should_search = trace.get_examined_records(), not sampler.transition.crosses_modes
    findings = sampler.transition.update_findings(findings, target, sampler)
    count_modes = search_count_modes(target, sampler, records) if target.parameters.counts else ()
    if target.parameters.counts:
        findings = replace(findings, missed_regions=count_modes)
    if target.schema.discrete_layout.size:
        findings = replace(findings, immobile_variables=_find_immobile_variables(target, sampler, records))
        if should_search:
            findings = replace(findings, relabeled_mass=estimate_relabeled_mass(target, sampler, records))
    if not (dimension := target.schema.dimension):
        return findings

    count = int(np.clip(PROBE_MAX_ELEMENTS // len(target.initial_position), MIN_PROBE_COUNT, MAX_PROBE_COUNT))
    indices = np.unique(np.linspace(0, records.draw_count - 1, count).astype(int))
    draws = get_draw_positions(target, sampler.preconditioner, records, indices).astype(target.dtype)
    is_continuous, has_gradient = np.arange(draws.shape[1]) < dimension, target.backend.has_gradient
    crossings = find_crossings(target.log_density, draws, is_continuous) if has_gradient else None
    findings = _locate_nonfinite_values(findings, target, sampler, trace.events)
    findings = _check_smoothness(findings, target, sampler, records, crossings)
    findings = _explain_missing_outputs(findings, target, sampler, records)
    has_boundary = bool(findings.nonfinite_density_location)
    probes = compute_tail_probes(target, sampler.preconditioner, records, indices, trace.kept_names, has_boundary)
    findings = replace(findings, tail_probes=probes)
    if sampler.transform and not target.learned_map:
        images = target.to_unconstrained(draws)
        findings = replace(findings, is_transformed=(images != draws).any(0)[:dimension])
        findings = replace(findings, unreachable_location=find_unreachable_location(target, images))
    has_mixed = len(records) >= MIN_SEARCH_LENGTH and np.ptp(records["position"], (1, 2)).all()
    if should_search and has_gradient and has_mixed and not findings.is_improper:
        regions = search_missed_regions(target, sampler, records, crossings)
        findings = replace(findings, missed_regions=count_modes + regions)
    return findings


def _locate_nonfinite_values(
    findings: Findings, target: Target, sampler: SamplerState, events: EventCounts
) -> Findings:
    lacks_density = events.nonfinite_density_count and not findings.nonfinite_density_location
    lacks_gradient = events.nonfinite_gradient_count and not findings.nonfinite_gradient_location
    if not (lacks_density or lacks_gradient):
        return findings
    proposals = sampler.get_flat_positions(sampler.chains.worst_proposal)
    log_densities, scores = target.evaluate(proposals)
    is_finite = np.isfinite(log_densities)
    if lacks_density:
        findings = replace(findings, nonfinite_density_location=target.describe_failure(proposals[is_finite.argmin()]))
    if lacks_gradient:
        location = target.describe(proposals[np.argmax(is_finite & ~np.isfinite(scores).all(1))])
        findings = replace(findings, nonfinite_gradient_location=location)
    return findings


def _explain_missing_outputs(
    findings: Findings, target: Target, sampler: SamplerState, records: RecordBatch
) -> Findings:
    """Report why a native program gave NaN outputs. Its last output is NaN whenever a block has failed."""
    if not target.program or findings.output_error:
        return findings
    failed = np.flatnonzero(np.isnan(records["outputs"][target.program.output_layout.size - 1]))
    if not len(failed):
        return findings
    positions = get_draw_positions(target, sampler.preconditioner, records, failed[:MIN_PROBE_COUNT])
    messages = map(target.program.get_error_message, target.to_unconstrained(positions))
    return replace(findings, output_error=next(filter(None, messages), None))


def _check_smoothness(
    findings: Findings, target: Target, sampler: SamplerState, records: RecordBatch, crossings: Crossings | None
) -> Findings:
    """Look for a discontinuity, or for a gradient that does not match the log density."""
    if findings.stein_violation or not target.backend.has_gradient:
        return findings
    shape = target.schema.dimension, records.draw_count
    z, score = (records[name].reshape(shape).astype(float, copy=False) for name in ("position", "score"))
    mean_score = score.mean(1)
    if sampler.rule:
        mean_score += sampler.rule.estimate_score_bias(sampler.chains.continuous.history)
    get_positions = partial(get_draw_positions, target, sampler.preconditioner, records)
    directions = choose_directions(z, score, mean_score)
    discontinuity, probes = find_discontinuity(
        target, z, score, records["log_density"].ravel(), directions, get_positions
    )
    path = np.r_[get_positions(_select_path_draws(records)), probes]
    if mismatch := find_mismatch(target, path, _collect_suspect_segments(sampler, path[0], crossings)):
        if not mismatch.is_discontinuity:
            return replace(findings, gradient_mismatch_location=target.describe(mismatch.position))
        discontinuity = mismatch.position
    return (
        findings if discontinuity is None else replace(findings, discontinuity_location=target.describe(discontinuity))
    )


def _collect_suspect_segments(sampler: SamplerState, draw: np.ndarray, crossings: Crossings | None) -> np.ndarray:
    """Segments (2, count, d) from a draw to each suspect proposal, and across each switch near the draws."""
    proposals = get_suspect_proposals(sampler)
    starts = np.where(np.arange(len(draw)) < sampler.preconditioner.dimension, draw, proposals)
    segments = np.array([starts, proposals])
    if crossings is None:
        return segments
    is_near = crossings.extrapolation < MAX_RELEVANT_EXTRAPOLATION
    return np.hstack([segments, [crossings.inner[is_near], crossings.outer[is_near]]])


def _select_path_draws(records: RecordBatch) -> np.ndarray:
    """Evenly spaced draws, and the extremes of each parameter, since rare regions lie there."""
    outputs = records["outputs"].reshape(-1, records.draw_count)
    extremes = np.r_[records["log_density"].argmin(), np.c_[outputs.argmin(1), outputs.argmax(1)].ravel()]
    spaced = np.linspace(0, records.draw_count - 1, PATH_DRAW_COUNT).astype(int)
    return np.unique(np.r_[spaced, extremes[:: -(-len(extremes) // PATH_DRAW_COUNT)]])


def _find_immobile_variables(target: Target, sampler: SamplerState, records: RecordBatch) -> str | None:
    """Discrete variables that never moved, and whose other values are all forbidden at the first chain's position."""
    flat_layout, outputs = target.parameters.flat_layout, target.schema.output_layout
    position, labels = sampler.get_flat_positions()[0], []
    for name, support in target.parameters.enumerable.items():
        constant = np.flatnonzero((np.ptp(records["outputs"][outputs.slices[name]], 2) == 0).all(1))
        for index in constant[:: len(constant) * support.level_count // MAX_CHECKED_STATE_COUNT + 1]:
            probes = np.tile(position, (support.level_count, 1))
            row_count, variable_count = flat_layout.shapes[name]
            columns = flat_layout.slices[name].start + index + variable_count * np.arange(row_count)
            probes[:, columns] = support.to_one_hot(np.arange(support.level_count)).T
            if np.isfinite(target.evaluate(probes)[0]).sum() <= 1:
                labels.append(outputs.get_label(outputs.slices[name].start + index))
    return ", ".join(labels[:MAX_NAMED_VARIABLE_COUNT]) or None
