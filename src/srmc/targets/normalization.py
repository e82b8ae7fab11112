"""Whether the integral of a target's density is known to differ from its evidence."""

from srmc.targets.target import Target

STAN_CONSTANTS = (
    "Stan drops constants from `~` statements and `_lupdf` functions. To get it, pass a .stan file that has only the "
    "form `target += normal_lpdf(...)`."
)
UNNORMALIZED_PRIOR = (
    "the prior cannot be sampled, so it may be improper or lack a constant, as a flat or an ordered one does. For the "
    "integral of the density as it is, use `tempering=srmc.ParallelTempering()`."
)


def describe_dropped_constants(target: Target) -> str | None:
    """Return the end of a sentence that begins "The evidence is withheld, since"."""
    if target.program and target.program.may_drop_constants:
        return STAN_CONSTANTS
    return UNNORMALIZED_PRIOR if target.model.origin.log_prior and target.model.reference is None else None
