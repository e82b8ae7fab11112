"""Checks of how a run was configured and how it ended."""

from collections.abc import Iterator

from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.diagnostics.problems import Problem
from srmc.recording.result import KernelSummary, RepellenceSummary, StopReason

MAX_RESIDUAL_TILT = 0.1  # In log odds, so that it changes no probability by more than 0.025.
TERMINATION_KINDS = ("checkpoint", "interrupted", "precision_not_reached")


def check_discrete_tilt(repellence: RepellenceSummary) -> Iterator[Problem]:
    score = repellence.discrete_score
    if score and (score == "relaxed" or not repellence.residual_tilt < MAX_RESIDUAL_TILT):
        yield Problem(
            "repellence",
            f"The {score} score's history, times α (alpha) = {repellence.published_alpha:g}, is still "
            f"{repellence.residual_tilt:.2g}, so the draws may be biased. The mean of a relaxed score is not zero, nor "
            "is that of a ratio next to forbidden states. Use the default `srmc.Repellence()`.",
        )


def suspect_published_rule(repellence: RepellenceSummary) -> Iterator[Problem]:
    """For a run that has failed a convergence check."""
    if alpha := repellence.published_alpha:
        yield Problem(
            "repellence",
            f"Repellence at α (alpha) = {alpha:g} may have destabilized, frozen or biased the chains. "
            "Lower `alpha` or `gain`, or use the default `srmc.Repellence()`, which calibrates its strength.",
        )


def check_termination(inputs: DiagnosticInputs) -> Iterator[Problem]:
    reason, precision, draw_count = inputs.result.stop_reason, inputs.result.precision, inputs.trace.step_count
    if error := inputs.findings.checkpoint_error:
        yield Problem("checkpoint", f"{error} The draws are complete: save the fit to another path.")
    if reason is StopReason.INTERRUPTION:
        yield Problem("interrupted", f"The run was interrupted at {draw_count} draws. `fit.extend` continues it.")
    elif reason and precision:
        mcse = inputs.estimates.compute_max_relative_mcse(tuple(precision.of))
        if mcse > precision.error:
            yield Problem(
                "precision_not_reached",
                f"The limit on {reason} stopped the run at {draw_count} draws, with an MCSE of up to {mcse:.2g} sd "
                f"where {precision.error:g} was requested. Raise the limit, or request a larger `error`.",
            )


def describe_kernel(kernel: KernelSummary) -> Iterator[str]:
    if kernel.is_fallback:
        yield "The default kernel fell back from HMC to NUTS, since warm-up met hard geometry."
    if not kernel.is_adjusted:
        yield "The kernel is unadjusted, and the MCSE does not include the bias of its step size."
