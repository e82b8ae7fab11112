"""Thousands of short chains on a latent target, which share one adaptive step size.

Unlike those of `srmc.sample`, they are vectorized on a CPU too, since a network is many times faster on a batch. The
constants are empirical.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.loop import ChainDriver, derive_keys
from srmc.engine.placement import Placement
from srmc.engine.sampler_step import KernelKey
from srmc.gan.proposals import PriorProposals
from srmc.kernels import Density, Kernel, Point
from srmc.repellence import BatchState, Repelled, RepellenceRule
from srmc.repellence.published import PublishedRepellence, PublishedRule
from srmc.targets.target import Target
from srmc.tracing.derivatives import compute_value_and_score
from srmc.tracing.traced_function import TracedFunction
from srmc.transforms.preconditioner import Preconditioner
from srmc.types import Array, PyTree

WINDOW_LENGTH_DIVISOR = 8  # The step size is constant for the step count so far divided by this, plus one.
# Divided by the target rejection rate. Rejection grows at most as the cube of the step size, so 2/3 would oscillate.
ADAPTATION_GAIN = 0.4
MAX_LOG_STEP_SIZE_CHANGE = 1  # Per window.


class _Statistics(NamedTuple):
    """Of each chain, summed over the steps of a window."""

    gradient_count: Array
    acceptance: Array
    log_step_size_change: Array  # That the kernel's adaptation would make at a rate of 1.


class _ChainStates(NamedTuple):
    prng_seed: Array
    batch: BatchState  # Each chain is a batch of one, so it has its own repellence history.
    statistics: Array  # Shaped (chain, field of `_Statistics`).


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LatentStep:
    """The `StepFunction` of these chains. With `is_initialization`, it evaluates their initial positions instead."""

    kernel_key: KernelKey = field(metadata={"static": True})
    log_density: TracedFunction
    prepared: PyTree
    rule: RepellenceRule | None
    step_size: np.ndarray
    is_initialization: bool = field(default=False, metadata={"static": True})

    def __call__(self, chains: _ChainStates, index: jax.Array, rate: jax.Array) -> tuple[_ChainStates, None]:
        (kernel,) = self.kernel_key.kernels
        sampler = Repelled(kernel, self.rule)
        density = Density(partial(compute_value_and_score, self.log_density), prepared=self.prepared)

        def initialize_chain(template: BatchState) -> BatchState:
            batch = sampler.init(jax.vmap(density.at)(template.states.point.position))
            return jax.tree.map(lambda leaf, template_leaf: jnp.asarray(leaf, template_leaf.dtype), batch, template)

        def advance_chain(key: jax.Array, batch: BatchState) -> tuple[BatchState, jax.Array]:
            batch, info = sampler.step(key[None], batch.with_states(step_size=self.step_size[None]), density)
            tuned_step_size = sampler.tune(batch, info, 1.0, kernel.target_accept).states.step_size
            log_change = jnp.log(tuned_step_size / self.step_size)
            statistics = _Statistics(jnp.asarray(info.gradients), jnp.asarray(info.acceptance), log_change)
            return batch, jnp.concatenate(statistics, dtype=log_change.dtype)

        if self.is_initialization:
            return chains._replace(batch=jax.vmap(initialize_chain)(chains.batch)), None
        batch, statistics = jax.vmap(advance_chain)(derive_keys(chains.prng_seed, 0, index), chains.batch)
        return chains._replace(batch=batch, statistics=chains.statistics + statistics), None


class LatentChains:
    """The chains are effectively independent, since each has a negligible effect on the shared step size."""

    def __init__(
        self, proposals: PriorProposals, chain_count: int, kernel: Kernel, repellence: PublishedRepellence | None
    ) -> None:
        model, dtype = proposals.target, proposals.dtype
        self.chain_count = chain_count
        self.step_count = 0
        self.gradient_count = chain_count  # Initialization takes one per chain.
        self.mean_acceptance = 0.0  # In the last window.
        self._prior = model.reference
        self._step_size = kernel.step_size or kernel.get_initial_step_size(self._prior.size)
        self._gain = ADAPTATION_GAIN / (1 - kernel.target_accept)

        target = Target.from_model(model, dtype=dtype)
        rule = PublishedRule(Preconditioner.create_identity(self._prior.size), repellence) if repellence else None
        # The network's weights are copied to the device once, and not at every call.
        log_density, prepared, rule = jax.device_put((target.log_density, kernel.prepare(target), rule))
        kernel_key = KernelKey.create((kernel,), object())
        self._step = _LatentStep(kernel_key, log_density, prepared, rule, np.zeros((), dtype))

        # Equal batches whose size is a power of two, or `model.batch`, need few compiled programs.
        batch_size = min(model.batch, 1 << (int(chain_count) - 1).bit_length())
        batch_count = math.ceil(chain_count / batch_size)
        self._driver = ChainDriver(Placement(batch_count, dtype, is_distributed=False))
        states = _allocate_states(proposals, Repelled(kernel, rule), chain_count, batch_count * batch_size)
        self._states = self._driver.run_to_end(replace(self._step, is_initialization=True), states, range(1))

    def run_until(self, step_count: int) -> None:
        while self.step_count < step_count:
            self._run_window(min(1 + self.step_count // WINDOW_LENGTH_DIVISOR, step_count - self.step_count))

    def get_logits_and_latents(self) -> np.ndarray:
        """Return one row per chain: its logit, then its flattened latent."""
        point = self._states.batch.states.point
        latents = np.asarray(point.position)[: self.chain_count, 0].astype(float)
        log_densities = np.asarray(point.log_density)[: self.chain_count, 0]
        log_priors = self._prior.log_prob(latents.reshape(-1, *self._prior.shape))
        return np.c_[log_densities - log_priors, latents]

    def _run_window(self, length: int) -> None:
        """Take `length` steps at a constant step size, and then adapt it."""
        step = replace(self._step, step_size=np.asarray(self._step_size, self._driver.placement.dtype))
        states = self._states._replace(statistics=np.zeros_like(self._states.statistics))
        self._states = self._driver.run_to_end(step, states, range(self.step_count, self.step_count + length))
        totals = _Statistics(*np.sum(self._states.statistics[: self.chain_count], 0, dtype=float))
        transition_count = length * self.chain_count
        self.step_count += length
        self.gradient_count += round(float(totals.gradient_count))
        self.mean_acceptance = float(totals.acceptance) / transition_count
        log_change = self._gain * totals.log_step_size_change / transition_count
        self._step_size *= np.exp(np.clip(log_change, -MAX_LOG_STEP_SIZE_CHANGE, MAX_LOG_STEP_SIZE_CHANGE))


def _allocate_states(proposals: PriorProposals, sampler: Repelled, chain_count: int, padded_count: int) -> _ChainStates:
    """Return states in which only the seeds and positions are set. The padding repeats the first positions."""
    chain_indices = np.arange(padded_count, dtype=np.uint32)
    base_seed = proposals.rng.integers(2**32, size=2, dtype=np.uint32)
    prng_seeds = base_seed + np.c_[chain_indices, np.zeros_like(chain_indices)]
    latents, _ = proposals.draw_initial_states(chain_count)
    positions = latents.reshape(chain_count, 1, -1)[chain_indices % chain_count]
    example_point = Point(positions[0], np.zeros(1, proposals.dtype), positions[0])  # type: ignore[arg-type]
    template = jax.eval_shape(sampler.init, example_point)
    batch = jax.tree.map(lambda leaf: np.zeros((padded_count, *leaf.shape), leaf.dtype), template)
    batch = batch.with_states(point=batch.states.point._replace(position=positions))
    return _ChainStates(prng_seeds, batch, np.zeros((padded_count, len(_Statistics._fields))))
