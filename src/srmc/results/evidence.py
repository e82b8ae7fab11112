"""The log evidence of an untempered run, by bridge sampling, and the reasons for withholding it."""

import math

import numpy as np

from srmc.adaptation.preconditioner_fit import fit_new_preconditioner
from srmc.diagnostics.diagnosis import Diagnosis
from srmc.errors import InputError
from srmc.estimators.bridge import MAX_RELIABLE_ERROR, estimate_bridge
from srmc.estimators.mcse import Estimate
from srmc.recording.result import RunResult
from srmc.runtime.threads import limit_blas_threads
from srmc.targets import Target
from srmc.targets.normalization import describe_dropped_constants
from srmc.transforms.preconditioner import Preconditioner

MAX_PROPOSAL_COUNT = 2048  # Evaluations of the density. A default run makes about ten times as many.
MIN_DRAW_COUNT = 32  # Per chain.
# The problems that concern only the reported quantities or the end of the run. A boundary is zero density.
HARMLESS_KINDS = "checkpoint", "heavy_tails", "interrupted", "not_finite", "precision_not_reached", "wall"


def estimate_log_evidence(diagnosis: Diagnosis, target: Target | None) -> Estimate:
    """`target` is in the coordinates of the run's transform. Raise `InputError` if the estimate would be unreliable."""
    result = diagnosis.inputs.result
    if reason := _find_obstacle(diagnosis, target):
        raise InputError(f"The evidence is withheld, since {reason}")
    if result.findings.log_evidence:
        return Estimate(*result.findings.log_evidence)
    if diagnosis.inputs.proposal_evidence:
        value, error = diagnosis.inputs.proposal_evidence
    elif target is None or not result.trace.has_examined_records:
        raise InputError(
            "The evidence needs the model and all parameters: `srmc.load(path, target=..., data=...)`. Or read "
            "`fit.log_evidence` before `fit.save`, which then stores it."
        )
    else:
        value, error = _estimate_from_normals(result, target)
    if not error < MAX_RELIABLE_ERROR:
        raise InputError(
            "The evidence is withheld, since the draws overlap too little with their fitted approximation. Take more "
            "draws with `fit.extend`, or use `tempering=srmc.ParallelTempering()`."
        )
    return Estimate(float(value), math.hypot(error, sum(region.mass for region in result.findings.missed_regions)))


def _find_obstacle(diagnosis: Diagnosis, target: Target | None) -> str | None:
    result = diagnosis.inputs.result
    if reason := result.findings.dropped_constants or (target and describe_dropped_constants(target)):
        return reason
    if result.repellence.discrete_blocks or not result.trace.schema.dimension:
        return "discrete parameters need `tempering=srmc.ParallelTempering()` or `srmc.anneal`."
    if not result.kernel.is_adjusted or result.repellence.published_alpha:
        return "an unadjusted kernel or the published repellence biases the draws. Use the defaults."
    if result.trace.step_count // result.trace.thin < MIN_DRAW_COUNT:
        return f"there are fewer than {MIN_DRAW_COUNT} stored draws per chain."
    schema, is_repelled = result.trace.schema, result.repellence.is_repelled
    parameters = {*schema.output_layout.select(schema.unconstrained_layout.shapes).get_labels()}
    for problem in diagnosis.problems:
        is_harmless = problem.kind in HARMLESS_KINDS and not (problem.kind == "wall" and is_repelled)
        if not is_harmless and (not problem.quantities or parameters.intersection(problem.quantities)):
            return f"the run has the problem {problem.kind}. {problem.message}"
    return None


@limit_blas_threads()
def _estimate_from_normals(result: RunResult, target: Target) -> Estimate:
    """Each half of the draws is bridged to a normal fitted to the other, since a fit to the same draws is biased."""
    records, rng = result.trace.get_examined_records(), np.random.default_rng(0)
    positions = result.preconditioner.unwhiten(records.get_vectors("position"))
    scores = result.preconditioner.unwhiten_score(records.get_vectors("score"))
    trusts_scores = result.has_gradient and not result.findings.stein_violation
    half, estimates = len(records) // 2, []
    for fitted, bridged in (slice(half), slice(half, None)), (slice(half, None), slice(half)):
        normal = fit_new_preconditioner(positions[:, fitted], scores[:, fitted], trusts_scores)
        z = rng.standard_normal((min(MAX_PROPOSAL_COUNT, records.draw_count) // 2, positions.shape[2]))
        values = target.evaluate_probes(normal.unwhiten(z))[0]
        draw_log_ratios = records["log_density"][:, bridged] - _compute_log_density(
            normal, normal.whiten(positions[:, bridged])
        )
        proposal_log_ratios = np.where(np.isfinite(values), values, -np.inf) - _compute_log_density(normal, z)
        estimates.append(estimate_bridge(draw_log_ratios, proposal_log_ratios, are_coupled=False))
    values, errors = np.transpose(estimates)
    return Estimate(values.mean(), np.hypot(*errors) / 2)


def _compute_log_density(normal: Preconditioner, z: np.ndarray) -> np.ndarray:
    return -(np.square(z).sum(-1) + z.shape[-1] * math.log(2 * math.pi)) / 2 - normal.compute_log_determinant()
