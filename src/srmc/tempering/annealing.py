"""Annealed importance sampling (Neal 2001) with the temperatures and kernels of a tuned ladder."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.executor import Executor
from srmc.engine.loop import ChainDriver
from srmc.engine.placement import Placement
from srmc.engine.sampler_step import SamplerStep
from srmc.engine.state import SamplerState
from srmc.engine.sweep import BlockStates
from srmc.runtime.dtypes import cast_floats
from srmc.runtime.progress import ProgressCallback
from srmc.runtime.threads import CORE_COUNT
from srmc.tempering.tempered_sweep import Particle
from srmc.tempering.transitions import TemperedTransition
from srmc.types import Array

PARTICLE_BATCH_SIZE = 32  # That are vectorized. It is fixed, so that any number of particles compiles one program.
OVERLAP_DRAW_COUNT = 16  # Per particle, so that the overlap adds little to the MCSE.


class ParticleState(NamedTuple):
    prng_seed: Array
    flat_position: Array
    log_weight: Array
    # A reverse pass reaches only that part of the reference where the target has density. This estimates its mass.
    overlap: Array
    gradient_count: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AnnealingStep:
    """Takes each particle to the next temperature."""

    sampler_step: SamplerStep
    replicas: BlockStates  # Of one chain. They have the tuning of each temperature.
    is_reversed: bool = field(metadata={"static": True})

    def __call__(self, chains: ParticleState, index: jax.Array, rate: jax.Array) -> tuple[ParticleState, None]:
        transition = self.sampler_step.transition
        assert isinstance(transition, TemperedTransition)
        tempered = transition.build_tempered_sweep(self.sampler_step.build_context(self.replicas.discrete, index, rate))
        annealing = tempered.build_annealing_pass(transition.schedule, self.replicas, self.is_reversed)

        def split_seed(state: ParticleState) -> jax.Array:
            return jax.random.split(jax.random.wrap_key_data(jnp.asarray(state.prng_seed), impl="philox4x32"))

        def initialize(state: ParticleState) -> ParticleState:
            keys = jax.random.split(split_seed(state)[0], OVERLAP_DRAW_COUNT if self.is_reversed else 1)
            draws = jax.vmap(tempered.reference.draw)(keys)
            if not self.is_reversed:
                return state._replace(flat_position=draws[0])
            is_supported = jax.vmap(tempered.evaluate_log_ratio)(draws) > -jnp.inf
            return state._replace(overlap=is_supported.mean(dtype=draws.dtype))

        def advance(state: ParticleState) -> ParticleState:
            particle = Particle(jnp.asarray(state.flat_position), jnp.asarray(state.gradient_count))
            particle, increment = annealing.step(split_seed(state)[1], index.astype(jnp.int32), particle)
            return state._replace(log_weight=state.log_weight + increment, **particle._asdict())

        return jax.vmap(advance)(jax.lax.cond(index == 0, jax.vmap(initialize), lambda chains: chains, chains)), None


def anneal_particles(
    sampler: SamplerState, executor: Executor, count: int, starts: np.ndarray | None, on_progress: ProgressCallback
) -> ParticleState:
    """Return the final state of `count` particles. They run from the reference or, in reverse, from `starts`."""
    assert isinstance(sampler.transition, TemperedTransition)
    target, indices = executor.get_target(sampler), range(len(sampler.transition.schedule.betas) - 1)
    replicas = jax.tree.map(lambda leaf: leaf[0], sampler.chains.transition_state.blocks)
    step = AnnealingStep(executor.build_step(sampler), cast_floats(replicas, target.dtype), starts is not None)
    batch_count = min(CORE_COUNT if target.backend.is_thread_safe else 1, -(-count // PARTICLE_BATCH_SIZE))
    driver = ChainDriver(Placement(batch_count, target.dtype, is_distributed=False))
    rng, size = np.random.default_rng([*sampler.chains.prng_seed[0], 1]), batch_count * PARTICLE_BATCH_SIZE
    starts, groups = target.initial_position[None] if starts is None else starts, []
    for first in range(0, count, size):
        seeds, zeros = rng.integers(2**32, size=(size, 2), dtype=np.uint32), np.zeros(size)
        particles = ParticleState(seeds, starts[np.arange(first, first + size) % len(starts)], zeros, zeros + 1, zeros)
        groups.append(driver.run_to_end(step, particles, indices))
        on_progress("Annealing", min(first + size, count), count)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *groups)
