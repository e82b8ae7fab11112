"""The two points at which a run is checked: the end of warm-up, and each target draw count."""

from dataclasses import replace

import numpy as np

from srmc.diagnostics.model_checks import check_draws, check_pilot
from srmc.engine.independence import IndependenceTransition
from srmc.recording.findings import Findings
from srmc.recording.records import RecordBatch
from srmc.repellence.base import CalibrationInputs
from srmc.sampling.state import RunState
from srmc.targets import Target
from srmc.targets.normalization import describe_dropped_constants

PILOT_TRANSIENT_DIVISOR = 8  # Empirical: in the first eighth of the pilot, the step size is still far off.


def begin_sampling(run: RunState, target: Target, pilot: RecordBatch | None) -> RunState:
    """Check the pilot, and start repellence if it is valid."""
    sampler, findings, trace, dimension = run.sampler, run.findings, run.trace, target.schema.dimension
    if pilot is not None and dimension:
        pilot = pilot.select_draws(slice(len(pilot) // PILOT_TRANSIENT_DIVISOR, None))
        findings = check_pilot(findings, target, sampler, pilot)
    if isinstance(sampler.transition, IndependenceTransition):
        findings = findings.add_note("The density has no gradient, so there is no repellence.")
        # Its draws give the evidence without the model.
        findings = replace(findings, dropped_constants=describe_dropped_constants(target))
    elif dimension and not run.has_gradient:
        findings = _describe_missing_features(findings, target)
    if layout := sampler.transition.get_statistics_layout(target.schema):
        trace = trace.with_statistics(layout)
        trace.require_capacity(run.target_draw_count)
    sampler = sampler.with_chains(worst_acceptance=np.ones(sampler.chain_count))
    run = replace(run, sampler=sampler, findings=findings, trace=trace)
    if not run.config.repellence:
        return run
    history_size = sampler.chain_count // sampler.batch_count
    inputs = CalibrationInputs(
        pilot,
        target.schema,
        sampler.kernel,
        sampler.preconditioner,
        sampler.rule,
        history_size,
        findings.stein_violation,
    )
    rule = run.config.repellence.calibrate(inputs)
    if rule is None:
        return run
    if isinstance(rule, str):
        scope = " for the continuous parameters" if sampler.blocks else ""
        return replace(run, findings=findings.add_note(f"Repellence is off{scope}: {rule}."))
    rollback_state = sampler.chains if rule.disable() else None
    return replace(run, sampler=sampler.with_rule(rule), is_repelled=rule.is_active, rollback_state=rollback_state)


def _describe_missing_features(findings: Findings, target: Target) -> Findings:
    if target.batch_density and target.batch_density.has_pool:
        findings = findings.add_note("The pool is unused, since this kernel makes one call at a time.")
    return findings.add_note(
        "The density has no gradient, so there is no repellence, no control variate and no search for other modes."
    )


def review_draws(run: RunState, target: Target) -> RunState:
    """Check the draws so far. If the tilt may have biased them, discard them and return to the end of warm-up."""
    sampler, findings = run.sampler, check_draws(run.findings, target, run.sampler, run.trace)
    run = replace(run, findings=findings)
    if not (run.is_repelled and run.rollback_state and sampler.rule):
        return run
    reason = findings.stein_violation
    if reason and run.stop_reason:
        return run  # There is no time to replace the draws, so they are kept and reported as a problem.
    if (
        not reason
        and (coordinate := sampler.rule.find_biased_coordinate(sampler.chains.continuous.history)) is not None
    ):
        reason = (
            f"its tilt on {target.schema.unconstrained_layout.get_label(coordinate)} was larger than chance explains"
        )
    if not reason:
        return run
    # Resetting the step count makes the new draws independent of when the defect was found.
    restarted = replace(sampler, chains=run.rollback_state, step_count=sampler.step_count - run.trace.step_count)
    return replace(
        run,
        sampler=restarted.with_rule(sampler.rule.disable()),
        trace=run.trace.clear(),
        findings=findings.add_note(f"Repellence was switched off and its draws were replaced: {reason}."),
        is_repelled=False,
        rollback_state=None,
        stop_reason=None,  # Even a stopped run must return some untilted draws.
    )
