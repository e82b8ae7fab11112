"""The sweep at any temperature, and the jumps between modes that the target's replica adds to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.engine.sweep import BlockInfos, BlockStates, BlockSweep
from srmc.kernels.base import compute_acceptance_probability
from srmc.modes import mixture
from srmc.modes.relabeling import relabel_one_hot
from srmc.targets.reference import Reference
from srmc.tempering.moves import AnnealingPass, compute_log_ratio
from srmc.tempering.state import AnnealingSchedule, Ladder
from srmc.transforms import Preconditioner
from srmc.types import Array, Scalar

MAX_RELABELING_SHIFT = 2**30  # So large that the shift modulo any number of levels is practically uniform.


class Particle(NamedTuple):
    """The state of one annealing pass."""

    flat_position: jax.Array
    gradient_count: jax.Array


class JumpResult(NamedTuple):
    flat_position: jax.Array
    innovation: jax.Array  # For each mode, its indicator minus its conditional probability.
    bridge_terms: jax.Array  # The numerator and the denominator of bridge sampling.


@dataclass(frozen=True)
class TemperedSweep:
    sweep: BlockSweep
    reference: Reference
    ladder: Ladder

    def evaluate_target(self, flat_position: jax.Array) -> jax.Array:
        # A reference draw outside a discrete support is NaN throughout, which a cast to integers would hide.
        return jnp.where(jnp.isnan(flat_position[-1]), -jnp.inf, self.sweep.log_density(flat_position))

    def evaluate_log_ratio(self, flat_position: jax.Array) -> jax.Array:
        return compute_log_ratio(self.evaluate_target(flat_position), self.reference.log_prob(flat_position))

    def step(
        self, keys: jax.Array, preconditioner: Preconditioner, beta: Scalar, states: BlockStates, positions: jax.Array
    ) -> tuple[BlockStates, BlockInfos, jax.Array]:
        """One sweep of a batch of chains at one temperature, from and to flat positions."""

        def compute_log_density(flat_position: jax.Array) -> jax.Array:
            target_term = beta * self.sweep.log_density(flat_position)
            return target_term + jnp.where(beta < 1, (1 - beta) * self.reference.log_prob(flat_position), 0)

        def temper_logits(logits: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
            return lambda flat_position: logits(flat_position) * beta

        conditionals = [
            block and block._replace(logits=temper_logits(block.logits))  # type: ignore[arg-type]
            for block in self.sweep.conditionals
        ]
        sweep = replace(self.sweep, log_density=compute_log_density, preconditioner=preconditioner)
        sweep = replace(sweep, conditionals=conditionals)
        block_keys = split_keys(keys, 1 + len(states.discrete)) if states.discrete else [keys]
        states, infos = sweep.step(block_keys.__getitem__, sweep.move_chains(states, positions), is_stale=True)
        return states, infos, jax.vmap(lambda position: position.flatten(preconditioner))(states.position)

    def build_annealing_pass(
        self, schedule: AnnealingSchedule, replicas: BlockStates, is_reversed: bool
    ) -> AnnealingPass:
        """For a `Particle`, with the tuning of one chain's replicas."""
        untilted = replace(self, sweep=replace(self.sweep.remove_discrete_rules(), is_reversed=is_reversed))

        def move(key: jax.Array, particle: Particle, index: jax.Array) -> Particle:
            replica = schedule.replica_indices[index]
            states = jax.tree.map(lambda leaf: leaf[replica][None], replicas)
            preconditioner, beta = self.ladder.get_preconditioner(replica), schedule.betas[index]
            _, infos, positions = untilted.step(key[None], preconditioner, beta, states, particle.flat_position[None])
            return Particle(positions[0], particle.gradient_count + infos.count_gradients()[0].astype(positions.dtype))

        def evaluate_particle(particle: Particle) -> jax.Array:
            return self.evaluate_log_ratio(particle.flat_position)

        return AnnealingPass(schedule.betas, evaluate_particle, move, is_reversed)

    def jump(self, key: jax.Array, flat_position: jax.Array, allows_relabeling: bool) -> JumpResult:
        """Move one draw of the target between modes."""
        modes, innovation = self.ladder.modes, jnp.zeros(mixture.MAX_MODE_COUNT, flat_position.dtype)
        if modes is None:
            moved = self._relabel(key, flat_position) if allows_relabeling and self.sweep.discrete else flat_position
            return JumpResult(moved, innovation, jnp.zeros(2, flat_position.dtype))
        jump_key, draw_key = jax.random.split(key)
        moved, mode_innovation = mixture.jump_between_modes(jump_key, modes, flat_position, self.sweep.log_density)

        def compute_log_weight(position: jax.Array) -> jax.Array:
            log_mixture = jax.nn.logsumexp(mixture.compute_component_log_densities(modes, position))
            return (
                compute_log_ratio(self.sweep.log_density(position), log_mixture) - self.ladder.log_ratio_offsets.sum()
            )

        log_weights = jax.vmap(compute_log_weight)(jnp.stack([mixture.draw_from_mixture(draw_key, modes), moved]))
        bridge_terms = jax.nn.sigmoid(jnp.array([1, -1]) * log_weights)
        return JumpResult(moved, innovation.at[: len(mode_innovation)].set(mode_innovation), bridge_terms)

    def _relabel(self, key: jax.Array, flat_position: jax.Array) -> jax.Array:
        shift_key, accept_key = jax.random.split(key)
        shift = jax.random.randint(shift_key, (), 0, MAX_RELABELING_SHIFT)
        discrete = [relabel_one_hot(one_hot, shift).ravel() for one_hot in self.sweep.get_one_hot_arrays(flat_position)]
        proposal = jnp.concatenate([flat_position[: self.sweep.preconditioner.dimension], *discrete])
        log_ratio = self.sweep.log_density(proposal) - self.sweep.log_density(flat_position)
        is_accepted = jax.random.uniform(accept_key, (), proposal.dtype) < compute_acceptance_probability(log_ratio)
        return jnp.where(is_accepted, proposal, flat_position)


def split_keys(keys: Array, count: int) -> list[jax.Array]:
    """Split each chain's key."""
    return list(jax.vmap(partial(jax.random.split, num=count), out_axes=1)(keys))
