"""Runs all checks of a result. Each problem's message names the cause, the parameter and a fix."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from srmc.diagnostics import convergence_checks, density_checks, geometry_checks, mode_checks, run_checks
from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.diagnostics.problems import Problem, split_notes
from srmc.recording.result import RunResult
from srmc.recording.trace import StoredDiagnostics
from srmc.runtime.threads import limit_blas_threads


class Diagnosis(NamedTuple):
    inputs: DiagnosticInputs
    problems: list[Problem]
    notes: list[str]

    @property
    def has_unknown_mcse(self) -> bool:
        return any(problem.kind in ("frozen", "improper", "precision") for problem in self.problems)

    def export(self) -> StoredDiagnostics:
        problems = [(problem.kind, problem.message, problem.quantities) for problem in self.problems]
        has_control_variates = bool(self.inputs.estimates.has_control_variates)
        return StoredDiagnostics(problems, self.notes, self.inputs.tail_indices, has_control_variates)


def diagnose_run(result: RunResult) -> Diagnosis:
    inputs = DiagnosticInputs(result)
    stored = inputs.stored_diagnostics
    stored_problems = [Problem(*fields) for fields in stored.problems] if stored else []
    if stored and result.trace.is_subsample_partial:
        return Diagnosis(inputs, stored_problems, list(stored.notes))
    with np.errstate(all="ignore"), limit_blas_threads():
        problems, notes = split_notes([*result.findings.notes, *_run_checks(inputs)])
    current_kinds = {*run_checks.TERMINATION_KINDS, *(problem.kind for problem in problems)}
    return Diagnosis(inputs, problems + [each for each in stored_problems if each.kind not in current_kinds], notes)


def _run_checks(inputs: DiagnosticInputs) -> Iterator[Problem | str]:
    # Overflow and rounding also cause non-finite densities and missed mass, which would mislead.
    root_cause = geometry_checks.check_unbounded_growth(inputs) or geometry_checks.check_rounding(inputs)
    if root_cause:
        yield root_cause
    else:
        yield from density_checks.check_density(inputs.result)
        yield from density_checks.check_finite_outputs(inputs)
    yield from density_checks.check_immobile_variables(inputs)
    yield from run_checks.check_discrete_tilt(inputs.result.repellence)
    if not root_cause:
        yield from mode_checks.check_missed_regions(inputs)
    yield from mode_checks.check_discrete_modes(inputs)
    yield from mode_checks.check_tempering(inputs)

    problems, notes = split_notes(convergence_checks.check_convergence(inputs))
    if not inputs.frozen_chains:
        cause = None if root_cause else geometry_checks.check_geometry(inputs, has_failed=bool(problems))
        problems = [*filter(None, [cause]), *problems, *geometry_checks.check_heavy_tails(inputs)]
    if problems:
        yield from run_checks.suspect_published_rule(inputs.result.repellence)
    yield from problems
    yield from notes
    yield from run_checks.check_termination(inputs)
    yield from run_checks.describe_kernel(inputs.result.kernel)
