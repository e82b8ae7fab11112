"""Moves between temperatures, for one chain. The density at β is reference·exp(β·log_ratio)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from srmc.types import Array, PyTree

UNLABELED, ASCENDING, DESCENDING = 0, 1, 2  # A state last visited neither end, the reference, or then the target.


def compute_log_ratio(log_target: jax.Array, log_reference: jax.Array) -> jax.Array:
    """Their difference, which is -inf wherever the target has no density."""
    return jnp.where(jnp.isfinite(log_target), log_target - jnp.fmax(log_reference, -jnp.inf), -jnp.inf)


def swap_replicas(uniforms: Array, parity: Array, betas: Array, log_ratios: Array) -> tuple[jax.Array, jax.Array]:
    """Propose to swap every other adjacent pair. Returns the source of each level, and every pair's probability."""
    probabilities = jnp.nan_to_num(jnp.exp(jnp.minimum(jnp.diff(betas) * -jnp.diff(log_ratios), 0)))
    is_swapped = (jnp.arange(len(probabilities)) % 2 == parity % 2) & (uniforms < probabilities)
    return jnp.arange(len(betas)) + jnp.pad(is_swapped, (0, 1)) - jnp.pad(is_swapped, (1, 0)), probabilities


def update_round_trips(directions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the new directions, and whether a state has just completed a round trip."""
    updated = directions.at[-1].set(DESCENDING * (directions[-1] > UNLABELED)).at[0].set(ASCENDING)
    return updated, directions[0] == DESCENDING


class AnnealingPass(NamedTuple):
    """One pass through all temperatures: from the reference to the target or, in reverse, back."""

    betas: Array
    compute_log_ratio: Callable[[PyTree], jax.Array]  # Of a state.
    move: Callable[[jax.Array, PyTree, jax.Array], PyTree]  # Takes a key, a state and the index of a temperature.
    is_reversed: bool

    def step(self, key: jax.Array, index: jax.Array, state: PyTree) -> tuple[PyTree, jax.Array]:
        """Return the next state and the increment of its log weight.

        Forward, the weight is taken on entering a temperature, before the move there. Reversed, it is taken after.
        """
        upper = len(self.betas) - 1 - index if self.is_reversed else index + 1
        moved = self.move(jax.random.fold_in(key, index), state, upper)
        gap = jnp.asarray(self.betas)[upper] - jnp.asarray(self.betas)[upper - 1]
        return moved, -gap * self.compute_log_ratio(moved) if self.is_reversed else gap * self.compute_log_ratio(state)

    def run(self, key: jax.Array, state: PyTree) -> tuple[PyTree, jax.Array]:
        """Return the final state and its log weight."""

        def add_step(index: jax.Array, carry: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
            state, increment = self.step(key, index, carry[0])
            return state, carry[1] + increment

        return jax.lax.fori_loop(0, len(self.betas) - 1, add_step, (state, jnp.zeros((), self.betas.dtype)))


def propose_transition(
    key: jax.Array,
    state: PyTree,
    reverse: AnnealingPass,
    move_at_reference: Callable[[jax.Array, PyTree], PyTree],
    forward: AnnealingPass,
) -> tuple[PyTree, jax.Array, jax.Array]:
    """A tempered transition's proposal, and the log weights of its two passes, whose sum is its log Hastings ratio.

    The moves of `reverse` must be the reversals of those of `forward`, and `move_at_reference` must be reversible.
    """
    reverse_key, reference_key, forward_key = jax.random.split(key, 3)
    state, reverse_log_weight = reverse.run(reverse_key, state)
    state, forward_log_weight = forward.run(forward_key, move_at_reference(reference_key, state))
    return state, reverse_log_weight, forward_log_weight
