"""The latent energy of a GAN (Che et al., arXiv:2003.06060), as a `Model`."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.gan.batching import DEFAULT_BATCH_SIZE, BatchedFunction, get_default_dtype
from srmc.gan.kernel import RedrawMALA
from srmc.gan.networks import (
    PROBE_COUNT,
    Network,
    call_network,
    call_scalar_network,
    require_logit_range,
    require_network,
    validate_logits,
)
from srmc.targets.model import Model
from srmc.types import Array
from srmc.validation import require_integer


@dataclass(frozen=True)
class StandardNormal:
    """The latent prior."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def log_prob(self, x: Array) -> Array:
        """Reduce over the trailing axes `shape`, and keep any leading ones."""
        event_axes = tuple(range(-len(self.shape), 0))
        return -0.5 * ((x**2).sum(event_axes) + self.size * math.log(2 * math.pi))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.normal(key, (*sample_shape, *self.shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentTarget(Model):
    """The result of `latent_target`. Its draws are latents, which `generate` maps to samples."""

    generator: Callable[[jax.Array], jax.Array]
    logit: Callable[[jax.Array], jax.Array]
    latent_shape: tuple[int, ...]
    batch: int

    @overload
    def generate(self, z: np.ndarray) -> np.ndarray: ...

    @overload
    def generate(self, z: ArrayLike) -> Array: ...

    def generate(self, z: ArrayLike) -> Array:
        """Return the sample for one latent, or for each along leading axes, as in `fit.draws`. JAX can trace it."""
        latents = z if isinstance(z, jax.core.Tracer) else np.asarray(z)
        batch_shape = latents.shape[: latents.ndim - len(self.latent_shape)]
        if latents.dtype.kind not in "iuf" or latents.shape != batch_shape + self.latent_shape:
            raise InputError(
                f"z must be numeric, and its shape must end in latent_shape={self.latent_shape}, "
                f"got {latents.dtype} of shape {latents.shape}."
            )
        rows = latents.reshape(math.prod(batch_shape), *self.latent_shape)
        is_concrete = isinstance(rows, np.ndarray)
        generate_rows: Callable[..., Array] = (
            self._batch_generator(rows.dtype) if is_concrete else jax.vmap(self.generator)
        )
        samples = generate_rows(rows)
        return samples.reshape(batch_shape + samples.shape[1:])

    def _batch_generator(self, dtype: np.dtype) -> BatchedFunction:
        if dtype == np.float64:
            # Keep float64 if the generator supports it. A convolution with float32 weights does not.
            with suppress(InputError):
                return BatchedFunction.from_function(self.generator, self.latent_shape, dtype, self.batch)
        return BatchedFunction.from_function(self.generator, self.latent_shape, get_default_dtype(), self.batch)


def latent_target(
    generator: Network, logit: Network, latent_shape: int | tuple[int, ...], *, batch: int = DEFAULT_BATCH_SIZE
) -> LatentTarget:
    """Return the model N(z; 0, I)·exp(logit(generator(z))).

    If the discriminator is optimal, the generator maps this density to the data distribution.

    Args:
        generator: maps one standard normal latent to one sample. For another prior, transform the latent first.
        logit: maps one sample to the log odds that it is real. A critic needs `calibrate` first.
        latent_shape: the shape of one latent.
        batch: the maximum number of points in one call of a network, which bounds the memory use.

    Raises:
        InputError: if a network fails on draws from the prior, or `logit` appears to return probabilities.
    """
    require_network("generator", generator)
    require_network("logit", logit)
    shape = tuple(latent_shape) if isinstance(latent_shape, tuple | list) else (latent_shape,)
    for length in shape:
        require_integer("Each element of latent_shape", length)
    require_integer("batch", batch)
    prior = StandardNormal(tuple(map(int, shape)))
    generate_sample = partial(call_network, "generator", generator)
    compute_logit = partial(call_scalar_network, "logit", logit)
    target = LatentTarget(
        lambda z: prior.log_prob(z) + compute_logit(generate_sample(z)),
        init=np.zeros(prior.shape),
        kernel=RedrawMALA(),
        reference=prior,
        generator=generate_sample,
        logit=compute_logit,
        latent_shape=prior.shape,
        batch=int(batch),
    )
    _check_networks(target)
    return target


def _check_networks(target: LatentTarget) -> None:
    dtype = get_default_dtype()
    latents = np.random.default_rng(0).standard_normal((PROBE_COUNT, *target.latent_shape), dtype)
    samples = target.generate(latents)
    if not np.isfinite(samples).all():
        raise InputError("generator returns NaN or infinite values for draws from the prior. Check its weights.")
    if (samples == samples[0]).all():
        raise InputError(
            "generator returns the same sample for every latent. Put batch normalization in evaluation mode."
        )
    compute_logits = BatchedFunction.from_function(target.logit, samples.shape[1:], dtype, target.batch, samples.dtype)
    validate_logits(compute_logits(samples))
    require_logit_range("logit", compute_logits, samples)
