"""Reports the defects of the model that a run or an annealing has found."""

from collections.abc import Iterator

import numpy as np

from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.diagnostics.problems import Problem, format_names
from srmc.recording.result import RunResult

# Of the steps, which may diverge or meet a non-finite log density with only a note. Empirical: see
# `benchmarks.reliability.false_alarms`.
MAX_FAILED_STEP_FRACTION = 0.002


def check_density(result: RunResult) -> Iterator[Problem | str]:
    findings, is_repelled, hint = result.findings, result.repellence.is_repelled, result.findings.nan_data_hint
    if n := findings.broadcast_size:
        yield Problem(
            "broadcast",
            f"The log density combines an array of shape ({n}, 1) with one of shape ({n},), which silently gives "
            f"({n}, {n}). Flatten the first with `.ravel()`; if all pairs are intended, write `a[:, 0][:, None]`.",
        )
    if location := findings.nonfinite_gradient_location:
        yield Problem(
            "nan_gradient",
            f"The log density is finite but its gradient is NaN at {location}. `jnp.where` differentiates both "
            f"branches: make the unused one safe, as in `jnp.sqrt(jnp.where(x > 0, x, 1))`.{hint}",
        )
    if location := findings.gradient_mismatch_location:
        yield Problem(
            "wrong_gradient",
            f"The gradient does not match the log density at {location}. Look for `stop_gradient` or a custom "
            "derivative. Until it is fixed, sampling is slow and the scores cannot be used.",
        )
    if location := findings.discontinuity_location:
        message = (
            f"The log density has a discontinuity or a steep decrease near {location}, so control variates are off."
        )
        if result.kernel.is_adjusted and not is_repelled:
            yield message
        else:
            yield Problem(
                "jump", f"{message} These draws ignore it: run to the end with the default kernel and repellence."
            )
    if location := findings.unreachable_location:
        yield Problem(
            "transform",
            f"The target has mass at {location}, where transform.forward(transform.inverse(x)) differs from x, so the "
            "draws are truncated. A transform must be a bijection of all real vectors.",
        )
    yield from _check_nonfinite_density(result)
    if result.trace.events.invalid_discrete_state_count or findings.has_invalid_replica_state:
        yield Problem(
            "nan_state",
            "Changing a discrete variable gave a log density of NaN or +inf, and such states were rejected. To forbid "
            f"a state, return -inf; for 0·log(0), use `jax.scipy.special.xlogy`.{hint}",
        )


def _check_nonfinite_density(result: RunResult) -> Iterator[Problem | str]:
    findings, count = result.findings, result.trace.events.nonfinite_density_count
    if location := findings.nonfinite_density_location:
        message = (
            f"The log density has a hard boundary: it is NaN or infinite at {location}, and {count} of "
            f"{result.trace.total_step_count} steps proposed such points. Declare the bounds with `support=`, as in "
            "`srmc.positive`, or in Stan's `parameters` block: sampling is then faster, and the MCSE is lower."
        )
        if result.repellence.is_repelled:
            yield Problem("wall", f"{message} Repellence was on, which a hard boundary biases: do not use these draws.")
        elif count > MAX_FAILED_STEP_FRACTION * result.trace.total_step_count:
            yield Problem("wall", message)
        else:
            yield message
    elif location := findings.nan_replica_location:
        yield (
            f"Tempering found the log density to be NaN or +inf at {location}, and treated such points as having zero "
            f"density. If the model has mass there, the draws and the evidence omit it.{findings.nan_data_hint}"
        )


def check_finite_outputs(inputs: DiagnosticInputs) -> Iterator[Problem]:
    suspects = np.flatnonzero(~np.isfinite(inputs.series).all((1, 2)))
    # A log probability that is -inf at every draw marks an impossible case, as in a sum over a discrete variable.
    if len(suspects := suspects[~np.isneginf(inputs.series[suspects]).all((1, 2))]):
        names = inputs.get_labels(suspects)
        cause = f' Stan: "{error}"' if (error := inputs.findings.output_error) else ""
        yield Problem("not_finite", f"{format_names(names)} is NaN or infinite at some draws.{cause}", names)


def check_immobile_variables(inputs: DiagnosticInputs) -> Iterator[Problem | str]:
    indices = inputs.schema.output_layout.get_columns(inputs.schema.discrete_layout.shapes)
    constant = indices[(np.ptp(inputs.series, (1, 2)) == 0)[indices]] if len(indices) else indices
    if names := inputs.findings.immobile_variables:
        yield Problem(
            "locked",
            f"{names} never moved, since changing any one alone is forbidden. If other states are allowed, they were "
            "missed: encode the constraint as one categorical variable, relax it, or remove the fixed variables.",
        )
    elif len(constant) and not inputs.frozen_chains:
        yield (
            f"{format_names(inputs.get_labels(constant))} never moved in the draws examined. Other values are rare, "
            "or can only be reached by changing many variables."
        )
