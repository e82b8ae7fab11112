"""Draws from the latent prior, which all three GAN samplers use. The constants are empirical."""

import warnings

import jax
import numpy as np

from srmc.diagnostics.problems import Problem
from srmc.errors import InputError, SamplingWarning
from srmc.gan.batching import BatchedFunction, get_default_dtype
from srmc.gan.networks import validate_logits
from srmc.gan.samples import Samples
from srmc.gan.target import LatentTarget
from srmc.runtime.memory import SPLIT_CALL_ADVICE, require_memory
from srmc.validation import require_integer

PILOT_SIZE = 4096  # Proposals from which the distribution of the logits is estimated.
MAX_LATENT_COPY_COUNT = 8  # Float64 copies of each latent and its logit that a sampler holds, for the memory check.


class PriorProposals:
    """The random stream and the evaluation count of one call. Each draw method returns latents and their logits."""

    def __init__(self, target: LatentTarget, sample_count: int, seed: int | None) -> None:
        if not isinstance(target, LatentTarget):
            raise InputError(f"target must be from `srmc.gan.latent_target(generator, logit, ...)`, got {target!r}.")
        require_integer("n", sample_count)
        if seed is not None:
            require_integer("seed", seed, minimum=0)
        self.target = target
        self.dtype = get_default_dtype()
        self.rng = np.random.default_rng(seed)
        self.evaluation_count = 0
        self.sample_type = jax.eval_shape(target.generator, jax.ShapeDtypeStruct(target.latent_shape, self.dtype))
        sample_bytes = self.sample_type.size * self.sample_type.dtype.itemsize
        latent_bytes = MAX_LATENT_COPY_COUNT * (target.reference.size + 1) * np.dtype(float).itemsize
        byte_count = int(sample_count) * (sample_bytes + latent_bytes)
        require_memory(byte_count, f"{sample_count:,} samples", SPLIT_CALL_ADVICE)
        self._compute_logits = BatchedFunction.from_function(
            lambda z: target.logit(target.generator(z)), target.latent_shape, self.dtype, target.batch
        )

    def draw_batch(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        latents = self.rng.standard_normal((count, *self.target.latent_shape), self.dtype)
        self.evaluation_count += count
        return latents, validate_logits(self._compute_logits(latents))

    def draw_pilot(self, count: int = PILOT_SIZE) -> tuple[np.ndarray, np.ndarray]:
        """Like `draw_batch`, but raise `InputError` if no logit is finite."""
        latents, logits = self.draw_batch(count)
        if np.isneginf(logits).all():
            raise InputError(
                f"logit is -inf for all {count:,} generated samples, so the target has no detectable mass."
            )
        return latents, logits

    def draw_initial_states(self, chain_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return draws with finite logits, which repeat if there are fewer than `chain_count`."""
        latents, logits = self.draw_pilot(max(chain_count, PILOT_SIZE))
        indices = np.resize(np.flatnonzero(np.isfinite(logits)), chain_count)
        return latents[indices], logits[indices]

    def build_result(
        self, latents: np.ndarray, logits: np.ndarray, acceptance: float, step_count: int, warning: str | None = None
    ) -> Samples:
        """Generate the samples. A `warning` becomes a `not_converged` problem and a `SamplingWarning`."""
        problems = [Problem("not_converged", warning)] if warning else []
        draws = self.target.generate(latents)
        result = Samples(draws, latents, logits, self.evaluation_count, float(acceptance), int(step_count), problems)
        if problems:
            warnings.warn(result.verdict, SamplingWarning, stacklevel=3)
        return result
