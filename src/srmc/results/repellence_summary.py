"""What repellence did in a run, as far as the run itself can show."""

import numpy as np

from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.recording.result import RunResult

EVALUATION_POINT_COUNT = 48  # Of a curve.


def describe_repellence(result: RunResult) -> str:
    """Which parameters were repelled, and by which rule."""
    repellence, sentences = result.repellence, []
    if alpha := repellence.published_alpha:
        return f"The published rule repelled each chain from its own history, at α = {alpha:g}."
    if not repellence.is_requested:
        return "Repellence was not requested."
    if repellence.is_repelled:
        sentences.append("The continuous parameters were repelled from the history of their scores.")
    elif result.trace.schema.dimension:
        reason = "under tempering they never are" if result.findings.ladder else "the note above says why"
        sentences.append(f"The continuous parameters were not repelled: {reason}.")
    for is_repelled, predicate in [(True, "repelled from the history of their drift"), (False, "not repelled")]:
        if names := [name for name, flag in repellence.discrete_blocks.items() if flag == is_repelled]:
            sentences.append(f"The variables of {', '.join(names)} were {predicate}.")
    return " ".join(sentences)


def compute_score_errors(inputs: DiagnosticInputs) -> tuple[np.ndarray, np.ndarray] | None:
    """Return draw counts per chain, and at each the root mean square of the scores' sample means, in sds.

    The true mean of a score is zero, so these errors are exact. Returns None unless there are repelled scores.
    """
    trace, stored = inputs.trace, inputs.trace.get_stored_records()
    if not (inputs.result.repellence.is_repelled and inputs.schema.dimension):
        return None
    if trace.tracked_sums:
        batch_sums = trace.compute_tracked_sums()
        scores, sums, sizes = inputs.records["score"], batch_sums.features[0], batch_sums.sizes
    else:
        scores = sums = (stored if stored is not None and trace.kept_continuous.size else inputs.records)["score"]
        sizes = np.ones(sums.shape[2], int)
    ends = np.unique(np.geomspace(1, len(sizes), EVALUATION_POINT_COUNT).round().astype(int))
    counts = np.cumsum(sizes)[ends - 1]
    with np.errstate(all="ignore"):
        means = np.add.reduceat(sums, np.r_[0, ends[:-1]], 2, dtype=float).mean(1).cumsum(1) / counts
        mean_squares = np.einsum("dcn,dcn->d", scores, scores, dtype=float) / scores[0].size
        errors = np.sqrt(np.mean(means**2 / mean_squares[:, None], 0))
    return (counts, errors) if np.all(errors > 0) else None
