"""Run one chain per sample on the latent target, initialized from the prior, and return its final state.

The constants are empirical. `benchmarks/gan.py` measures the resulting quality and cost.
"""

import numpy as np

from srmc.errors import InputError
from srmc.estimators.stein_features import compute_critical_value
from srmc.gan.chains import LatentChains
from srmc.gan.proposals import PriorProposals
from srmc.gan.samples import Samples
from srmc.gan.target import LatentTarget
from srmc.kernels import Kernel
from srmc.kernels.discrete import DiscreteKernel
from srmc.repellence.published import PublishedRepellence
from srmc.validation import require_integer

MIN_CHAIN_COUNT = 256  # For step size adaptation and the convergence check, even if n is smaller.
INITIAL_STEP_COUNT = 16  # Before the first convergence check.
MAX_GRADIENTS_PER_CHAIN = 4096  # Unless `steps` is passed.
MAX_AUTOCORRELATION = 0.2  # Across the second half of the run. Across the entire run it is about the square of this.
# The convergence check clips the largest weights: this many, or the chain count over the divisor if that is larger.
MIN_CLIPPED_CHAIN_COUNT, CLIPPED_CHAIN_DIVISOR = 8, 200


def refine(
    target: LatentTarget,
    n: int,
    *,
    kernel: Kernel | None = None,
    steps: int | None = None,
    repellence: PublishedRepellence | None = None,
    seed: int | None = None,
) -> Samples:
    """Draw n samples, each the final state of a separate chain on the latent target.

    Args:
        kernel: by default `RedrawMALA()`. The published DDLS with step size h is `srmc.ULA(step_size=h / 2)`.
        steps: per chain. By default the count doubles until the chains converge, or reach 4,096 gradients each.
        repellence: `srmc.Repellence.published(alpha)`. The final states then follow the tilted target.
    """
    if not isinstance(kernel, Kernel | None) or isinstance(kernel, DiscreteKernel):
        raise InputError(f"kernel must be None or a continuous kernel such as srmc.MALA(), got {kernel!r}.")
    if not isinstance(repellence, PublishedRepellence | None):
        raise InputError(
            f"repellence must be None or srmc.Repellence.published(alpha), got {repellence!r}. The default rule "
            "reduces the variance of averages along a chain, so use it with `srmc.sample(target)`."
        )
    if steps is not None:
        require_integer("steps", steps)
    proposals = PriorProposals(target, n, seed)
    chains = LatentChains(proposals, max(n, MIN_CHAIN_COUNT), kernel or target.kernel, repellence)
    chains.run_until((steps or INITIAL_STEP_COUNT) // 2)
    final_states = chains.get_logits_and_latents()
    while True:
        halfway_states = final_states
        chains.run_until(steps or 2 * chains.step_count)
        final_states = chains.get_logits_and_latents()
        failure = _find_convergence_failure(halfway_states, final_states)
        if steps or not failure or chains.gradient_count >= MAX_GRADIENTS_PER_CHAIN * chains.chain_count:
            break
    warning = None
    if failure:
        alternative = "use the default kernel, which moves between modes" if kernel else "calibrate the logit"
        warning = f"After {chains.step_count:,} steps {failure}. Increase `steps`, or {alternative}."
    proposals.evaluation_count += chains.gradient_count
    logits = final_states[:n, 0].copy()
    latents = final_states[:n, 1:].reshape(n, *target.latent_shape).astype(proposals.dtype)
    return proposals.build_result(latents, logits, chains.mean_acceptance, chains.step_count, warning)


def _find_convergence_failure(halfway: np.ndarray, final: np.ndarray) -> str | None:
    """Compare the states (chain, quantity) of independent chains at half and at all of their steps."""
    # Rare regions of high logit converge last. The weights exp(logit) detect that, and clipping limits their variance.
    clipped_count = max(MIN_CLIPPED_CHAIN_COUNT, len(final) // CLIPPED_CHAIN_DIVISOR)
    max_logit = np.sort(final[:, 0])[-clipped_count]
    halfway, final = (np.c_[states, np.exp(np.minimum(states[:, 0] - max_logit, 0))] for states in (halfway, final))
    chain_count, quantity_count = final.shape
    tolerance = compute_critical_value(quantity_count) / np.sqrt(chain_count)
    change = final - halfway
    if np.any(np.abs(change.mean(0)) > tolerance * change.std(0)):
        return "the chains are not yet stationary"
    # The variance of the change is the sum of the two variances times one minus the correlation.
    if np.any(change.var(0) < (1 - MAX_AUTOCORRELATION - tolerance / 2) * (halfway.var(0) + final.var(0))):
        return "the chains are correlated with their initial states, so the modes may keep the generator's weights"
    return None
